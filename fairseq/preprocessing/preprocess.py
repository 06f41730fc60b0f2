"""Building or extending a data-bin. Files are written to a staging directory, and moved only if all steps succeed."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fairseq.config.commands import PreprocessConfig
from fairseq.config.data import DirectionConfig
from fairseq.config.flags import refuse_flags
from fairseq.config.lang_pair import LangPair
from fairseq.config.preprocessing import CorpusFilesConfig
from fairseq.config.task import BERT_TASK
from fairseq.data.data_bin import (
    MANIFEST,
    TEXT_SUFFIX,
    DataBin,
    ManifestEntry,
    compute_file_checksum,
    get_dictionary_name,
    get_subword_model_name,
)
from fairseq.data.indexed import append_suffix
from fairseq.data.overlap import report_overlap
from fairseq.errors import UserError, get_user_message
from fairseq.preprocessing.binarize import binarize_file
from fairseq.preprocessing.corpus import split_corpus
from fairseq.preprocessing.raw_files import TextFile, find_multilingual_files, list_single_pair_files, validate_files
from fairseq.preprocessing.split_files import split_training_files
from fairseq.preprocessing.vocabularies import (
    build_subword_vocabulary,
    build_token_dictionaries,
    find_dependent_file,
    load_bert_vocabularies,
)
from fairseq.results import PreprocessResult
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.utils.files import lock_directory
from fairseq.utils.overwrite import require_overwrite_flag, require_replaceable

if TYPE_CHECKING:
    from fairseq.tasks.task import Task

logger = logging.getLogger(__name__)


def build_data_bin(config: PreprocessConfig) -> PreprocessResult:
    files_config, destdir = config.files, config.files.destdir
    files = _find_files(files_config, config.languages)
    validate_files(files)
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
    worker_count = min(files_config.workers or 16, core_count)
    with lock_directory(destdir, wait=True), _open_scratch_directory(destdir / ".splits") as split_directory:
        data_bin = DataBin.open(destdir)
        if files_config.corpus:
            result = _binarize_corpus(config, files, data_bin, split_directory, worker_count)
        else:
            if files_config.hold_out:
                files = split_training_files(files, files_config.hold_out, split_directory, worker_count)
            result = _binarize_files(config, _load_task(config), files, data_bin, worker_count)
    logger.info(f"wrote preprocessed data to {destdir}")
    return result


def _binarize_corpus(
    config: PreprocessConfig, explicit_files: list[TextFile], data_bin: DataBin, directory: Path, worker_count: int
) -> PreprocessResult:
    """`explicit_files` are those of --validpref and --testpref."""
    pair = data_pair = _get_corpus_pair(config.languages)
    corpus = split_corpus(config.files, pair, directory)
    if task := _load_task(config):  # after the corpus is read, so that the memory of the two does not add up
        from fairseq.preprocessing.model_vocabulary import resolve_model_pair

        data_pair = resolve_model_pair(task, pair, config.model_vocabulary.new_langs)
    codes = dict(zip(pair.languages, data_pair.languages, strict=True))
    files = corpus.list_files(data_pair)
    files += [replace(file, pair=data_pair, language=codes[file.language]) for file in explicit_files]
    result = _binarize_files(config, task, files, data_bin, worker_count)
    return replace(result, corpus=corpus.commit_summary(data_pair, data_bin.path))


def _load_task(config: PreprocessConfig) -> "Task | None":
    """Return the task of --pretrained."""
    if config.model_vocabulary.pretrained is None:
        return None
    from fairseq.preprocessing.model_vocabulary import load_model_task  # imports torch

    _refuse_pipeline_flags(config)
    return load_model_task(config.model_vocabulary)


def _binarize_files(
    config: PreprocessConfig, task: "Task | None", files: list[TextFile], data_bin: DataBin, worker_count: int
) -> PreprocessResult:
    output_files = [] if config.files.dict_only else files
    # Existing files that are not rewritten. Their dictionaries and pipeline must not change.
    retained_files = sorted({path.stem for path in data_bin.path.glob("*.idx")} - {file.name for file in output_files})
    pipeline, dictionaries, is_raw = _select_vocabularies(config, task, files, data_bin, retained_files, worker_count)
    language = files[0].language
    includes_specials = dictionaries[language].includes_specials
    if retained_files and includes_specials != data_bin.dictionaries_include_specials:
        raise _create_vocabulary_mismatch_error(data_bin, retained_files)
    if pipeline:
        pipeline.require_matching_dictionary(dictionaries[language], language, f"the dictionary of {language}")
    _require_same_pipeline(pipeline, data_bin, retained_files)
    _require_compatible_dictionaries(dictionaries, data_bin, retained_files)
    _require_no_orphaned_targets(output_files, data_bin, retained_files)
    data_bin.pipeline, data_bin.dictionaries_include_specials = pipeline, includes_specials
    _write_data_bin(data_bin, output_files, dictionaries, is_raw, worker_count)
    try:
        report_overlap(data_bin, {file.name for file in output_files})
    except (UserError, FileNotFoundError) as error:  # a file of an earlier run
        logger.warning(f"cannot check for overlap with the training text: {get_user_message(error)}")
    sizes = {language: len(dictionary) for language, dictionary in dictionaries.items()}
    return PreprocessResult(data_bin.path, sizes, tuple(file.name for file in output_files))


@contextmanager
def _open_scratch_directory(path: Path) -> Iterator[Path]:
    """`path` is fixed, so that the next run deletes the files of a killed run. The caller holds the data-bin's lock."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path)


def _select_vocabularies(
    config: PreprocessConfig,
    task: "Task | None",
    files: list[TextFile],
    data_bin: DataBin,
    retained_files: list[str],
    worker_count: int,
) -> tuple[TextPipeline | None, dict[str, Dictionary], bool]:
    """Return the pipeline, each language's dictionary, and whether `files` contain raw text."""
    directions, stored_pipeline = config.languages, data_bin.pipeline if retained_files else None
    if task:
        from fairseq.preprocessing.model_vocabulary import load_model_vocabularies

        vocabularies = load_model_vocabularies(
            task, config.model_vocabulary, config.vocabulary, files, data_bin, retained_files
        )
        return *vocabularies, True
    if config.model_vocabulary.new_langs:
        raise UserError("--new-langs needs --pretrained, the model to which they are added")
    if config.bert_names.explicit_names or config.task.task == BERT_TASK:
        if len({file.pair for file in files}) > 1 or not (directions.target_lang or directions.lang_pairs):
            raise UserError("BERT vocabularies support only one language pair: specify it with -s and -t")
        pipeline, dictionaries = load_bert_vocabularies(
            config.bert_names, config.vocabulary, config.text, files[0].pair
        )
        return pipeline or stored_pipeline, dictionaries, pipeline is not None
    if retained_files and data_bin.dictionaries_include_specials:
        raise _create_vocabulary_mismatch_error(data_bin, retained_files)
    if directions.lang_pairs or config.files.corpus:
        return *build_subword_vocabulary(config.vocabulary, config.text, files, data_bin, retained_files), True
    pipeline = TextPipeline.from_config(config.text) or stored_pipeline
    return pipeline, build_token_dictionaries(config.vocabulary, files, data_bin, retained_files, worker_count), False


def _refuse_pipeline_flags(config: PreprocessConfig) -> None:
    explicit_names = config.text.explicit_names | config.vocabulary.explicit_names | config.bert_names.explicit_names
    refuse_flags(
        explicit_names - {"vocab_size"} if config.model_vocabulary.new_langs else explicit_names,
        "does not go with --pretrained, whose model defines the text pipeline",
    )


def _create_vocabulary_mismatch_error(data_bin: DataBin, retained_files: list[str]) -> UserError:
    description = (
        "with BERT or Marian vocabularies: pass the same models again"
        if data_bin.dictionaries_include_specials
        else "without BERTs or Marian"
    )
    return UserError(f"{data_bin.path / retained_files[0]} was made {description}; or choose another --destdir")


def _find_files(files_config: CorpusFilesConfig, directions: DirectionConfig) -> list[TextFile]:
    if files_config.corpus:
        pair = _get_corpus_pair(directions)
        return list_single_pair_files(files_config, pair) if files_config.validpref or files_config.testpref else []
    source, target = directions.source_lang, directions.target_lang
    if bool(directions.lang_pairs) == bool(source or target):
        raise UserError("give either --lang-pairs, for raw text, or -s and -t, for text that is already tokenized")
    if files_config.hold_out and (not files_config.trainpref or (files_config.validpref and files_config.testpref)):
        raise UserError("--hold-out needs --trainpref, and makes only the sets that --validpref and --testpref omit")
    if directions.lang_pairs:
        return find_multilingual_files(files_config, directions.lang_pairs)
    if source is None or (target is None and not files_config.only_source):
        raise UserError("give both -s and -t")
    return list_single_pair_files(files_config, LangPair(source, str(target)))


def _get_corpus_pair(directions: DirectionConfig) -> LangPair:
    source, target = directions.source_lang, directions.target_lang
    if directions.lang_pairs or not source or not target or source == target:
        raise UserError("--corpus needs two different languages, as in -s en -t de, and does not go with --lang-pairs")
    return LangPair(source, target)


def _require_same_pipeline(pipeline: TextPipeline | None, data_bin: DataBin, retained_files: list[str]) -> None:
    """A data-bin has one pipeline. If it records none, only the subword model can be checked against its files."""
    if pipeline is None:
        return
    if data_bin.pipeline:
        pipeline = pipeline.reuse_models(data_bin.pipeline)
        if pipeline == replace(data_bin.pipeline, language_models=pipeline.language_models):
            return
    if retained_files:
        if data_bin.pipeline or pipeline.lowercase or pipeline.tokenizer:
            raise UserError(
                f"{data_bin.path / retained_files[0]} was made with another text pipeline; choose another --destdir"
            )
        for language in data_bin.list_languages():
            dictionary_path = data_bin.get_dictionary_path(language)
            pipeline.require_matching_dictionary(data_bin.load_dictionary(language), language, dictionary_path)
    if pipeline.has_subword_model and not data_bin.pipeline:
        path = data_bin.path / get_subword_model_name(pipeline.bpe)
        if path.exists() and path.read_bytes().strip() != pipeline.subword_model.strip():
            raise UserError(f"this would replace {path}: pass it as the subword model, or choose another --destdir")


def _require_compatible_dictionaries(
    dictionaries: dict[str, Dictionary], data_bin: DataBin, retained_files: list[str]
) -> None:
    for language, dictionary in dictionaries.items():
        path, dependent_file = data_bin.get_dictionary_path(language), find_dependent_file(language, retained_files)
        if path.exists() and path.stat().st_size and not dictionary.extends(data_bin.load_dictionary(language)):
            if dependent_file:
                raise UserError(
                    f"this would replace {path}, which {dependent_file}.bin needs: "
                    "use that dictionary, or another --destdir"
                )
            require_overwrite_flag(path)
            logger.warning(f"replacing {path}; models that were trained with it will not match this data-bin")


def _require_no_orphaned_targets(output_files: list[TextFile], data_bin: DataBin, retained_files: list[str]) -> None:
    for file in output_files:
        if (target := replace(file, language=file.pair.target).name) in retained_files:
            raise UserError(
                f"{data_bin.path / target}.bin belongs to the source that this would replace; remove it first"
            )


def _write_data_bin(
    data_bin: DataBin, files: list[TextFile], dictionaries: dict[str, Dictionary], is_raw: bool, worker_count: int
) -> None:
    pipeline = data_bin.pipeline if is_raw else None
    with _open_scratch_directory(data_bin.path / ".staging") as staging_directory:
        for language, dictionary in dictionaries.items():
            dictionary.save(staging_directory / get_dictionary_name(language))
        prefixes_by_input: dict[tuple[Path, str, bool], Path] = {}  # several pairs may share an input file
        for file in files:
            prefix, dictionary = staging_directory / file.name, dictionaries[file.language]
            is_target = data_bin.has_target_tokenizer and file.language != file.pair.source
            first_prefix = prefixes_by_input.setdefault((file.path, file.language, is_target), prefix)
            if first_prefix == prefix:
                binarize_file(file.path, prefix, dictionary, pipeline, file.language, is_target, worker_count)
            else:
                for suffix in (".bin", ".idx"):
                    shutil.copyfile(append_suffix(first_prefix, suffix), append_suffix(prefix, suffix))
            text_format = None
            if file.split != "train":
                text_format = "raw" if is_raw else "tokens"
                shutil.copyfile(file.path, append_suffix(prefix, TEXT_SUFFIX))
            checksum = compute_file_checksum(append_suffix(prefix, ".bin"))
            data_bin.entries[file.name] = ManifestEntry(
                file.language, dictionary.compute_fingerprint(), len(dictionary), checksum, text_format
            )
        _commit_staged_files(data_bin, staging_directory)


def _commit_staged_files(data_bin: DataBin, staging_directory: Path) -> None:
    for path in staging_directory.glob("train.*.bin"):
        require_replaceable(data_bin.path / path.name, path)
    data_bin.write_manifest(staging_directory)
    # Move the manifest first: after an interruption, its checksums detect the files that were not replaced.
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name != MANIFEST):
        path.replace(data_bin.path / path.name)
