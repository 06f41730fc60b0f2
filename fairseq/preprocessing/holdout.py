"""Assigning a corpus's sentences to the training, validation and test splits by a hash of their text.

A split depends only on the hash: duplicates share a split, and extending or reordering the corpus changes none.
Changing `hash_sentence` or `HoldoutRule` would move users' test sentences into their training sets.
"""

import hashlib
import re
import unicodedata
from dataclasses import dataclass

from fairseq.text.pipeline import normalize_text

_NON_WORD_CHARACTERS = re.compile(r"\W+")
_HASH_RANGE = 1 << 64
_SPLIT_STARTS = {"valid": 0, "test": _HASH_RANGE // 2}  # fixed, so that a larger fraction only adds sentences


def hash_sentence(sentence: str, language: str) -> int:
    """Return a 64-bit hash that ignores case, accents, punctuation and spacing, as some text pipeline may.

    A sentence without letters or digits has the largest hash, and so is never held out.
    """
    key = _NON_WORD_CHARACTERS.sub("", unicodedata.normalize("NFKD", normalize_text(sentence, language)).casefold())
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) if key else _HASH_RANGE - 1


@dataclass(frozen=True)
class HoldoutRule:
    fraction: float  # of the distinct sentences, for each of `splits`; less than 0.5
    splits: tuple[str, ...] = ("valid", "test")

    def choose_split(self, sentence_hash: int) -> str:
        for split in self.splits:
            if 0 <= sentence_hash - _SPLIT_STARTS[split] < self.fraction * _HASH_RANGE:
                return split
        return "train"
