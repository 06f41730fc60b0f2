"""A model's data-bins, dictionary files and text pipeline, each validated against what the checkpoint records."""

import logging
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.config.model import ModelConfig
from fairseq.config.task import SIMPLE_EPOCH_TASK
from fairseq.data.data_bin import DataBin
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.task import Task
from fairseq.text.dictionary import MASK_SYMBOL, Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subwords import WORD_START_JSON

logger = logging.getLogger(__name__)

_MAX_EXTRA_ROWS = 8


class Resources:
    def __init__(self, config: ModelConfig, default_directory: Path | None = None) -> None:
        data = config.data.data or str(default_directory or "")
        paths = [data] if os.path.isdir(data) else [path for path in data.split(os.pathsep) if path]
        self.data_bins = [DataBin.open(Path(path)) for path in paths]
        self._text_config, self._dictionary_files = config.text, config.dictionary_files
        self._flag_pipeline = TextPipeline.from_config(config.text)
        self._load_dictionary = cache(Dictionary.load)
        # By the original's identity: many languages share one large dictionary, which is extended only once.
        self._extended_dictionaries: dict[tuple[int, tuple[str, ...], int | None], Dictionary] = {}

    def complete_pipeline(self, task: Task) -> Task:
        """Return `task` with its pipeline completed from the data-bins and the flags. Steps that differ are refused."""
        pipeline, origin = task.pipeline, "the checkpoint"
        candidates = [(str(data_bin.path), data_bin.pipeline) for data_bin in self.data_bins]
        for name, candidate in [*candidates, ("the flags", self._flag_pipeline)]:
            if candidate and not pipeline:
                pipeline, origin = candidate, name
            elif candidate and pipeline and not (pipeline := pipeline.merge(candidate)):
                raise UserError(
                    f"the text pipeline (subword model, tokenizer, casing) of {name} differs from that of {origin}"
                )
        self._require_explicit_steps(pipeline or TextPipeline(), origin)
        return replace(task, pipeline=pipeline)

    def add_dictionaries(self, task: Task, pair: LangPair, model: TranslationModel | None) -> Task:
        """Return `task` with the dictionaries of `pair` from files. Those that it already has must match the files."""
        dictionaries = dict(task.dictionaries)
        stacks = model.get_stacks(RoutedPair.from_languages(*pair.languages)) if model else (None, None)
        for side, language, stack in zip(SIDES, pair.languages, stacks, strict=True):
            embedding_key = task.get_embedding_key(side, language)
            for path, dictionary in self._load_dictionaries(side, language):
                if embedding_key not in dictionaries:
                    row_count = len(stack.embed_tokens.weight) if stack else None
                    dictionaries[embedding_key] = self._extend_dictionary(task, dictionary, row_count, path)
                elif not dictionaries[embedding_key].extends(dictionary):
                    raise UserError(
                        f"{path} is not the dictionary that the model has for {language}"
                        if model
                        else f"{language} and {embedding_key[1]} share an embedding, but {path} differs from the "
                        "other's dictionary; preprocess with --lang-pairs or --joined-dictionary"
                    )
            if embedding_key not in dictionaries:
                raise UserError(
                    f"the checkpoint has no dictionary for {language}: name the directory of dict.{language}.txt"
                )
        if self._flag_pipeline and pair.source not in task.adapters.added_languages:
            source_dictionary = dictionaries[task.get_embedding_key("encoder", pair.source)]
            self._flag_pipeline.require_matching_dictionary(
                source_dictionary, pair.source, f"the dictionary of {pair.source}"
            )
        return task if len(dictionaries) == len(task.dictionaries) else replace(task, dictionaries=dictionaries)

    def _extend_dictionary(self, task: Task, dictionary: Dictionary, row_count: int | None, path: Path) -> Dictionary:
        """Append the task's symbols to the dictionary from `path`, and pad it to a trained embedding's `row_count`."""
        symbols = task.language_tokens.added_symbols
        if (key := (id(dictionary), symbols, row_count)) not in self._extended_dictionaries:
            extended = dictionary.with_symbols(
                symbol for symbol in symbols if not (dictionary.is_bert_vocabulary and symbol == MASK_SYMBOL)
            )
            if row_count is not None:
                extended = _pad_to_rows(extended, row_count, task.config.task == SIMPLE_EPOCH_TASK, path)
            self._extended_dictionaries[key] = extended
        return self._extended_dictionaries[key]

    def _require_explicit_steps(self, pipeline: TextPipeline, origin: str) -> None:
        """`--bpe` without its file, and `--tokenizer space`, describe no step, so they must agree with `pipeline`."""
        bpe, tokenizer = self._text_config.bpe, self._text_config.tokenizer
        if bpe and bpe != ("sentencepiece" if pipeline.bpe == WORD_START_JSON else pipeline.bpe):
            file_flag = "--sentencepiece-model" if bpe == "sentencepiece" else "--bpe-codes"
            raise UserError(
                f"--bpe is {bpe}, but {origin} has the subword model {pipeline.bpe}; remove the flag"
                if pipeline.bpe
                else f"--bpe {bpe} needs {file_flag}, because neither the checkpoint nor the data has a subword model"
            )
        if tokenizer == "space" and pipeline.tokenizer:
            raise UserError(f"--tokenizer is space, but {origin} has {pipeline.tokenizer}; remove the flag")

    def _load_dictionaries(self, side: str, language: str) -> list[tuple[Path, Dictionary]]:
        """Return each dictionary of `language` with its path. The first is used, and the others must match it.

        A data-bin may lack the dictionary if a flag or another shard supplies it.
        """
        files = self._dictionary_files
        flag_path = files.fixed_dictionary or (files.source_dict if side == "encoder" else files.target_dict)
        data_bins = [data_bin for data_bin in self.data_bins if data_bin.get_dictionary_path(language).exists()]
        if not data_bins and not flag_path:
            data_bins = self.data_bins[:1]  # loading from it reports the missing file
        dictionaries = [
            (data_bin.get_dictionary_path(language), data_bin.load_dictionary(language)) for data_bin in data_bins
        ]
        return [(flag_path, self._load_dictionary(flag_path)), *dictionaries] if flag_path else dictionaries


def _pad_to_rows(dictionary: Dictionary, row_count: int, allows_extra_rows: bool, path: Path) -> Dictionary:
    """M2M-100 and NLLB have a few rows after their language tokens, for symbols that their files do not list."""
    size = len(dictionary)
    if not 0 <= row_count - size <= (_MAX_EXTRA_ROWS if allows_extra_rows else 0):
        raise UserError(f"{path} is not the model's dictionary: it gives {size} symbols, not {row_count}")
    if row_count > size:
        logger.warning(
            f"{path} and the languages give {size} symbols, so the model's last {row_count - size} rows have none. "
            "That is expected for M2M-100 and NLLB; with another model, check that these are its own files"
        )
    return dictionary.pad_to_multiple(row_count)
