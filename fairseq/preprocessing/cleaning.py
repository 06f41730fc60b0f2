"""Normalizing a corpus's pairs, and the reasons to reject one that need no other pair."""

import re

from fairseq.documents.inline_text import remove_html
from fairseq.documents.pairs import Rejection

MAX_SEGMENT_BYTES = 2000
# One side is too long for the other above `_MAX_LENGTH_RATIO * other + _LENGTH_MARGIN`.
_MAX_LENGTH_RATIO = 2.5
_LENGTH_MARGIN = 16
_SPACES_AND_CONTROLS = re.compile(r"[\x00-\x20\x7f-\x9f\u2028\u2029]+")  # no-break spaces are kept
_INVISIBLE_CODE = re.compile(r"\ufeff|\x1b\[[\d;]*m")  # a byte order mark or a terminal color
_INVALID_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can encode an unpaired surrogate


def clean_text(text: str) -> str:
    """Return `text` as one line, without HTML and with single spaces."""
    if "<" in text or "&" in text:
        text = remove_html(text)
    if "  " in text or not text.isprintable():
        text = _SPACES_AND_CONTROLS.sub(" ", _INVALID_CHARACTER.sub("\ufffd", _INVISIBLE_CODE.sub("", text)))
    return text.strip()


def find_rejection(source: str, target: str, declared_rejection: Rejection | None) -> Rejection | None:
    """`source` and `target` are cleaned. `declared_rejection` is the reader's."""
    if not source or not target:
        return declared_rejection or Rejection.EMPTY
    if source == target:
        return Rejection.UNTRANSLATED
    if declared_rejection:
        return declared_rejection
    if "\ufffd" in source or "\ufffd" in target:
        return Rejection.MALFORMED
    source_length, target_length = len(source), len(target)
    if (
        source_length + target_length > MAX_SEGMENT_BYTES // 4
        and max(len(source.encode()), len(target.encode())) > MAX_SEGMENT_BYTES
    ):
        return Rejection.TOO_LONG
    longer, shorter = (source, target) if source_length > target_length else (target, source)
    # Characters are comparable between alphabets, and UTF-8 bytes between an alphabet and Chinese or Japanese.
    if len(longer) > _MAX_LENGTH_RATIO * len(shorter) + _LENGTH_MARGIN and (
        len(longer.encode()) > _MAX_LENGTH_RATIO * len(shorter.encode()) + _LENGTH_MARGIN
    ):
        return Rejection.LENGTH_MISMATCH
    return None
