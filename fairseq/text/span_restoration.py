"""Copying spans of a source sentence into its translation."""

import difflib
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain, groupby
from typing import NamedTuple

import regex

from fairseq.text.characters import TERMINATORS, UNSPACED_SCRIPTS, is_unspaced
from fairseq.text.placeholders import remove_generated_items

# In a translation, it represents <unk> and invalid UTF-8 bytes.
UNKNOWN = "\ufffd"

_WORD = regex.compile(rf"(?:(?![{UNSPACED_SCRIPTS}])[\w{UNKNOWN}]|(?<=\d)[.,:](?=\d))++")
# A word with <unk>. With byte-pair codes, <unk> also replaces the marker that joins it to the next subword.
_WORD_WITH_UNKNOWNS = regex.compile(rf"(?:{UNKNOWN} (?=[\w{UNKNOWN}])|[\w{UNKNOWN}])++")
_UNKNOWN_SEQUENCE = regex.compile(f"(?:{UNKNOWN} ?)+")
# The units that positions count: a token from its first to its last word character, or a character of unspaced text.
_UNIT = regex.compile(
    rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[\p{{L}}\p{{N}}](?:[^\s{UNSPACED_SCRIPTS}]*[\p{{L}}\p{{N}}])?\p{{M}}*"
)
_UNKNOWN_TOKEN = regex.compile(rf" ?(?<!\S){UNKNOWN}++(?!\w)|{UNKNOWN}++")
_TERMINATED = regex.compile(rf"(?r)[{TERMINATORS}]\W*$")
_MIN_SIMILARITY = 0.75  # between a source word and its partial copy in the translation
_MAX_COMPARED_LENGTH = 100


class Span(NamedTuple):
    """Offsets into a source sentence."""

    start: int
    end: int
    is_word: bool = False  # the model may have copied it with <unk>, or without some characters
    is_optional: bool = False  # the model may have translated it, so it only replaces <unk> or a partial copy
    placeholder: regex.Pattern[str] | None = None  # matches the substitute in the model's output
    equivalent: regex.Pattern[str] | None = None  # if the translation has a match, the span is not needed
    substitute: str | None = None  # for markers: the word in the model's input, which is empty if there is none


def find_incomplete_words(translation: str) -> list[regex.Match[str]]:
    """Return the words of `translation` that have exactly one `UNKNOWN`."""
    return [match for match in _WORD.finditer(translation) if match[0].count(UNKNOWN) == 1]


def replace_words(translation: str, replacements: Mapping[str, str]) -> str:
    return _WORD.sub(lambda match: replacements.get(match[0], match[0]), translation)


def is_copied_word(candidate: str, source: str, spans: Sequence[Span]) -> bool:
    """Return whether `candidate`, which has `UNKNOWN`, may be the model's copy of a word in `spans`."""
    words = [source[span.start : span.end] for span in spans if span.is_word and span.substitute is None]
    return any(
        candidate == UNKNOWN or _matches_with_unknowns(word, candidate) or _find_partial_copy(candidate, word, source)
        for word in words
    )


def restore_spans(translation: str, source: str, spans: Sequence[Span]) -> str:
    """Return `translation` with all `spans` of `source` restored and `UNKNOWN` removed."""
    missing: list[Span] = []
    restored_counts: Counter[str] = Counter()
    search_offsets: dict[regex.Pattern[str], int] = {}  # placeholders are replaced from left to right
    if marker_spans := [span for span in spans if span.substitute is not None]:
        for span in marker_spans:
            translation = _replace_substitute(translation, source, span)
        translation = remove_generated_items(translation, source)
    for span in spans:
        text = source[span.start : span.end]
        if span.equivalent and span.equivalent.search(translation):
            continue
        if span.placeholder and (match := span.placeholder.search(translation, search_offsets.get(span.placeholder))):
            translation = translation[: match.start()] + text + translation[match.end() :]
            search_offsets[span.placeholder] = match.start() + len(text)
            restored_counts[text] += 1
        elif UNKNOWN not in text and _count_occurrences(translation, text, span.is_word) > restored_counts[text]:
            restored_counts[text] += 1
        elif span.is_word and (repaired := _repair_word(translation, text, source)):
            translation = repaired
            restored_counts[text] += 1
        elif not span.is_optional:
            missing.append(span)
    translation = " ".join(_UNKNOWN_TOKEN.sub("", translation).split())
    missing = _merge_adjacent(source, missing)
    if missing and missing[-1].end == len(source) and not _TERMINATED.search(source, 0, missing[-1].start):
        translation = regex.sub(r"(?<=[^.])\.$", "", translation).rstrip()  # `5 €` must not become `5. €`
    return _insert_spans(translation, source, missing) if translation else ""


def fill_unknowns(translation: str, source: str, target_characters: Container[str]) -> str:
    """Replace each `UNKNOWN` with a substring of `source` outside `target_characters`, if their counts are equal."""
    groups = groupby(source, lambda character: character == " " or character in target_characters)
    substrings, parts = ["".join(group) for is_known, group in groups if not is_known], translation.split(UNKNOWN)
    return "".join(map(str.__add__, parts, [*substrings, ""])) if len(parts) == len(substrings) + 1 else translation


def _count_occurrences(translation: str, text: str, is_word: bool) -> int:
    if is_word and _WORD.fullmatch(text):
        return _WORD.findall(translation.lower()).count(text.lower())
    return translation.count(text)


def _replace_substitute(translation: str, source: str, span: Span) -> str:
    """Replace the first copy of `span.substitute` with the span's markers, and remove any other copy."""
    if not span.substitute:
        return translation
    boundary = r"(?<!\d)" if span.substitute.isdigit() else ""
    pattern = regex.compile(rf"( ?)(?:{boundary}{span.substitute}|(?<!\w)(?i:{' ?'.join(span.substitute)}))(?!\d)( ?)")
    if not (match := pattern.search(translation)):
        return translation
    before, after = translation[: match.start()], pattern.sub(r"\2", translation[match.end() :])
    # Spaces that separated the substitute from an adjacent word are removed, as in `{0}px`.
    joins_before = _is_spaced_word(source[span.start - 1 : span.start]) and before[-1:].isalnum()
    joins_after = _is_spaced_word(source[span.end : span.end + 1]) and after[:1].isalnum()
    space_before, space_after = "" if joins_before else match[1], "" if joins_after else match[2]
    return before + space_before + source[span.start : span.end] + space_after + after


def _repair_word(translation: str, word: str, source: str) -> str | None:
    """Substitute `word` for a partial copy of it, else for the first <unk>. Return None if there is neither."""
    if UNKNOWN in translation:
        for match in chain(_WORD_WITH_UNKNOWNS.finditer(translation), _WORD.finditer(translation)):
            if _matches_with_unknowns(word, match[0]):
                return translation[: match.start()] + word + translation[match.end() :]
    if partial_copy := _find_partial_copy(translation, word, source):
        match = next(match for match in _WORD.finditer(translation) if match[0] == partial_copy)
        return translation[: match.start()] + word + translation[match.end() :]
    before, separator, after = translation.partition(UNKNOWN)
    if not separator:
        return None
    if _is_spaced_word(before[-1:]):
        before += " "
    if _is_spaced_word(after[:1]):
        after = " " + after
    return before + word + after


def _find_partial_copy(translation: str, word: str, source: str) -> str | None:
    """Return the word of `translation` that is closest to `word` but lacks characters, excluding words of `source`."""
    if len(word) > _MAX_COMPARED_LENGTH:
        return None
    characters = set(word)
    candidates = [
        candidate
        for candidate in _WORD.findall(translation)
        if UNKNOWN in candidate or (characters.issuperset(candidate) and _is_subsequence(candidate, word))
    ]
    if not candidates:
        return None
    source_words = {word, *_WORD.findall(source)}
    partial_copies = [candidate for candidate in candidates if candidate not in source_words]
    return next(iter(difflib.get_close_matches(word, partial_copies, 1, _MIN_SIMILARITY)), None)


def _matches_with_unknowns(word: str, candidate: str) -> bool:
    """Return whether `candidate` is `word` with some, but not all, characters replaced by `UNKNOWN`."""
    if UNKNOWN not in candidate or not candidate.strip(f"{UNKNOWN} "):
        return False
    return fnmatchcase(word.lower(), _UNKNOWN_SEQUENCE.sub("?*", candidate.lower()))


def _is_subsequence(part: str, whole: str) -> bool:
    characters = iter(whole)
    return all(character in characters for character in part)


def _is_spaced_word(character: str) -> bool:
    return character.isalnum() and not is_unspaced(character)


def _merge_adjacent(source: str, spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        if merged and source[merged[-1].end : span.start] in ("", " "):
            span = span._replace(start=merged.pop().start)
        merged.append(span)
    return merged


def _insert_spans(translation: str, source: str, spans: Sequence[Span]) -> str:
    """Insert each span next to its neighbor in `source` if `translation` has it, else at its relative position."""
    units = list(_UNIT.finditer(translation))
    indices = {unit[0]: index for index, unit in enumerate(units)}
    insertions = []
    for start, end, ends_in_word, *_ in spans:
        before, after = _UNIT.findall(source, 0, start), _UNIT.findall(source, end)
        has_space_before, has_space_after = source[start - 1 : start] == " ", source[end : end + 1] == " "
        is_opening = not before or (bool(after) and has_space_before and not has_space_after)
        if start == 0:
            offset = 0
        elif end == len(source) or not units:
            offset, is_opening = len(translation), False
        elif is_opening:
            index = indices.get(after[0], _scale_index(len(before), len(after), len(units))) if before else 0
            offset = units[min(index, len(units) - 1)].start()
        else:
            index = indices.get(before[-1], _scale_index(len(before), len(after), len(units)) - 1) if after else -1
            offset = units[max(index, 0) if after else -1].end()
        text = source[start:end]
        if is_opening:
            if has_space_after or (ends_in_word and _is_spaced_word(translation[offset])):
                text += " "
        elif has_space_before or (text[0].isalnum() and _is_spaced_word(translation[offset - 1])):
            text = " " + text
        insertions.append((offset, text))
    parts: list[str] = []
    previous_offset = 0
    for offset, text in sorted(insertions, key=lambda insertion: insertion[0]):
        parts += translation[previous_offset:offset], text
        previous_offset = offset
    return "".join([*parts, translation[previous_offset:]])


def _scale_index(count_before: int, count_after: int, unit_count: int) -> int:
    return round(unit_count * count_before / (count_before + count_after))
