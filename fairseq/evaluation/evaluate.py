"""Translating every direction with several systems, and comparing them."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from fairseq.config.commands import EvaluateConfig
from fairseq.config.evaluation import ScoringConfig
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, format_list, import_optional_library
from fairseq.evaluation.comparison import Metrics, compute_mean, score_systems, summarize_directions
from fairseq.evaluation.heat_map import draw_heat_map
from fairseq.evaluation.language_id import LanguageIdentifier, create_language_identifier
from fairseq.evaluation.metrics import NormalizationCheck, Scorer
from fairseq.evaluation.overlap import count_overlap
from fairseq.evaluation.report import format_tables
from fairseq.evaluation.systems import System, load_systems
from fairseq.evaluation.test_sets import TestSet, read_test_sets
from fairseq.evaluation.translation import SystemOutput, translate_test_sets
from fairseq.ops.device import configure_allocator
from fairseq.results import EvaluateResult, SystemResult
from fairseq.utils.files import open_text_output


def evaluate_systems(config: EvaluateConfig, stream: TextIO | None) -> EvaluateResult:
    """Translate and score the test sets with each system.

    The tables go to `stream` before --results-path is written, so that a failed write does not lose them.
    """
    configure_allocator()
    model_config, results_directory = config.engine.model, config.test_sets.results_path
    systems = load_systems(config)
    languages = sorted({language for system in systems for language in system.task.list_all_languages()})
    test_sets = read_test_sets(config.test_sets, model_config.languages, model_config.data.data, languages)
    pairs = [*test_sets, *(pair for system in systems for pair in system.task.trained_pairs)]
    identifier = create_language_identifier({language for pair in pairs for language in pair.languages})
    scorers = {pair: _create_scorers(config.scoring, pair.target, systems) for pair in test_sets}
    if results_directory:  # fail before any time is spent on translation
        import_optional_library("matplotlib", "evaluate")
        results_directory.mkdir(parents=True, exist_ok=True)

    outputs: dict[str, SystemOutput] = {}
    for system in systems:
        outputs |= translate_test_sets(system, test_sets, config)
    translated_pairs = [pair for pair in test_sets if any(pair in output.translations for output in outputs.values())]
    if not translated_pairs:
        raise UserError(f"no system can translate any of {format_list(test_sets)}")

    baselines = config.systems.baselines or [systems[0].name]
    overlap_counts = count_overlap(test_sets, systems, model_config.data.data)
    directions = {
        str(pair): {
            "source": pair.source,
            "target": pair.target,
            "kind": "trained" if pair in systems[0].task.trained_pairs else "unseen",
            **_score_direction(pair, test_sets[pair], outputs, scorers[pair], identifier, baselines),
            "overlap": overlap_counts[pair],
        }
        for pair in translated_pairs
    }
    report = {  # the content of results.json
        "systems": {name: _describe_system(output) for name, output in outputs.items()},
        "baselines": list(baselines),
        "signatures": sorted(
            {scorer.get_signature() for pair in translated_pairs for scorer in scorers[pair].values()}
        ),
        "summary": _summarize_by_kind(directions.values(), baselines),
        "directions": directions,
    }
    markdown = format_tables(report)
    if stream:
        stream.write(markdown)
    if results_directory:
        _write_results(results_directory, report, markdown, outputs)
    return EvaluateResult(_create_system_results(outputs, directions), report, markdown)


def _create_scorers(config: ScoringConfig, language: str, systems: Sequence[System]) -> dict[str, Scorer]:
    """Return a scorer for each metric. All are case-insensitive if any system lowercases `language`."""
    if any(system.task.pipeline and system.task.pipeline.lowercases(language) for system in systems):
        config = replace(config, sacrebleu_lowercase=True)
    return {
        "bleu": Scorer(replace(config, scoring="sacrebleu"), language, None),
        "chrf": Scorer(replace(config, scoring="chrf"), language, None),
    }


def _score_direction(
    pair: LangPair,
    test_set: TestSet,
    outputs: Mapping[str, SystemOutput],
    scorers: Mapping[str, Scorer],
    identifier: LanguageIdentifier | None,
    baselines: Sequence[str],
) -> dict[str, Any]:
    """Return the line count of `test_set`, and the metrics of its references and of each system that translated it."""
    translations = {name: output.translations[pair] for name, output in outputs.items() if pair in output.translations}
    normalization = NormalizationCheck()
    normalization.add(f"the references of {pair}", test_set.references)
    for name, lines in translations.items():
        normalization.add(f"the translations of {pair} by {name}", lines)
    normalization.warn_if_mixed()

    def measure_language(lines: Sequence[str]) -> Metrics:
        return {"wrong_language": identifier.compute_error_percentage(lines, pair.target) if identifier else None}

    metrics = score_systems(translations, test_set.references, scorers, baselines)
    return {
        "lines": len(test_set.sources),
        "references": measure_language(test_set.references),
        "systems": {name: metrics[name] | measure_language(lines) for name, lines in translations.items()},
    }


def _summarize_by_kind(directions: Collection[dict[str, Any]], baselines: Sequence[str]) -> dict[str, Any]:
    """Return one summary of the trained directions and one of the unseen directions, where there are any."""
    summaries = {}
    for kind in ("trained", "unseen"):
        if group := [direction for direction in directions if direction["kind"] == kind]:
            summaries[kind] = summarize_directions([direction["systems"] for direction in group], baselines)
            error_percentages = (direction["references"]["wrong_language"] for direction in group)
            summaries[kind]["references"] = {"wrong_language": compute_mean(error_percentages)}
    return summaries


def _describe_system(output: SystemOutput) -> dict[str, Any]:
    return {
        "parameters": output.parameter_count,
        "adapter_parameters": output.adapter_parameter_count,
        "search": output.search.get_values(),
    }


def _create_system_results(
    outputs: Mapping[str, SystemOutput], directions: Mapping[str, Any]
) -> dict[str, dict[str, SystemResult]]:
    return {
        name: {
            str(pair): SystemResult(lines, **directions[str(pair)]["systems"][name])
            for pair, lines in output.translations.items()
        }
        for name, output in outputs.items()
    }


def _write_results(directory: Path, report: dict[str, Any], markdown: str, outputs: Mapping[str, SystemOutput]) -> None:
    files = {"results.json": json.dumps(report, indent=1, default=str) + "\n", "tables.md": markdown}
    for name, output in outputs.items():
        for pair, lines in output.translations.items():
            files[f"{name}/{pair}.txt"] = "".join(f"{line}\n" for line in lines)
    for name, content in files.items():
        with open_text_output(directory / name) as stream:
            stream.write(content)
    draw_heat_map(report, directory / "heat-map.png")
