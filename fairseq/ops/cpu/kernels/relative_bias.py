"""The relative position bias inside the attention kernels.

A table is [heads, 2 * length]. Column `length + d` holds the bias of distance d, so a query's biases are contiguous.
"""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import jit_function, jit_inline
from fairseq.ops.cpu.kernels.simd import LANES, Pointer, get_row, load, mask_tail, offset_pointer, store


@jit_inline
def _get_bucket(buckets: ndarray, distance: int) -> int:
    return buckets[min(max(len(buckets) // 2 + distance, 0), len(buckets) - 1)]


@jit_function
def expand_bias(bias: ndarray, buckets: ndarray, length: int) -> ndarray:
    """Return the table of `bias`, [buckets, heads], for up to `length` keys, which is a multiple of `LANES`."""
    table = np.empty((bias.shape[1], 2 * length), np.float32)
    for column in range(2 * length):
        for head in range(bias.shape[1]):
            table[head, column] = bias[_get_bucket(buckets, column - length), head]
    return table


@jit_function
def reduce_bias_gradient(bias_grad: ndarray, table_grad: ndarray, buckets: ndarray, scale: float) -> None:
    """Add `table_grad` / `scale` to the buckets of `bias_grad`."""
    length = table_grad.shape[1] // 2
    for column in range(2 * length):
        for head in range(len(table_grad)):
            bias_grad[_get_bucket(buckets, column - length), head] += table_grad[head, column] / scale


@jit_inline
def get_row_bias(table: ndarray, head: int, query_position: int) -> Pointer:
    """Return a pointer to the bias of key 0."""
    return offset_pointer(get_row(table, head), table.shape[1] // 2 - query_position)


@jit_inline
def add_vectors(totals: Pointer, values: Pointer, count: int) -> None:
    """Add the first `count` of `values` to `totals`. Both are padded to a multiple of `LANES`."""
    for j in range(0, count, LANES):
        store(totals, j, load(totals, j) + mask_tail(load(values, j), count - j, 0.0))
