"""Selecting the subword model and dictionaries for fairseq-preprocess.

`retained_files` lists the existing binarized files that are not rewritten. Their vocabularies must not change.
"""

import logging
from dataclasses import replace
from pathlib import Path

from fairseq.config.data import TextConfig
from fairseq.config.flags import refuse_flags
from fairseq.config.lang_pair import LangPair
from fairseq.config.model import BertNamesConfig
from fairseq.config.preprocessing import VocabularyConfig
from fairseq.data.data_bin import DataBin
from fairseq.errors import UserError
from fairseq.preprocessing.binarize import count_tokens
from fairseq.preprocessing.learn_subwords import learn_sentencepiece
from fairseq.preprocessing.raw_files import TextFile
from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subword_tokenizers import BpeTokenizer, SentencePieceTokenizer
from fairseq.text.subwords import BPE_FORMATS, SENTENCEPIECE
from fairseq.text.word_pieces import WordPieceTokenizer, assign_tokenizers
from fairseq.utils.pretrained_files import PretrainedFiles

logger = logging.getLogger(__name__)


def group_training_paths(files: list[TextFile]) -> dict[str, list[Path]]:
    paths: dict[str, list[Path]] = {}
    for file in files:
        if file.split == "train" and file.path not in paths.setdefault(file.language, []):
            paths[file.language].append(file.path)
    return paths


def build_subword_vocabulary(
    config: VocabularyConfig,
    text_config: TextConfig,
    files: list[TextFile],
    data_bin: DataBin,
    retained_files: list[str],
) -> tuple[TextPipeline, dict[str, Dictionary]]:
    """For raw text, return one subword model and one shared dictionary: from flags, from `data_bin`, or learned."""
    refuse_flags(
        config.explicit_names & {"tgtdict", "thresholdsrc", "thresholdtgt", "nwordssrc", "nwordstgt"},
        "does not go with --lang-pairs, where --vocab-size or --srcdict applies to all languages",
    )
    training_paths = group_training_paths(files)
    dictionary = Dictionary.load(config.srcdict) if config.srcdict else None
    if text_config.bpe in BPE_FORMATS and not text_config.bpe_codes:
        raise UserError(f"--bpe {text_config.bpe} needs --bpe-codes; only a SentencePiece model can be learned")
    pipeline = TextPipeline.from_config(text_config) or TextPipeline()
    has_explicit_size = "vocab_size" in config.explicit_names
    follows_dict_only = not data_bin.entries and not has_explicit_size
    merged = data_bin.pipeline and data_bin.pipeline.merge(pipeline)
    if merged and (retained_files or not training_paths or follows_dict_only):
        pipeline = merged
        if merged.language_models or not isinstance(merged.subword_tokenizer, SentencePieceTokenizer | BpeTokenizer):
            raise UserError(f"{data_bin.path} has the vocabularies of a trained model: pass it again with --pretrained")
        dictionary = dictionary or next(map(data_bin.load_dictionary, data_bin.list_languages()), None)
        _log_reuse(f"the subword model and dictionary of {data_bin.path}", ignores_size_flags=has_explicit_size)
    elif not pipeline.has_subword_model:
        if not training_paths or dictionary:
            raise UserError("there is no subword model: give --sentencepiece-model, or --trainpref alone to learn one")
        if retained_files:
            raise UserError(
                f"{data_bin.path / retained_files[0]} was made with another subword model; choose another --destdir"
            )
        pipeline = replace(pipeline, normalizes=True)
        model = learn_sentencepiece(training_paths, pipeline, config.vocab_size)
        pipeline = replace(pipeline, bpe=SENTENCEPIECE, subword_model=model)
    elif isinstance(pipeline.subword_tokenizer, SentencePieceTokenizer):
        # A model that `learn_sentencepiece` trained for another data-bin still needs normalized input.
        pipeline = replace(pipeline, normalizes=pipeline.subword_tokenizer.has_identity_normalization())
    if dictionary is None:
        if not isinstance(pipeline.subword_tokenizer, SentencePieceTokenizer):
            raise UserError(f"--bpe {pipeline.bpe} with --lang-pairs needs its dictionary, as --srcdict")
        dictionary = Dictionary(SPECIAL_SYMBOLS).with_symbols(pipeline.subword_tokenizer.list_subwords())
        dictionary = dictionary.pad_to_multiple(config.padding_factor)
    return pipeline, {file.language: dictionary for file in files}


def build_token_dictionaries(
    config: VocabularyConfig, files: list[TextFile], data_bin: DataBin, retained_files: list[str], worker_count: int
) -> dict[str, Dictionary]:
    """For tokenized text, take each side's dictionary from a flag, from `data_bin`, or from training token counts."""
    training_paths = group_training_paths(files)
    if "vocab_size" in config.explicit_names:
        raise UserError("--vocab-size goes with --lang-pairs and raw text; with -s and -t, use --nwordssrc")
    source, target = files[0].pair.languages

    def select_dictionary(languages: list[str], explicit_path: Path | None, threshold: int, size: int) -> Dictionary:
        if explicit_path:
            return Dictionary.load(explicit_path)
        for language in languages:
            if data_bin.get_dictionary_path(language).exists() and (
                not training_paths or find_dependent_file(language, retained_files)
            ):
                _log_reuse(data_bin.get_dictionary_path(language), ignores_size_flags=threshold > 0 or size > 0)
                return data_bin.load_dictionary(language)
        if not training_paths:
            raise UserError(f"there is no dictionary for {languages[0]}: give --trainpref, or --srcdict and --tgtdict")
        paths = [path for language in languages for path in training_paths.get(language, [])]
        dictionary = Dictionary.from_counts(count_tokens(paths, worker_count), threshold, size)
        return dictionary.pad_to_multiple(config.padding_factor)

    file_languages = list(dict.fromkeys(file.language for file in files))
    if config.joined_dictionary:
        if config.srcdict and config.tgtdict:
            raise UserError("--joined-dictionary takes either --srcdict or --tgtdict, not both")
        joined = select_dictionary(
            file_languages, config.srcdict or config.tgtdict, config.thresholdsrc, config.nwordssrc
        )
        return dict.fromkeys(file_languages, joined)
    dictionaries = {source: select_dictionary([source], config.srcdict, config.thresholdsrc, config.nwordssrc)}
    if target in file_languages:
        dictionaries[target] = select_dictionary([target], config.tgtdict, config.thresholdtgt, config.nwordstgt)
    return dictionaries


def load_bert_vocabularies(
    names: BertNamesConfig, config: VocabularyConfig, text_config: TextConfig, pair: LangPair
) -> tuple[TextPipeline | None, dict[str, Dictionary]]:
    """Load from the BERT models for raw text, or from dictionary files for text that is already tokenized."""
    refuse_flags(
        (text_config.explicit_names | config.explicit_names) - {"srcdict", "tgtdict"},
        "does not go with BERTs, which define their tokenizers and vocabularies",
    )
    if config.srcdict and config.tgtdict:
        paths = zip(pair.languages, (config.srcdict, config.tgtdict), strict=True)
        return None, {language: _load_bert_dictionary(path) for language, path in paths}
    if not (names.bert_model_name and names.decoder_bert_model_name) or config.srcdict or config.tgtdict:
        raise UserError(
            "give --bert-model-name and --decoder-bert-model-name for raw text, "
            "or --srcdict and --tgtdict for text that is already split into BERT subwords"
        )
    berts = map(PretrainedFiles.locate, (names.bert_model_name, names.decoder_bert_model_name))
    tokenizers = assign_tokenizers(pair.languages, *map(WordPieceTokenizer.from_pretrained, berts))
    dictionaries = {language: Dictionary(tokenizer.symbols) for language, tokenizer in tokenizers.items()}
    return TextPipeline.from_word_pieces(tokenizers), dictionaries


def _load_bert_dictionary(path: Path) -> Dictionary:
    dictionary = Dictionary.load(path, includes_specials=True)
    return Dictionary.from_bert(dictionary.symbols, path, dictionary.counts)


def _log_reuse(description: object, ignores_size_flags: bool) -> None:
    if ignores_size_flags:
        logger.warning(f"using {description}, on which existing files depend; the vocabulary size flags are ignored")
    else:
        logger.info(f"using {description}")


def find_dependent_file(language: str, retained_files: list[str]) -> str | None:
    return next((name for name in retained_files if name.endswith(f".{language}")), None)
