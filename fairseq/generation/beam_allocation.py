"""Applying each constrained sentence's `ConstraintTracker` to the candidate arrays of a batch."""

import math
from collections import defaultdict

import numpy as np
from torch import Tensor

from fairseq.generation.beams import Beams, Candidates
from fairseq.generation.constraints import Candidate
from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import compute_offsets


def allocate_beams(
    beams: Beams, proposed: Candidates, selected: Candidates, logits: Tensor, normalizers: Tensor, eos: int
) -> None:
    """Overwrite the constrained sentences' `selected` candidates with the best for each bank.

    They are chosen from `proposed`, and from the tokens that advance a constraint.
    """
    first_rows = compute_offsets(beams.row_counts).tolist()
    advancing_candidates = _score_advancing_tokens(beams, first_rows, logits, normalizers)
    for index, tracker in beams.trackers.items():
        sentence, first_row = beams.sentences[index], first_rows[index]
        rows, tokens, token_scores, total_scores = (array[index] for array in proposed)
        columns = total_scores, rows - first_row, tokens, token_scores
        candidates = [*map(Candidate, *(column.tolist() for column in columns)), *advancing_candidates[index]]
        candidates = [candidate for candidate in candidates if math.isfinite(candidate.total_score)]
        ranked = tracker.rank_candidates(candidates, eos)
        if not (ranked or sentence.hypotheses):  # the maximum length is too short for the constraints
            ranked = tracker.rank_candidates(candidates, None)
        selected.total_scores[index] = -np.inf
        for column, candidate in enumerate(ranked[: selected.tokens.shape[1]]):
            selected.parent_rows[index, column] = first_row + candidate.hypothesis_index
            selected.tokens[index, column] = candidate.token
            selected.token_scores[index, column] = candidate.token_score
            selected.total_scores[index, column] = candidate.total_score


def advance_trackers(beams: Beams, continuations: Candidates, is_active: np.ndarray) -> None:
    """Call this before `Beams.append_tokens`, with the same arguments."""
    first_rows = compute_offsets(beams.row_counts)
    for index, tracker in beams.trackers.items():
        hypothesis_indices = continuations.parent_rows[index, is_active[index]] - first_rows[index]
        tracker.append_tokens(hypothesis_indices.tolist(), continuations.tokens[index, is_active[index]].tolist())


def _score_advancing_tokens(
    beams: Beams, first_rows: list[int], logits: Tensor, normalizers: Tensor
) -> dict[int, list[Candidate]]:
    """Return the candidates that advance a constraint, by sentence index."""
    entries = [
        (index, hypothesis_index, token)
        for index, tracker in beams.trackers.items()
        for hypothesis_index, token in tracker.list_advancing_tokens()
    ]
    rows = np.array([first_rows[index] + hypothesis_index for index, hypothesis_index, _ in entries], np.int64)
    device_rows = to_device(rows, logits.device)
    columns = to_device(np.array([token for _, _, token in entries], np.int64), logits.device)
    token_scores = (logits[device_rows, columns].float() - normalizers[device_rows]).cpu().numpy()
    total_scores = beams.total_scores[rows] + token_scores
    candidates: dict[int, list[Candidate]] = defaultdict(list)
    for (index, hypothesis_index, token), total_score, token_score in zip(
        entries, total_scores.tolist(), token_scores.tolist(), strict=True
    ):
        candidates[index].append(Candidate(total_score, hypothesis_index, token, token_score))
    return candidates
