"""A glossary of source terms and their translations, and finding its terms in a source and in a translation."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from fairseq.errors import UserError
from fairseq.text.characters import UNSPACED_SCRIPTS

MAX_ENTRY_COUNT = 1_000_000
MAX_TERM_LENGTH = 1024  # in characters

_WORD_CHARACTER = rf"[[\p{{L}}\p{{N}}\p{{M}}_]--[{UNSPACED_SCRIPTS}]]"
# The unit of matching: a word, one character of an unspaced script with its marks, or any other visible character.
_UNIT = regex.compile(rf"{_WORD_CHARACTER}+|\S\p{{M}}*", regex.V1)
_EQUIVALENT_PUNCTUATION = str.maketrans("’‐‑", "'--")
_INNER_CAPITAL = regex.compile(r"\p{L}\p{Lu}")  # as in IT and iOS
_MAX_ACRONYM_LENGTH = 4
# A shorter target term occurs inside unrelated words, as "Ton" does in "Washington", so it must start its word.
_MIN_COMPOUND_PART_LENGTH = 5
# An ending may replace the final vowel of a long word, as in "biblioteka" and "biblioteki".
_REPLACEABLE_VOWEL = regex.compile(r"(?<=\p{L}{5})[aeiouyаеёиоуыэюяіαηο]$")


class GlossaryEntry(NamedTuple):
    source: str
    target: str


class TermMatch(NamedTuple):
    """An occurrence of a source term, `text[start:end]`."""

    start: int
    end: int
    entries: tuple[GlossaryEntry, ...]  # the preferred one first


def _normalize_term(term: str) -> str:
    return unicodedata.normalize("NFC", " ".join(term.split()))


def _split_units(text: str) -> list[str]:
    return _UNIT.findall(unicodedata.normalize("NFC", text).translate(_EQUIVALENT_PUNCTUATION))


def _create_key(units: Sequence[str]) -> str:
    return " ".join(units).casefold()


class Glossary:
    """Immutable, so threads can share it. Entries with one source term are alternatives, and the first is preferred."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        """`pairs` are (source term, target term)."""
        entries: dict[GlossaryEntry, None] = {}
        for pair in pairs:
            source, target = entry = GlossaryEntry._make(map(_normalize_term, pair))
            if not (source and target):
                raise UserError(f"a glossary entry needs a source term and a target term: {(source or target)[:80]!r}")
            if max(len(source), len(target)) > MAX_TERM_LENGTH:
                raise UserError(f"the glossary entry {source[:80]!r} exceeds {MAX_TERM_LENGTH:,} characters")
            entries[entry] = None
            if len(entries) > MAX_ENTRY_COUNT:
                raise UserError(f"a glossary can have at most {MAX_ENTRY_COUNT:,} entries")
        self.entries = tuple(entries)
        self._is_capitalized = not any(entry.source[0].islower() for entry in entries)
        self._entries_by_key: dict[str, list[GlossaryEntry]] = {}
        self._unit_counts: dict[str, set[int]] = {}  # of the terms that start with a unit, by that unit's key
        for entry in entries:
            units = _split_units(entry.source)
            self._entries_by_key.setdefault(_create_key(units), []).append(entry)
            self._unit_counts.setdefault(_create_key(units[:1]), set()).add(len(units))

    def __len__(self) -> int:
        return len(self.entries)

    def find_terms(self, text: str) -> list[TermMatch]:
        """Return the occurrences of source terms, in the order of `text`. Of two that overlap, the longer applies."""
        units = _split_units(text)
        candidates = [
            (index, index + unit_count, entries)
            for index, unit in enumerate(units)
            for unit_count in self._unit_counts.get(unit.casefold(), ())
            if index + unit_count <= len(units)
            and (entries := self._entries_by_key.get(_create_key(units[index : index + unit_count])))
        ]
        if not candidates:
            return []
        spans, is_upper_case = [match.span() for match in _UNIT.finditer(text)], text.isupper()
        is_covered, matches = [False] * len(units), []
        for start, end, entries in sorted(candidates, key=lambda candidate: candidate[0] - candidate[1]):
            if any(is_covered[start:end]):
                continue
            if selected_entries := self._select_by_case(entries, units[start:end], is_upper_case):
                is_covered[start:end] = [True] * (end - start)
                matches.append(TermMatch(spans[start][0], spans[end - 1][1], selected_entries))
        return sorted(matches)

    def _select_by_case(
        self, entries: list[GlossaryEntry], units: list[str], is_upper_case: bool
    ) -> tuple[GlossaryEntry, ...]:
        """Return the `entries` that apply to an occurrence. `is_upper_case` describes the whole text."""
        if exact_entries := tuple(entry for entry in entries if _split_units(entry.source) == units):
            return exact_entries
        if len(units) > 1 or is_upper_case:
            return tuple(entries)
        if (word := units[0]).isupper():  # WHO is not "who"
            return () if 1 < len(word) <= _MAX_ACRONYM_LENGTH else tuple(entries)
        return tuple(entry for entry in entries if not self._is_name(entry))

    def _is_name(self, entry: GlossaryEntry) -> bool:
        """Whether a source word has a significant capital. An initial one is not, if all entries start with one."""
        if _INNER_CAPITAL.search(entry.source) or not entry.source[0].isupper():
            return entry.source != entry.source.lower()
        return not self._is_capitalized or entry.source == entry.target


def count_target_term(term: str, translation: str) -> int:
    """Return how often `translation` has `term`, which may be inflected or part of a compound."""
    return len(_compile_target_pattern(term).findall(translation.translate(_EQUIVALENT_PUNCTUATION)))


@lru_cache(maxsize=4096)
def _compile_target_pattern(term: str) -> regex.Pattern[str]:
    is_acronym, units = bool(_INNER_CAPITAL.search(term)), _split_units(term)
    patterns = []
    for index, unit in enumerate(units, 1):
        pattern = regex.escape(unit)
        if not is_acronym and _REPLACEABLE_VOWEL.search(unit):
            pattern = rf"(?:{pattern}|{pattern[:-1]}\p{{L}}{{1,2}}\b)"
        if index < len(units):
            pattern += r"\p{Ll}{0,3}\s*" if regex.match(_WORD_CHARACTER, unit, regex.V1) else r"\s*"
        patterns.append(pattern)
    starts_word = is_acronym or len(term) < _MIN_COMPOUND_PART_LENGTH or not term[0].isalpha()
    start = rf"(?<!{_WORD_CHARACTER}(?={_WORD_CHARACTER}))" if starts_word else ""
    end = r"(?!\p{N})" if term[-1].isdigit() else r"(?!\p{Lu})" if term[-1].isupper() else ""
    return regex.compile(start + "".join(patterns) + end, regex.V1 | (0 if is_acronym else regex.IGNORECASE))
