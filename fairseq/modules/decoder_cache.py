"""The key/value cache of the host's search. The search owns it, so one model can serve several at once."""

import numpy as np
import torch
from torch import Tensor

from fairseq.ops.backend import StepRunner
from fairseq.ops.layout import KVCacheView, Layout
from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import compute_offsets, compute_positions, stack_right_aligned

_RESERVED_STEP_COUNT = 16  # a compacted pool has free rows for at least this many steps
_NO_ROW = -1


def _compact_pools(pools: list[Tensor], rows: np.ndarray, free_row_count: int) -> None:
    """Replace each of `pools` with a tensor that has its `rows`, followed by `free_row_count` uninitialized rows."""
    indices = to_device(rows, pools[0].device)
    for layer_index, pool in enumerate(pools):
        pools[layer_index] = pool.new_empty(len(rows) + free_row_count, pool.shape[1])
        torch.index_select(pool, 0, indices, out=pools[layer_index][: len(rows)])


class DecoderCache:
    """A step appends to the pools and never reorders them: a table on the host lists each hypothesis's ancestors.

    The keys and values of the source are stored once for each sentence, and all its hypotheses attend to them. A full
    pool is compacted to the rows that are still referenced, so its size depends only on the sentences in progress.
    """

    def __init__(self, encoder_kv: list[Tensor], source: Layout, run_step: StepRunner) -> None:
        self.encoder_kv = encoder_kv  # for each layer, [source tokens, 2 * width]
        self.source = source  # the sentences that are still being translated
        self.run_step = run_step
        self._pools = [keys.new_empty(0, keys.shape[1]) for keys in encoder_kv]
        self._ancestor_rows = np.empty((len(source.lengths), 0), np.int64)  # [hypotheses, steps], right-aligned
        self._used_row_count, self._used_source_row_count = 0, len(encoder_kv[0])

    def extend(self, other: "DecoderCache") -> None:
        """Append the sentences of `other`, which has not run a step."""
        lengths, starts, added_count = self.source.lengths, self.source.starts, len(other.encoder_kv[0])
        if self._used_source_row_count + added_count > len(self.encoder_kv[0]):
            rows = starts.repeat(lengths) + compute_positions(lengths)
            _compact_pools(self.encoder_kv, rows, 2 * added_count + len(rows) // 2)
            starts, self._used_source_row_count = compute_offsets(lengths), len(rows)
        first_row = self._used_source_row_count
        self._used_source_row_count += added_count
        for pool, keys in zip(self.encoder_kv, other.encoder_kv, strict=True):
            pool[first_row : self._used_source_row_count] = keys
        self.source = Layout(
            np.append(lengths, other.source.lengths),
            np.append(starts, first_row + other.source.starts),
            np.arange(self._used_source_row_count),
            self.source.device,
        )
        self._ancestor_rows = stack_right_aligned(self._ancestor_rows, other._ancestor_rows, _NO_ROW)

    def begin_step(self, positions: np.ndarray) -> list[KVCacheView]:
        """Allocate a row for each hypothesis in each layer's pool. `positions` are their numbers of earlier steps."""
        hypothesis_count, device = len(positions), self.source.device
        ancestor_rows = self._ancestor_rows[:, self._ancestor_rows.shape[1] - positions.max() :]
        if self._used_row_count + hypothesis_count > len(self._pools[0]):
            rows = np.unique(ancestor_rows[ancestor_rows != _NO_ROW])
            _compact_pools(self._pools, rows, max(len(rows), _RESERVED_STEP_COUNT * hypothesis_count))
            ancestor_rows = np.where(ancestor_rows == _NO_ROW, _NO_ROW, rows.searchsorted(ancestor_rows))
            self._used_row_count = len(rows)
        indices, ones = np.arange(hypothesis_count), np.ones(hypothesis_count, np.int64)
        new_rows = self._used_row_count + indices
        self._used_row_count += hypothesis_count
        self._ancestor_rows = np.concatenate([ancestor_rows, new_rows[:, None]], 1)
        newest, hypotheses = Layout(ones, indices, new_rows, device), Layout(ones, indices, indices, device)
        lengths, ends = positions + 1, (indices + 1) * self._ancestor_rows.shape[1]
        ancestors = Layout(lengths, ends - lengths, self._ancestor_rows.ravel(), device)
        return [KVCacheView(pool, newest, hypotheses, ancestors) for pool in self._pools]

    def select_hypotheses(self, rows: np.ndarray) -> None:
        """Hypothesis i continues the one at `rows[i]`."""
        self._ancestor_rows = self._ancestor_rows[rows]

    def select_sentences(self, indices: np.ndarray) -> None:
        self.source = self.source.select(indices)
