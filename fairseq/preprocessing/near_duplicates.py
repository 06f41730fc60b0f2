"""Detecting sources that are nearly the same, which must not be on both sides of a split.

Changing `create_key` or `hash_key` would move users' test sentences into their training sets.
"""

import hashlib
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache

from fairseq.text.pipeline import normalize_text

_MIN_WORD_COUNT = 6  # in a shorter sentence, another word makes another sentence
_VARIABLE = re.compile(r"%(?:\(\w+\)|\d+\$)?[sdif@]|\{\w*\}|\bhttps?://\S+|(?<![\w.+-])[\w.+-]++@[\w.-]+")
_ASCII_SEPARATORS = (string.punctuation + string.digits).encode()
_ASCII_TABLE = bytes.maketrans(
    string.ascii_uppercase.encode() + _ASCII_SEPARATORS, string.ascii_lowercase.encode() + b" " * len(_ASCII_SEPARATORS)
)
_NON_ASCII_CHARACTER = re.compile(r"[^\x00-\x7f]")
_UNSPACED_CHARACTER = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


def create_key(source: str, language: str) -> bytes:
    """Return the words of `source`, without case, accents, punctuation, numbers, placeholders and addresses."""
    if "%" in source or "{" in source or "@" in source or "://" in source:
        source = _VARIABLE.sub(" ", source)
    if not source.isascii():
        source = _NON_ASCII_CHARACTER.sub(lambda match: _fold_character(match[0], language), source)
    return source.encode().translate(_ASCII_TABLE)


@cache
def _fold_character(character: str, language: str) -> str:
    """Chinese and Japanese characters become separate words."""
    if unicodedata.category(character)[0] not in "LM":
        return "" if unicodedata.category(character) == "Cf" else " "
    letters = "".join(
        filter(str.isalpha, unicodedata.normalize("NFKD", normalize_text(character, language)).casefold())
    )
    return f" {letters} " if _UNSPACED_CHARACTER.match(character) else letters


def hash_key(key: bytes) -> int:
    """Return a 64-bit hash that ignores spacing. A key without letters has the largest, and so is never held out."""
    letters = key.translate(None, b" ")
    return int.from_bytes(hashlib.blake2b(letters, digest_size=8).digest()) if letters else (1 << 64) - 1


class NeighborIndex:
    """Finds whether a key is one substituted, inserted or deleted word away from one of the indexed keys.

    Two such sentences become equal when at most one word is deleted from each. One edit also leaves the first or the
    second half of a sentence intact, which excludes most keys faster.
    """

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._first_halves: set[bytes] = set()
        self._second_halves: set[bytes] = set()
        self._variant_hashes: set[int] = set()
        for key in keys:
            if len(words := tuple(key.split())) >= _MIN_WORD_COUNT:
                self._variant_hashes.update(_hash_variants(words))
                for word_count in range(len(words) - 1, len(words) + 2):  # a query is halved by its own word count
                    self._first_halves.add(b"".join(words[: word_count // 2]))
                    self._second_halves.add(b"".join(words[-((word_count - 1) // 2) :]))

    def has_neighbor(self, key: bytes) -> bool:
        midpoint = len(words := key.split()) // 2
        if b"".join(words[:midpoint]) in self._first_halves or b"".join(words[midpoint + 1 :]) in self._second_halves:
            return not self._variant_hashes.isdisjoint(_hash_variants(tuple(words)))
        return False


def _hash_variants(words: tuple[bytes, ...]) -> Iterator[int]:
    """Yield the hash of `words` without each word in turn, and finally with all of them."""
    return (hash(words[:index] + words[index + 1 :]) for index in range(len(words) + 1))
