"""The state of a batched search on the host: its sentences, their active hypotheses, and those ones' candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fairseq.generation.constraints import ConstraintTracker
from fairseq.generation.search_types import Hypothesis, SearchRequest
from fairseq.utils.ragged import compute_offsets, compute_positions, stack_right_aligned

NO_TOKEN = -1


class LengthLimit(IntEnum):
    """The columns of `Beams.limits`, which are token counts."""

    PREFIX = 0
    MIN = 1
    MAX = 2


@dataclass(slots=True)
class Sentence:
    """A request in progress."""

    id: int
    request: SearchRequest
    min_length: int
    max_length: int
    rng: np.random.Generator | None  # for sampling
    tracker: ConstraintTracker | None
    hypotheses: list[Hypothesis] = field(default_factory=list)  # up to --beam finished ones, best first

    def get_limits(self) -> tuple[int, int, int]:
        """In the order of `LengthLimit`."""
        return min(len(self.request.prefix), self.max_length), self.min_length, self.max_length


class Candidates(NamedTuple):
    """One-token continuations of the active hypotheses. Every array is [sentences, candidates]."""

    parent_rows: np.ndarray  # rows of `Beams`
    tokens: np.ndarray
    token_scores: np.ndarray
    total_scores: np.ndarray

    def select_columns(self, columns: np.ndarray) -> "Candidates":
        """`columns` is [sentences, selected candidates]."""
        flat_indices = columns + np.arange(0, self.total_scores.size, self.total_scores.shape[1])[:, None]
        return Candidates(*(array.take(flat_indices) for array in self))


class Beams:
    """The unfinished hypotheses. Only active ones have a row, here and in the decoder's batch.

    Sentences start at different steps, so the rows of `tokens` and `token_scores` are right-aligned.
    """

    def __init__(self, beam: int) -> None:
        self.sentences: list[Sentence] = []
        self.trackers: dict[int, ConstraintTracker] = {}  # of the constrained sentences, by index
        self.lengths = np.zeros(0, np.int64)  # [sentences]: the number of tokens generated so far
        self.limits = np.zeros((0, len(LengthLimit)), np.int64)
        # The score of each sentence's --nbest-th hypothesis: -inf while it has fewer, and inf once it has `beam`.
        self.cutoff_scores = np.zeros(0)
        self.is_active = np.zeros((0, beam), bool)
        self.row_counts = np.zeros(0, np.int64)  # [sentences]
        self.tokens = np.zeros((0, 1), np.int64)  # [rows, 1 + steps]: `NO_TOKEN`s, the decoder's first input, the rest
        self.token_scores = np.zeros((0, 0))  # [rows, steps]
        self.total_scores = np.zeros(0, np.float32)  # [rows]

    def add_sentences(self, sentences: Sequence[Sentence]) -> None:
        """Append `sentences`, each with one empty hypothesis."""
        count, beam = len(sentences), self.is_active.shape[1]
        self._set_sentences([*self.sentences, *sentences])
        self.lengths = np.append(self.lengths, np.zeros(count, np.int64))
        self.limits = np.concatenate([self.limits, [sentence.get_limits() for sentence in sentences]])
        self.cutoff_scores = np.append(self.cutoff_scores, np.full(count, -np.inf))
        self.is_active = np.concatenate([self.is_active, np.tile(np.arange(beam) == 0, (count, 1))])
        self.row_counts = self.is_active.sum(1)
        first_tokens = np.array([[sentence.request.decoder_start] for sentence in sentences])
        self.tokens = stack_right_aligned(self.tokens, first_tokens, NO_TOKEN)
        self.token_scores = stack_right_aligned(self.token_scores, np.zeros((count, 0)), 0)
        self.total_scores = np.append(self.total_scores, np.zeros(count, np.float32))

    def select_sentences(self, indices: np.ndarray) -> np.ndarray:
        """Keep only the sentences at `indices`, in that order, and return the previous indices of their rows."""
        first_rows, self.row_counts = compute_offsets(self.row_counts)[indices], self.row_counts[indices]
        rows = first_rows.repeat(self.row_counts) + compute_positions(self.row_counts)
        self._set_sentences([self.sentences[index] for index in indices.tolist()])
        self.lengths, self.limits = self.lengths[indices], self.limits[indices]
        self.cutoff_scores, self.is_active = self.cutoff_scores[indices], self.is_active[indices]
        start = self.token_scores.shape[1] - self.lengths.max(initial=0)
        self.tokens, self.token_scores = self.tokens[rows, start:], self.token_scores[rows, start:]
        self.total_scores = self.total_scores[rows]
        return rows

    def create_candidates(self, tokens: Tensor, token_scores: Tensor) -> Candidates:
        """Both tensors are [rows, continuations]. An inactive hypothesis's candidates get a total score of -inf."""
        token_ids, scores = tokens.cpu().numpy(), token_scores.cpu().numpy()
        rows = self.is_active.cumsum() - 1
        total_scores = (self.total_scores[:, None] + scores)[rows]
        total_scores = np.where(self.is_active.reshape(-1, 1), total_scores, np.float32(-np.inf))
        arrays = rows.repeat(token_ids.shape[1]), token_ids[rows], scores[rows], total_scores
        return Candidates(*(array.reshape(len(self.is_active), -1) for array in arrays))

    def append_tokens(self, candidates: Candidates, is_active: np.ndarray) -> np.ndarray:
        """Replace the hypotheses with the `candidates` that `is_active` selects, and return their parents' rows."""
        rows = candidates.parent_rows[is_active]
        self.lengths, self.is_active, self.row_counts = self.lengths + 1, is_active, is_active.sum(1)
        self.tokens = np.concatenate([self.tokens[rows], candidates.tokens[is_active][:, None]], 1)
        self.token_scores = np.concatenate([self.token_scores[rows], candidates.token_scores[is_active][:, None]], 1)
        self.total_scores = candidates.total_scores[is_active]
        return rows

    def _set_sentences(self, sentences: list[Sentence]) -> None:
        self.sentences = sentences
        self.trackers = {index: sentence.tracker for index, sentence in enumerate(sentences) if sentence.tracker}
