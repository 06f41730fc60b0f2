"""Splitting an ordered list of sentences into batches."""

import numpy as np


def compute_batch_bounds(
    sizes: np.ndarray, max_tokens: int | None, max_sentences: int | None, size_multiple: int = 1
) -> np.ndarray:
    """Return [batches, 2]: the start and stop of each batch, taken greedily from the front.

    A batch's cost against `max_tokens` is its sentence count times its largest size. A count above `size_multiple` is
    rounded down to a multiple of it. A batch has at least one sentence.
    """
    edges = [0]
    while (start := edges[-1]) < len(sizes):
        count = min(len(sizes) - start, max_sentences or len(sizes))
        if max_tokens is not None:
            window = sizes[start : start + min(count, max_tokens // int(sizes[start]))]
            costs = np.maximum.accumulate(window) * np.arange(1, len(window) + 1)
            count = max(int(costs.searchsorted(max_tokens, "right")), 1)
        edges.append(start + (count - count % size_multiple if count > size_multiple else count))
    return np.array([edges[:-1], edges[1:]], np.int64).T


def split_by_total(sizes: np.ndarray, max_total: int) -> list[int]:
    """Return the indices that split `sizes` into parts that sum to at most `max_total`, or that have one item."""
    totals, split_points = np.append(0, sizes.cumsum()), [0]
    while split_points[-1] < len(sizes):
        split_points.append(
            max(int(totals.searchsorted(totals[split_points[-1]] + max_total, "right")) - 1, split_points[-1] + 1)
        )
    return split_points[1:-1]


def sort_by_length(indices: np.ndarray, source_lengths: np.ndarray, target_lengths: np.ndarray) -> np.ndarray:
    """Sort `indices` stably by source length, then by target length."""
    for lengths in (target_lengths, source_lengths):
        keys = lengths[indices]
        # NumPy sorts 16-bit keys in linear time.
        indices = indices[np.argsort(keys.astype(np.uint16) if keys.max(initial=0) < 1 << 16 else keys, kind="stable")]
    return indices
