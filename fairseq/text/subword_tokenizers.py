"""One `Tokenizer` class for each subword format, and the table that selects it from `TextPipeline.bpe`.

A tokenizer parses its model on first use, so constructing one and decoding with it load nothing.
"""

import io
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from fairseq.errors import UserError, format_list
from fairseq.text import byte_level
from fairseq.text.added_tokens import mark_word_starts
from fairseq.text.json_tokenizer import JsonTokenizer
from fairseq.text.subwords import (
    BPE_FORMATS,
    BYTE_LEVEL_JSON,
    SENTENCEPIECE,
    WORD_PIECES,
    WORD_START_JSON,
    Tokenizer,
    join_bpe_subwords,
    join_sentencepiece_subwords,
    join_word_pieces,
)
from fairseq.text.word_pieces import WordPieceTokenizer, deserialize_tokenizers

_PATH_FIELDS = {
    "trainer_spec": ("input", "model_prefix", "seed_sentencepieces_file"),
    "normalizer_spec": ("normalization_rule_tsv",),
    "denormalizer_spec": ("normalization_rule_tsv",),
}


@dataclass
class SubwordTokenizer(Tokenizer):
    """The base class of the tokenizers that a text pipeline creates from a serialized `model`."""

    filename: ClassVar[str] = "bpe.codes"  # of `model`, in a data-bin
    supports_new_languages: ClassVar[bool] = True  # whether --new-langs can add a per-language model

    model: bytes
    separator: str = "@@"
    added_tokens: Sequence[str] = ()

    def validate_model(self) -> None:
        """Raise UserError if `model` is malformed. Only the formats that a flag can name need to check."""

    def matches_vocabulary(self, symbols: Set[str]) -> bool:
        """Return False if a dictionary's multi-character `symbols` evidently come from another model."""
        return True


class IdentityTokenizer(SubwordTokenizer):
    """For a pipeline without a subword model."""

    def encode(self, lines: Sequence[str], language: str) -> list[str]:
        return list(lines)

    def decode(self, subwords: str) -> str:
        return subwords


class SentencePieceTokenizer(SubwordTokenizer):
    filename = "sentencepiece.model"

    @cached_property
    def _processor(self) -> Any:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(self.model)
        except RuntimeError:
            raise UserError("not a SentencePiece model") from None
        return processor

    def encode(self, lines: Sequence[str], language: str) -> list[str]:
        if len(lines) == 1:  # for a list, the library starts a thread
            return [" ".join(self._processor.encode(lines[0], out_type=str))]
        return [" ".join(tokens) for tokens in self._processor.encode(list(lines), out_type=str, num_threads=1)]

    def decode(self, subwords: str) -> str:
        if self.added_tokens:
            subwords = mark_word_starts(subwords, self.added_tokens)
        return join_sentencepiece_subwords(subwords)

    def validate_model(self) -> None:
        self._processor  # noqa: B018

    def matches_vocabulary(self, symbols: Set[str]) -> bool:
        subwords = {subword for subword in self.list_subwords() if not re.fullmatch(r".|<.*>", subword)}
        return len(symbols & subwords) >= 0.6 * min(len(symbols), len(subwords))

    def has_identity_normalization(self) -> bool:
        return "\ufb01" in self._processor.normalize("\ufb01")  # all other normalization rules split this ligature

    def parse_model(self) -> Any:
        """Return `model` as a protocol buffer message."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self.model)

    def list_subwords(self) -> list[str]:
        return [self._processor.id_to_piece(index) for index in range(self._processor.get_piece_size())]


class BpeTokenizer(SubwordTokenizer):
    """Byte-pair codes from subword-nmt or fastBPE."""

    @cached_property
    def _encoder(self) -> Any:
        from subword_nmt.apply_bpe import BPE

        return BPE(io.StringIO(self.convert_codes()), -1, self.separator)

    def convert_codes(self) -> str:
        """Return the codes in subword-nmt's format, with a version header."""
        return _convert_bpe_codes(self.model.decode())

    def encode(self, lines: Sequence[str], language: str) -> list[str]:
        return list(map(self._encoder.segment, lines))

    def decode(self, subwords: str) -> str:
        return join_bpe_subwords(subwords, self.separator)

    def validate_model(self) -> None:
        self._encoder  # noqa: B018

    def matches_vocabulary(self, symbols: Set[str]) -> bool:
        return len(symbols) < 500 or any(symbol.endswith(self.separator) for symbol in symbols)


class BertTokenizer(SubwordTokenizer):
    """One WordPiece vocabulary per language."""

    filename = "word-pieces.json"
    supports_new_languages = False

    @cached_property
    def by_language(self) -> dict[str, WordPieceTokenizer]:
        return deserialize_tokenizers(self.model)

    def encode(self, lines: Sequence[str], language: str) -> list[str]:
        if language not in self.by_language:
            raise UserError(f"there is no BERT tokenizer for {language}, only for {format_list(self.by_language)}")
        return self.by_language[language].encode(lines)

    def decode(self, subwords: str) -> str:
        return join_word_pieces(subwords)


class JsonSubwordTokenizer(SubwordTokenizer):
    """The base class for a `model` that is the content of a tokenizer.json."""

    filename = "tokenizer.json"

    @cached_property
    def _encoder(self) -> JsonTokenizer:
        return JsonTokenizer(self.model)

    def encode(self, lines: Sequence[str], language: str) -> list[str]:
        return self._encoder.encode(lines)


class WordStartTokenizer(JsonSubwordTokenizer):
    """A tokenizer.json with SentencePiece's word-start markers."""

    def decode(self, subwords: str) -> str:
        return join_sentencepiece_subwords(subwords)


class ByteLevelTokenizer(JsonSubwordTokenizer):
    supports_new_languages = False

    def decode(self, subwords: str) -> str:
        text = byte_level.decode_subwords(subwords.split())
        return " ".join(text.replace("\0", " ").split())


_TOKENIZER_CLASSES: dict[str | None, type[SubwordTokenizer]] = {
    None: IdentityTokenizer,
    SENTENCEPIECE: SentencePieceTokenizer,
    **dict.fromkeys(BPE_FORMATS, BpeTokenizer),
    WORD_PIECES: BertTokenizer,
    WORD_START_JSON: WordStartTokenizer,
    BYTE_LEVEL_JSON: ByteLevelTokenizer,
}


def get_tokenizer_class(bpe: str | None, is_language_model: bool = False) -> type[SubwordTokenizer]:
    """Return the class for a pipeline's shared subword model or, with `is_language_model`, its per-language ones."""
    if bpe not in _TOKENIZER_CLASSES:
        raise UserError(f"unknown subword format {bpe!r}")
    tokenizer_class = _TOKENIZER_CLASSES[bpe]
    if is_language_model and tokenizer_class is not BpeTokenizer:
        return SentencePieceTokenizer
    return tokenizer_class


def remove_training_paths(model: bytes) -> bytes:
    """Return the SentencePiece `model` without the file paths that its trainer recorded. Tokenization is unchanged."""
    proto = SentencePieceTokenizer(model).parse_model()
    for section, field_names in _PATH_FIELDS.items():
        if proto.HasField(section):
            for field_name in field_names:
                getattr(proto, section).ClearField(field_name)
    return proto.SerializeToString()


def _convert_bpe_codes(codes: str) -> str:
    """Validate subword-nmt or fastBPE `codes`, and return them in subword-nmt's format with a version header."""
    lines = codes.rstrip("\n").split("\n")
    header = lines.pop(0) if lines[0].startswith("#version") else None
    if header and ":" in header and not re.fullmatch(r"#version: *0\.[12](\.0+)* *", header):
        raise UserError(f"line 1 must be '#version: 0.1' or '#version: 0.2', not {header[:40]!r}")
    if not lines:
        raise UserError("there are no merges")
    merges = [line.strip(" ").split(" ") for line in lines]
    for line_number, merge in enumerate(merges, 2 if header else 1):
        if len(merge) not in (2, 3) or not all(merge):
            raise UserError(f"line {line_number} is not a merge of two subwords")
    # fastBPE appends a count to each merge, has no header, and merges like subword-nmt's version 0.2.
    header = header or f"#version: {'0.2' if len(merges[0]) == 3 else '0.1'}"
    return "\n".join([header, *(" ".join(merge[:2]) for merge in merges)])
