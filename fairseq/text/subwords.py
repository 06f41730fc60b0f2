"""The tokenizer protocol, and the markers with which subword formats encode word boundaries."""

import re
from collections.abc import Sequence
from typing import Protocol

WORD_START = "\u2581"  # SentencePiece's marker

# Values of `TextPipeline.bpe`, which data-bins and checkpoints store.
SENTENCEPIECE = "sentencepiece"
BPE_FORMATS = "subword_nmt", "fastbpe"
WORD_PIECES = "bert"  # one BERT tokenizer per language
WORD_START_JSON = "tokenizers"  # a tokenizer.json whose subwords have `WORD_START` markers
BYTE_LEVEL_JSON = "byte_level"  # a byte-level tokenizer.json, as in BART

_SPACE_MARKERS = {"wordpiece": "_", "letter": "|", "_EOW": "_EOW"}  # by --remove-bpe style
_BYTE_FALLBACK_TOKENS = re.compile(r"(?:<0x[0-9A-F]{2}> ?)+")


class Tokenizer(Protocol):
    def encode(self, lines: Sequence[str], language: str) -> list[str]:
        """Convert lines of words in `language` to lines of space-separated subwords."""

    def decode(self, subwords: str) -> str:
        """Convert a line of space-separated subwords to words, without loading the subword model."""


def join_subwords_by_style(line: str, style: str | None) -> str:
    """Join the subwords of `line` according to the --remove-bpe `style`."""
    if style is None or style == "none":
        return line
    if style == SENTENCEPIECE:
        return join_sentencepiece_subwords(line)
    if style in _SPACE_MARKERS:
        return _restore_spaces(line, _SPACE_MARKERS[style])
    if style == WORD_PIECES:
        return join_word_pieces(line)
    if style == "silence":
        return " ".join(line.replace("<SIL>", "").split())
    if style == "@@":  # without a trailing space, it removes the markers but joins nothing
        return line.replace("@@", "").rstrip()
    return join_bpe_subwords(line, "@@")


def join_sentencepiece_subwords(line: str) -> str:
    if "<0x" in line:
        line = _BYTE_FALLBACK_TOKENS.sub(_decode_bytes, line)
    return _restore_spaces(line, WORD_START)


def join_bpe_subwords(line: str, separator: str) -> str:
    return f"{line} ".replace(f"{separator} ", "").rstrip()


def join_word_pieces(line: str) -> str:
    return line.replace(" ##", "").removeprefix("##")


def detect_subword_style(line: str) -> str | None:
    """Return the --remove-bpe style whose markers `line` contains, or None."""
    if WORD_START in line:
        return SENTENCEPIECE
    return "subword_nmt" if "@@ " in line else None


def _restore_spaces(line: str, marker: str) -> str:
    return line.replace(" ", "").replace(marker, " ").strip()


def _decode_bytes(match: re.Match[str]) -> str:
    text = bytes.fromhex(re.sub(r"<0x|>", "", match[0])).decode(errors="replace")
    return re.sub(r"[\s\0]", WORD_START, text)  # a model must not be able to output a line break or a NUL
