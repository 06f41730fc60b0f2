"""Detecting raw text where subwords are expected, and the reverse. Either would silently corrupt translations."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq.errors import UserError
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subwords import SENTENCEPIECE, WORD_START
from fairseq.utils.ragged import Ragged

logger = logging.getLogger(__name__)

_WORD_PIECE_MARKER = re.compile(r"\w ##\w")
_SUBWORD_NMT_MARKER = re.compile(r"@@ (?<=\S@@ )")  # in the header of a diff, @@ is a separate token
# SentencePiece marks each word, and the first may follow a tag. In raw text, U+2581 is a block symbol.
_SENTENCEPIECE_LINE = re.compile(rf"\s*(?:[<\[_]\S+ )*(?={WORD_START}).*?(?<!\S){WORD_START} ?[^\W_]")
_MIN_BYTE_TOKEN_COUNT = 100  # for a warning. A few emoji in a short input do not indicate another script.


@dataclass(frozen=True)
class TokenCounts:
    line_count: int = 0
    token_count: int = 0  # without </s>
    unknown_count: int = 0
    byte_token_count: int = 0
    empty_line_count: int = 0
    sentencepiece_line_count: int = 0  # input lines that contain this format's markers
    subword_nmt_line_count: int = 0
    word_piece_line_count: int = 0

    @classmethod
    def from_lines(
        cls, input_lines: Sequence[str], subword_lines: Sequence[str], encoded: Ragged, unknown_id: int
    ) -> "TokenCounts":
        return cls(
            line_count=len(input_lines),
            token_count=len(encoded.tokens) - len(input_lines),
            unknown_count=int(np.count_nonzero(encoded.tokens == unknown_id)),
            byte_token_count=sum(line.count("<0x") for line in subword_lines),
            empty_line_count=int(np.count_nonzero(encoded.lengths == 1)),
            sentencepiece_line_count=sum(
                bool(_SENTENCEPIECE_LINE.match(line)) for line in input_lines if WORD_START in line
            ),
            subword_nmt_line_count=sum(bool(_SUBWORD_NMT_MARKER.search(line)) for line in input_lines if "@@ " in line),
            word_piece_line_count=sum(bool(_WORD_PIECE_MARKER.search(line)) for line in input_lines if "##" in line),
        )

    @property
    def _unknown_fraction(self) -> float:
        return self.unknown_count / self.token_count

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(
            *(left + right for left, right in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def require_matching_text(self, name: object, dictionary: Dictionary, pipeline: TextPipeline | None) -> None:
        """Raise UserError if the text `name` has the wrong form. `pipeline` is the one that was applied, if any."""
        if pipeline and pipeline.has_subword_model:
            self._require_raw_text(name, dictionary)
        else:
            self._require_subword_text(name, dictionary)

    def _require_raw_text(self, name: object, dictionary: Dictionary) -> None:
        line_count = self.line_count - self.empty_line_count
        if (
            2 * self.sentencepiece_line_count > line_count
            or 2 * self.subword_nmt_line_count > max(line_count, 10)
            or (dictionary.is_bert_vocabulary and 10 * self.word_piece_line_count > max(line_count, 20))
        ):
            raise UserError(f"{name} is already split into subwords, but raw text is expected: it would be split twice")

    def _require_subword_text(self, name: object, dictionary: Dictionary) -> None:
        line_count, style = self.line_count - self.empty_line_count, dictionary.subword_style
        if (
            dictionary.is_bert_vocabulary
            and not self.word_piece_line_count
            and self.unknown_count >= max(5, self.token_count / 20)
        ):
            raise UserError(
                f"{name}: {self._unknown_fraction:.0%} of the tokens are [UNK]. It looks like raw text, but BERT "
                "subwords are expected: preprocess with --bert-model-name and --decoder-bert-model-name"
            )
        # SentencePiece marks every line. BPE leaves many lines unmarked, so its threshold is stricter.
        if style == SENTENCEPIECE:
            flag, is_raw = "--sentencepiece-model", 2 * self.sentencepiece_line_count < line_count
        else:
            flag = "--bpe-codes"
            is_raw = style is not None and 20 * self.subword_nmt_line_count < line_count and self.unknown_count >= 5
        if is_raw and 10 * self.unknown_count >= self.token_count:
            raise UserError(
                f"{name}: {self._unknown_fraction:.0%} of the tokens are <unk>. It looks like raw text, but the "
                f"dictionary contains {style} subwords: split it first or, when translating, pass {flag}"
            )

    def warn_if_mostly_unknown(self, name: object) -> None:
        if 3 * self.unknown_count > self.token_count:
            logger.warning(f"{name}: {self._unknown_fraction:.0%} of the tokens are <unk>; is the dictionary right?")
        if 3 * self.byte_token_count > self.token_count and self.byte_token_count >= _MIN_BYTE_TOKEN_COUNT:
            fraction = self.byte_token_count / self.token_count
            logger.warning(
                f"{name}: {fraction:.0%} of the tokens are single bytes; the subword model lacks this script"
            )
