"""What every corpus reader yields, and the rules that the readers share."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, format_list
from fairseq.text.language_codes import get_base_language, is_same_language


class Rejection(StrEnum):
    """Why a pair is not used. The values appear in the log, in the file of rejected pairs and in the Python API."""

    EMPTY = "empty"
    UNTRANSLATED = "untranslated"
    FUZZY = "fuzzy"
    MALFORMED = "malformed"
    TOO_LONG = "too_long"
    LENGTH_MISMATCH = "length_mismatch"
    DUPLICATE = "duplicate"
    NEAR_HELD_OUT = "near_held_out"


# The line number, source, target, and any rejection that the file itself implies. A plain tuple, for speed.
type RawPair = tuple[int, str, str, Rejection | None]
type DeclaredLanguages = tuple[str | None, str | None]  # a file's source and target language


def matches_pair(pair: LangPair, source_code: str | None, target_code: str | None) -> bool:
    """Whether a file with these declared languages has the direction `pair`. A missing or invalid code matches any."""
    codes = zip(pair.languages, (source_code, target_code), strict=True)
    return all(is_same_language(expected, code) for expected, code in codes if code and get_base_language(code))


def create_language_error(path: Path, pair: LangPair, candidates: Iterable[str | DeclaredLanguages]) -> UserError:
    """`candidates` are the file's language codes or directions."""
    names = {
        candidate if isinstance(candidate, str) else " into ".join(code or "any language" for code in candidate)
        for candidate in candidates
    }
    return UserError(
        f"{path} declares {format_candidates(names)}, and has no text from {pair.source} into {pair.target}; "
        "choose the languages with -s and -t, or correct the declaration"
    )


def format_candidates(candidates: Collection[str]) -> str:
    return format_list([candidate[:40] for candidate in sorted(candidates)[:50]] + ["..."] * (len(candidates) > 50))
