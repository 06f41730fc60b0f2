"""Flags for the task: its languages, language tokens and dictionaries."""

import os
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag, parse_names
from fairseq.config.lang_pair import validate_language
from fairseq.errors import UserError
from fairseq.utils.text_files import read_lines

BERT_TASK = "bert_xymasked_wp_seq2seq"  # AB-Net's name for `translation`
MBART_TASK = "translation_from_pretrained_bart"
MULTILINGUAL_TASK = "multilingual_translation"  # an encoder and a decoder for each language
SIMPLE_EPOCH_TASK = "translation_multi_simple_epoch"  # one Transformer with language tokens
TASKS = ["translation", MULTILINGUAL_TASK, SIMPLE_EPOCH_TASK, BERT_TASK, MBART_TASK]
PLAIN_TASKS = ("translation", BERT_TASK)  # two names for one task, which has no language tokens
BILINGUAL_TASKS = (*PLAIN_TASKS, MBART_TASK)


def read_languages(path: Path) -> tuple[str, ...]:
    codes: list[str] = []
    for line_number, line in enumerate(read_lines(path), 1):
        try:
            codes += map(validate_language, parse_names(line))
        except UserError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None
    if not codes:
        raise UserError(f"{path} names no language")
    return tuple(codes)


def parse_languages(text: str) -> tuple[str, ...]:
    """Parse --langs: a comma-separated list, or as NLLB's scripts give it, a file of such lists."""
    if os.path.isfile(text) and not text.isidentifier():  # a single code is not a file's name
        return read_languages(Path(text))
    return tuple(map(validate_language, parse_names(text)))


@dataclass(frozen=True)
class TaskConfig(ConfigSection):
    """Task (with a checkpoint, all of these come from it)"""

    task: str = flag("translation", "the task", choices=TASKS)
    encoder_langtok: str | None = flag(None, "put this side's language token into the source", choices=["src", "tgt"])
    decoder_langtok: bool = flag(False, "start the target with its language token")
    langs: tuple[str, ...] = flag((), "the languages, in their tokens' order (default: sorted)", parse=parse_languages)
    lang_tok_style: str = flag("multilingual", "__de__, or mBART's [de]", choices=["multilingual", "mbart"])
    lang_tok_replacing_bos_eos: bool = flag(False, "language tokens replace </s> instead of being added")
    add_data_source_prefix_tags: bool = flag(False, "NLLB's tags for train_mining, train_mmt_bt and train_smt_bt")


@dataclass(frozen=True)
class DictionaryFilesConfig(ConfigSection):
    """Dictionary files (default: dict.LANG.txt in the data directory)"""

    lang_dict: Path | None = flag(None, "a file that gives --langs, one per line")
    fixed_dictionary: Path | None = flag(None, "one dictionary for every language")
    source_dict: Path | None = flag(None, "one dictionary for every source language")
    target_dict: Path | None = flag(None, "one dictionary for every target language")
