"""The letters of a target language that a vocabulary lacks. A model learns to generate <unk> for each of them."""

import unicodedata
from collections.abc import Container
from typing import NamedTuple

import regex

from fairseq.text.characters import TERMINATORS
from fairseq.text.language_codes import get_base_language

# The non-ASCII letters of T5's target languages, by decreasing frequency. Its vocabulary lacks some of each.
_LETTERS_BY_LANGUAGE = {"de": "üäö", "fr": "éàèêôçîùâûœïë", "ro": "ăîșțâşţ"}
_ONE_LETTER_WORD = "À"
# French spellings that do not occur. The model cannot exclude them, since `ë` and `ï` are approximated as `e` and `i`.
_INVALID_SPELLING = regex.compile(r"À\w|(?i:(?<![aeiou])[ëï]|oïl|aë[^lnrt])")
_SENTENCE_START = regex.compile(rf"(?r)(?:^|[{TERMINATORS}:«“„])\W*$")


class MissingLetter(NamedTuple):
    letter: str
    approximation: str  # a spelling that the vocabulary has: `ä` for `Ä`, and `oe` for `œ`


def list_missing_letters(language: str, known_characters: Container[str]) -> list[MissingLetter]:
    """Return the letters of `language`, in both cases, that are not in `known_characters`."""
    missing_letters = []
    for letter in _LETTERS_BY_LANGUAGE.get(get_base_language(language) or "", ""):
        is_known = letter in known_characters
        approximation = letter if is_known else unicodedata.normalize("NFD", letter)[0].replace("œ", "oe")
        missing_letters += [
            MissingLetter(variant, approximation)
            for variant in (letter, letter.upper())
            if variant not in known_characters
        ]
    return missing_letters


def select_candidates(letters: list[MissingLetter], text: str, index: int) -> list[MissingLetter]:
    """Return the `letters` that can replace `text[index]`."""
    before, after = text[index - 1 : index], text[index + 1 : index + 2]
    entries = _select_by_letter_case(letters, text, index)
    return [entry for entry in entries if not _INVALID_SPELLING.search(before + entry.letter + after)]


def _select_by_letter_case(letters: list[MissingLetter], text: str, index: int) -> list[MissingLetter]:
    previous, following = text[index - 1 : index], text[index + 1 : index + 2]
    if not (previous.isalpha() or following.isalpha()):
        is_word = following == " " and _SENTENCE_START.search(text, 0, index)
        return [entry for entry in letters if is_word and entry.letter == _ONE_LETTER_WORD]
    capitals = [entry for entry in letters if entry.letter.isupper()]
    lower_case = [entry for entry in letters if entry.letter.islower()]
    if previous.isalpha():
        return capitals if previous.isupper() and not following.islower() else lower_case
    if following.isupper() or _SENTENCE_START.search(text, 0, index):
        return capitals
    return lower_case + capitals  # of two equal scores, the first is selected
