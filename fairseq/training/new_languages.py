"""Adding a language, with a separate vocabulary, to a trained model (Berard 2021)."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.data.data_bin import DataBin
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.adapter_registry import AdapterEntry
from fairseq.tasks.task import Task
from fairseq.text.dictionary import Dictionary

logger = logging.getLogger(__name__)


def find_new_languages(task: Task, pairs: Sequence[LangPair], data_bin: DataBin) -> list[str]:
    """Return the languages of `pairs` that have a separate vocabulary in `data_bin` and are not in `task`."""
    known_languages = task.list_all_languages()
    prepared_languages = data_bin.pipeline.language_models if data_bin.pipeline else {}
    return [
        language
        for language in prepared_languages
        if language not in known_languages and any(language in pair.languages for pair in pairs)
    ]


def add_language(
    task: Task, model: TranslationModel, language: str, pairs: Sequence[LangPair], data_bin: DataBin
) -> Task:
    """Add embeddings for `language` to `model`, and return `task` with its dictionary."""
    dictionaries = dict(task.dictionaries)
    architecture, first_pair = task.architecture, task.pairs[0]
    if task.adapters.kind == "pair":
        raise UserError(f"{language} cannot be added to a model with adapters by pair; add it to their parent")
    has_separate_encoders = architecture.is_multilingual and not architecture.share_encoders
    is_target = any(pair.target == language for pair in pairs)
    if has_separate_encoders and task.config.encoder_langtok == "tgt" and is_target:
        raise UserError(
            f"the token of {language} cannot be added to encoders that are not shared, so it can be only a source"
        )
    token, existing_tokens = task.language_tokens.format_token(language), task.language_tokens.added_symbols
    dictionary = data_bin.load_dictionary(language).with_symbols([token] if existing_tokens else [])
    stacks = model.get_stacks(RoutedPair.from_languages(*first_pair.languages))
    for side, base_language, stack in zip(SIDES, first_pair.languages, stacks, strict=True):
        if (base_dictionary := task.dictionaries.get(task.get_embedding_key(side, base_language))) is None:
            raise UserError("the parent has no dictionaries: use the model that was passed to fairseq-preprocess")
        dictionaries[side, language] = dictionary
        base_ids = [
            _encode_longest_match(base_dictionary, existing_tokens if symbol == token else [symbol])
            for symbol in dictionary.symbols
        ]
        stack.add_vocabulary(language, len(dictionary))
        for key, parameter in stack.adapters[language].named_parameters():
            parameter.data = _initialize_embeddings(stack.get_parameter(key).data, base_ids)
    registry = task.adapters.merge({language: AdapterEntry(is_added=True, base_kind=task.adapters.kind)}, data_bin.path)
    logger.info(f"adding {language}, with a vocabulary of {len(dictionary):,} symbols")
    return replace(task, adapters=registry, dictionaries=dictionaries)


def _encode_longest_match(dictionary: Dictionary, symbols: Sequence[str]) -> list[int]:
    """Segment `symbols` by greedy longest-prefix match. Characters that `dictionary` lacks are skipped."""
    ids = []
    for remainder in symbols:
        while remainder:
            candidates = (
                (remainder[:length] + suffix, length)
                for length in range(len(remainder), 0, -1)
                for suffix in ("", "@@")
            )
            subword, length = next((candidate for candidate in candidates if candidate[0] in dictionary.ids), ("", 1))
            if subword:
                ids.append(dictionary.ids[subword])
            remainder = remainder[length:]
    return ids


def _initialize_embeddings(table: Tensor, base_ids: list[list[int]]) -> Tensor:
    """Row i is the mean of the rows `base_ids[i]` of `table`, or random if there are none, as for a new script."""
    sample = table[:: max(len(table) // 1000, 1)]
    mean, std = sample.mean(0), sample.std(0)
    return torch.stack([table[ids].mean(0) if ids else mean + std * torch.randn_like(mean) for ids in base_ids])
