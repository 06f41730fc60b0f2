"""Translating the test sets with one system, directly and through its pivot language."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from fairseq.config.commands import EvaluateConfig
from fairseq.config.inference import SearchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError
from fairseq.evaluation.systems import System
from fairseq.evaluation.test_sets import TestSet
from fairseq.inference.engine import Engine
from fairseq.inference.translation_requests import TranslationRequest, remove_carriage_returns
from fairseq.inference.translator import Translator
from fairseq.models.translation_model import parse_adapter_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SystemOutput:
    parameter_count: int
    adapter_parameter_count: int
    search: SearchConfig
    translations: dict[LangPair, list[str]]


def translate_test_sets(
    system: System, test_sets: Mapping[LangPair, TestSet], config: EvaluateConfig
) -> dict[str, SystemOutput]:
    """Return an output for each name in `system.pivot_by_name`."""
    translator = _SystemTranslator(system, config)
    parameters = [item for model in translator.engine.models for item in model.named_parameters()]
    parameter_count = sum(parameter.numel() for _, parameter in parameters)
    adapter_parameter_count = sum(parameter.numel() for key, parameter in parameters if parse_adapter_name(key))
    return {
        name: SystemOutput(
            parameter_count, adapter_parameter_count, translator.search, translator.translate(test_sets, name, pivot)
        )
        for name, pivot in system.pivot_by_name.items()
    }


class _SystemTranslator:
    def __init__(self, system: System, config: EvaluateConfig) -> None:
        self.engine = Engine.load(system.engine_config, is_one_of_several=True)
        self.search = self.engine.resolve_search(config.search)
        self._domain, self._config = system.domain, config
        # With a multi-way parallel test set, several directions share the translation into the pivot language.
        self._cache: dict[tuple[LangPair, tuple[str, ...], str], list[str]] = {}

    def translate(
        self, test_sets: Mapping[LangPair, TestSet], system_name: str, pivot: str | None
    ) -> dict[LangPair, list[str]]:
        """Return the translations by pair. A pair that the system cannot translate is omitted with a warning."""
        translations = {}
        for pair, test_set in test_sets.items():
            if pivot in pair.languages:
                continue
            steps = [LangPair(pair.source, pivot), LangPair(pivot, pair.target)] if pivot else [pair]
            try:
                for step in steps:
                    self.engine.get_direction(step, self._domain)
            except UserError as error:
                logger.warning(f"{system_name} has no result for {pair}: {error}")
                continue
            start_time = time.perf_counter()
            lines = self._translate_lines(steps[0], remove_carriage_returns(test_set.sources), test_set.name)
            if pivot:
                lines = self._translate_lines(steps[1], lines, f"{test_set.name} in {pivot}")
            logger.info(
                f"{system_name}, {pair}: {len(lines):,} lines in {time.perf_counter() - start_time:.1f} seconds"
            )
            translations[pair] = lines
        return translations

    def _translate_lines(self, pair: LangPair, lines: list[str], input_name: str) -> list[str]:
        key = pair, tuple(lines), input_name
        if key not in self._cache:
            translator = Translator(self.engine, self._config.output, input_name, self._config.sentence_splitting)
            direction = self.engine.get_direction(pair, self._domain)
            results = translator.translate([TranslationRequest(line, direction, self.search) for line in lines])
            translator.log_warnings()
            self._cache[key] = [result.text for result in results]
        return self._cache[key]
