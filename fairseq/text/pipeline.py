"""Converting raw text to a model's tokens and back: normalization, word tokenizer, casing and subword model."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import Annotated, Any

from fairseq.config.data import TextConfig
from fairseq.errors import UserError
from fairseq.text.added_tokens import encode_with_added_tokens
from fairseq.text.dictionary import Dictionary
from fairseq.text.subword_tokenizers import (
    BertTokenizer,
    JsonSubwordTokenizer,
    SentencePieceTokenizer,
    SubwordTokenizer,
    get_tokenizer_class,
    remove_training_paths,
)
from fairseq.text.subwords import SENTENCEPIECE, WORD_PIECES
from fairseq.text.word_pieces import WordPieceTokenizer, join_word_internal_punctuation, serialize_tokenizers
from fairseq.utils.serialization import Key
from fairseq.utils.text_files import read_lines

# A key of `TextPipeline.language_models`. Marian has one subword model for sources, and this one for targets.
TARGET_SIDE = "@target"

_PERSIAN_CODES = {"fa", "fas", "per", "pes", "prs"}
# Arabic keyboards produce yeh, alef maksura and kaf, for which Persian has different code points.
_PERSIAN_LETTERS = str.maketrans("\u064a\u0649\u0643", "\u06cc\u06cc\u06a9")
_PRESENTATION_FORMS = re.compile("[\ufb50-\ufdff\ufe70-\ufefc]+")


@cache
def get_primary_code(language: str) -> str:
    """Return the primary language subtag: `pt` for `pt-BR`, and `pes` for `pes_Arab`."""
    return re.split("[-_]", language)[0].lower()


def normalize_text(line: str, language: str) -> str:
    """Apply NFC, collapse whitespace and remove byte order marks. Joiners and direction marks are preserved."""
    line = unicodedata.normalize("NFC", " ".join(line.replace("\ufeff", "").split()))
    if get_primary_code(language) in _PERSIAN_CODES:
        line = _PRESENTATION_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), line)
        line = line.translate(_PERSIAN_LETTERS)
    return line


@dataclass(frozen=True)
class TextPipeline:
    """The settings and serialized models of all steps, so that a data-bin or checkpoint needs no other file."""

    normalizes: Annotated[bool, Key("normalises")] = False
    tokenizer: Annotated[str | None, Key("tokenizer")] = None
    moses_no_dash_splits: Annotated[bool, Key("moses_no_dash_splits")] = False
    moses_no_escape: Annotated[bool, Key("moses_no_escape")] = False
    lowercase: Annotated[bool, Key("lowercase")] = False
    bpe: Annotated[str | None, Key("bpe")] = None
    bpe_separator: Annotated[str, Key("bpe_separator")] = "@@"
    subword_model: Annotated[bytes, Key("subword_model")] = b""
    # Per-language subword models, for languages that were added after training.
    language_models: Annotated[dict[str, bytes], Key("own_models")] = field(default_factory=dict)
    # The tokens of a pretrained tokenizer that its subword model lacks.
    added_tokens: Annotated[list[str], Key("added_tokens")] = field(default_factory=list)

    @classmethod
    def from_config(cls, config: TextConfig) -> "TextPipeline | None":
        """Return the pipeline that `config` specifies, or None. --bpe without a model file specifies no step."""
        settings: dict[str, Any] = config.get_values() | {
            "tokenizer": "moses" if config.tokenizer == "moses" else None,
            "bpe": None,
        }
        sentencepiece_path, codes_path = settings.pop("sentencepiece_model"), settings.pop("bpe_codes")
        if not (sentencepiece_path or codes_path):
            return cls(**settings) if settings["tokenizer"] or config.lowercase else None
        bpe = config.bpe or (SENTENCEPIECE if sentencepiece_path else "subword_nmt")
        path = sentencepiece_path if bpe == SENTENCEPIECE else codes_path
        if path is None:
            raise UserError(f"--bpe {bpe} does not go with {sentencepiece_path or codes_path}")
        model = path.read_bytes() if bpe == SENTENCEPIECE else "\n".join(read_lines(path)).encode()
        pipeline = replace(cls(**settings), bpe=bpe, subword_model=model)
        try:
            pipeline.subword_tokenizer.validate_model()
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return pipeline

    @classmethod
    def from_word_pieces(cls, by_language: Mapping[str, WordPieceTokenizer]) -> "TextPipeline":
        return cls(bpe=WORD_PIECES, subword_model=serialize_tokenizers(by_language))

    def lowercases(self, language: str) -> bool:
        tokenizer = self.subword_tokenizer
        if isinstance(tokenizer, BertTokenizer) and language in tokenizer.by_language:
            return self.lowercase or tokenizer.by_language[language].lowercase
        return self.lowercase

    @cached_property
    def subword_tokenizer(self) -> SubwordTokenizer:
        """It encodes the languages without an entry in `language_models`, and decodes all languages."""
        return get_tokenizer_class(self.bpe)(self.subword_model, self.bpe_separator, self.added_tokens)

    @cached_property
    def _language_tokenizers(self) -> dict[str, SubwordTokenizer]:
        tokenizer_class = get_tokenizer_class(self.bpe, is_language_model=True)
        return {key: tokenizer_class(model, self.bpe_separator) for key, model in self.language_models.items()}

    def _get_tokenizer(self, language: str, is_target: bool = False) -> SubwordTokenizer:
        key = TARGET_SIDE if is_target and language not in self.language_models else language
        return self._language_tokenizers.get(key, self.subword_tokenizer)

    @property
    def has_subword_model(self) -> bool:
        return self.bpe is not None

    @property
    def supports_new_languages(self) -> bool:
        return self.subword_tokenizer.supports_new_languages and TARGET_SIDE not in self.language_models

    def with_language_model(self, language: str, model: bytes) -> "TextPipeline":
        return replace(self, language_models=self.language_models | {language: model})

    def select_languages(self, languages: Sequence[str]) -> "TextPipeline":
        """Return a copy without the per-language models of languages other than `languages`."""
        models = {key: model for key, model in self.language_models.items() if key in (*languages, TARGET_SIDE)}
        return replace(self, language_models=models)

    def remove_paths(self) -> "TextPipeline":
        """Return a copy whose subword models record no local paths, for export."""
        if not isinstance(self.subword_tokenizer, SentencePieceTokenizer):
            return self
        language_models = {language: remove_training_paths(model) for language, model in self.language_models.items()}
        return replace(self, subword_model=remove_training_paths(self.subword_model), language_models=language_models)

    def reuse_models(self, other: "TextPipeline") -> "TextPipeline":
        """Return a copy that uses the SentencePiece models of `other` where they differ only in recorded paths."""
        if self.bpe != other.bpe or not isinstance(self.subword_tokenizer, SentencePieceTokenizer):
            return self

        def select_model(model: bytes, candidate: bytes) -> bytes:
            is_same = model == candidate or remove_training_paths(model) == remove_training_paths(candidate)
            return candidate if is_same else model

        language_models = {
            name: select_model(model, other.language_models.get(name, model))
            for name, model in self.language_models.items()
        }
        return replace(
            self, subword_model=select_model(self.subword_model, other.subword_model), language_models=language_models
        )

    def merge(self, other: "TextPipeline") -> "TextPipeline | None":
        """Return a copy that also has the steps that only `other` specifies, or None if the two conflict."""
        other = other.reuse_models(self)
        language_models = self.language_models | other.language_models
        if language_models != other.language_models | self.language_models:
            return None
        pipelines = [replace(pipeline, language_models=language_models) for pipeline in (self, other)]
        values, other_values, defaults = map(asdict, (*pipelines, TextPipeline()))
        merged = TextPipeline(
            **{name: other_values[name] if value == defaults[name] else value for name, value in values.items()}
        )
        if any(value not in (defaults[name], getattr(merged, name)) for name, value in other_values.items()):
            return None
        # A pipeline with `normalizes` was applied by fairseq-preprocess, so it is complete and cannot gain steps.
        if any(pipeline.normalizes and pipeline != merged for pipeline in pipelines):
            return None
        return merged

    def require_matching_dictionary(self, dictionary: Dictionary, language: str, name: object) -> None:
        """Raise UserError if `dictionary` lacks the subwords of the subword model for `language`."""
        if isinstance(self.subword_tokenizer, JsonSubwordTokenizer) or TARGET_SIDE in self.language_models:
            return  # these pretrained tokenizers define their dictionaries
        # Single characters and bytes are common to all models, and padding symbols belong to none.
        symbols = {symbol for symbol in dictionary.symbols if not re.fullmatch(r".|<.*>|madeupword\d+|__.+__", symbol)}
        if not self._get_tokenizer(language).matches_vocabulary(symbols):
            raise UserError(
                f"{name} does not contain the subwords of this {self.bpe} model: it was built with another model, "
                "or from text that was not split into subwords"
            )

    def tokenize_words(self, lines: Sequence[str], language: str) -> list[str]:
        """Apply the steps that precede the subword model."""
        result = [normalize_text(line, language) if self.normalizes else " ".join(line.split()) for line in lines]
        if self.tokenizer == "moses":
            tokenize = _load_moses(language)[0].tokenize
            split_dashes, escape = not self.moses_no_dash_splits, not self.moses_no_escape
            result = [
                tokenize(line, aggressive_dash_splits=split_dashes, escape=escape, return_str=True) for line in result
            ]
        return [line.lower() for line in result] if self.lowercase else result

    def encode(self, lines: Sequence[str], language: str, is_target: bool = False) -> list[str]:
        word_lines, tokenizer = self.tokenize_words(lines, language), self._get_tokenizer(language, is_target)
        if self.added_tokens and language not in self.language_models:
            return encode_with_added_tokens(tokenizer, word_lines, language, self.added_tokens)
        return tokenizer.encode(word_lines, language)

    def join_subwords(self, subwords: str) -> str:
        """Invert only the subword step."""
        return self.subword_tokenizer.decode(subwords)

    def detokenize(self, words: str, language: str) -> str:
        if isinstance(self.subword_tokenizer, BertTokenizer):
            return _load_moses(language)[1].detokenize(join_word_internal_punctuation(words).split(), unescape=False)
        return _load_moses(language)[1].detokenize(words.split()) if self.tokenizer == "moses" else words

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)  # excludes the cached tokenizers


@cache
def _load_moses(language: str) -> tuple[Any, Any]:
    from sacremoses import MosesDetokenizer, MosesTokenizer

    return MosesTokenizer(get_primary_code(language)), MosesDetokenizer(get_primary_code(language))
