"""Validating the keywords of `TransformerModel`. A keyword of the wrong type, or without effect, is an error."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fairseq.config.adapter_store import AdapterChoiceConfig, AdapterStoreConfig
from fairseq.config.adapters import DomainConfig
from fairseq.config.commands import EngineConfig
from fairseq.config.data import DataConfig, DirectionConfig
from fairseq.config.flags import ConfigGroup, get_flag_fields
from fairseq.config.glossary import GlossaryConfig
from fairseq.config.inference import OutputConfig, SearchConfig, SentenceSplittingConfig
from fairseq.config.keywords import convert_keywords
from fairseq.config.markup import MarkupConfig
from fairseq.config.model import ModelPathConfig
from fairseq.errors import UserError, format_list


@dataclass(frozen=True)
class CallConfig(ConfigGroup):
    """The flags that may differ between calls to one loaded model."""

    languages: DirectionConfig
    domain: DomainConfig
    adapter: AdapterChoiceConfig
    search: SearchConfig
    output: OutputConfig
    sentence_splitting: SentenceSplittingConfig
    markup: MarkupConfig
    glossary: GlossaryConfig


KEYWORD_SECTIONS = [
    section
    for section in dict.fromkeys([*CallConfig.list_sections(), *EngineConfig.list_sections(), AdapterStoreConfig])
    if section not in (DataConfig, ModelPathConfig)  # `from_pretrained` has parameters for these
]
KEYWORD_FIELDS = get_flag_fields(*KEYWORD_SECTIONS)

# The keywords that each method takes. No method returns alignments or mask-predict's iteration history.
DIRECTION_KEYWORDS = get_flag_fields(DirectionConfig, DomainConfig, AdapterChoiceConfig).keys()
DECODE_KEYWORDS = {*DIRECTION_KEYWORDS, "remove_bpe", "keep_inference_langtok"}
GENERATE_KEYWORDS = {*DIRECTION_KEYWORDS, *get_flag_fields(SearchConfig)} - {"retain_iter_history"}
TRANSLATE_KEYWORDS = {
    *GENERATE_KEYWORDS,
    *DECODE_KEYWORDS,
    *get_flag_fields(SentenceSplittingConfig, MarkupConfig, GlossaryConfig),
    "replace_unk",
} - {"nbest"}
LOAD_KEYWORDS = KEYWORD_FIELDS.keys() - {"print_alignment", "retain_iter_history"}


def convert_call_keywords(keywords: Mapping[str, Any], accepted_names: Collection[str]) -> Mapping[str, Any]:
    """Convert `keywords` to flag values. Those that are not in `accepted_names` must have their default values."""
    values = convert_keywords(keywords, KEYWORD_SECTIONS)
    if unused_names := [name for name in get_non_default_names(values) if name not in accepted_names]:
        raise UserError(
            f"{format_list(unused_names)} would have no effect here; choose from {format_list(sorted(accepted_names))}"
        )
    return {name: value for name, value in values.items() if name in accepted_names}


def get_non_default_names(values: Mapping[str, Any]) -> list[str]:
    return [name for name, value in values.items() if name in KEYWORD_FIELDS and value != KEYWORD_FIELDS[name].default]
