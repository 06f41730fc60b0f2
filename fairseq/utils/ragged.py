"""Variable-length sentences, stored as one flat array of token ids."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return each sentence's start offset: [0, 2, 5] for `lengths` [2, 3, 1]."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def compute_positions(lengths: np.ndarray) -> np.ndarray:
    """Return each token's position in its sentence: [0, 1, 0, 1, 2, 0] for `lengths` [2, 3, 1]."""
    return np.arange(lengths.sum()) - np.repeat(compute_offsets(lengths), lengths)


def stack_right_aligned(top: np.ndarray, bottom: np.ndarray, fill: int) -> np.ndarray:
    """Return the rows of `top`, and then those of `bottom`, which are padded on the left to the width of `top`."""
    result = np.full((len(top) + len(bottom), top.shape[1]), fill, top.dtype)
    result[: len(top)], result[len(top) :, top.shape[1] - bottom.shape[1] :] = top, bottom
    return result


class Ragged(NamedTuple):
    tokens: np.ndarray  # [sum of lengths]
    lengths: np.ndarray  # [sentences]

    @classmethod
    def from_arrays(cls, sentences: Sequence[np.ndarray]) -> "Ragged":
        return cls(np.concatenate(sentences).astype(np.int64), np.array([len(tokens) for tokens in sentences]))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        return cls(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))

    def to_arrays(self) -> list[np.ndarray]:
        return [self.tokens[start:end] for start, end in pairwise([0, *np.cumsum(self.lengths).tolist()])]

    def prepend_token(self, token: int) -> "Ragged":
        """Return a copy with `token` prepended to each sentence."""
        return Ragged(np.insert(self.tokens, compute_offsets(self.lengths), token), self.lengths + 1)

    def append_token(self, token: int) -> "Ragged":
        """Return a copy with `token` appended to each sentence."""
        return Ragged(np.insert(self.tokens, np.cumsum(self.lengths), token), self.lengths + 1)

    def replace_last_token(self, token: int) -> "Ragged":
        tokens = self.tokens.copy()
        tokens[np.cumsum(self.lengths) - 1] = token
        return Ragged(tokens, self.lengths)

    def shift_right(self, first_token: int) -> "Ragged":
        """Return a copy in which each sentence has `first_token` prepended and its last token removed."""
        tokens = np.roll(self.tokens, 1)
        tokens[compute_offsets(self.lengths)] = first_token
        return Ragged(tokens, self.lengths)
