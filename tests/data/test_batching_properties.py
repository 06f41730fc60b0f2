"""Invariants of batching, on seeded random sentence lengths."""

import numpy as np

from fairseq.data.batching import compute_batch_bounds


def find_largest_batch_size(lengths, max_tokens, max_sentences, size_multiple):
    """Return the size of the largest valid batch at the start of `lengths`, by exhaustive search."""
    largest_size = 1
    for size in range(1, min(max_sentences, len(lengths)) + 1):
        fits_token_limit = size * lengths[:size].max() <= max_tokens
        is_aligned = size < size_multiple or size % size_multiple == 0
        if fits_token_limit and is_aligned:
            largest_size = size
    return largest_size


def test_batches_partition_the_input_and_are_maximal():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lengths = rng.integers(1, 30, rng.integers(1, 200))
        if rng.random() < 0.5:
            lengths = np.sort(lengths)
        max_tokens = rng.integers(20, 600)
        max_sentences = rng.integers(1, 60)
        size_multiple = rng.choice([1, 8])
        bounds = compute_batch_bounds(lengths, max_tokens, max_sentences, size_multiple)
        assert [index for start, stop in bounds for index in range(start, stop)] == list(range(len(lengths)))
        for start, stop in bounds:
            assert stop - start == find_largest_batch_size(lengths[start:], max_tokens, max_sentences, size_multiple)
