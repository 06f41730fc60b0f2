"""Quantizing the inputs of an int8 matmul for 16-bit sums, within the bounds that `tile` documents.

Trained Transformers have a few channels that are 10 to 100 times larger than the rest, and one scale for a whole row
would leave the rest only a few quantization levels. So a row's outliers are removed first, and multiplied in float32.
"""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import jit_inline, round_up
from fairseq.ops.cpu.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    get_row,
    load,
    load_partial,
    maximum,
    offset_pointer,
    reduce_max,
    reduce_sum,
    splat,
    store,
    swap_lanes,
)
from fairseq.ops.cpu.kernels.tile import (
    BLOCK_WORDS,
    GROUP_WORDS,
    MAX_INPUT_NORM,
    TILE_COLUMNS,
    TILE_ROWS,
    load_weights,
    store_corrections,
)

# An outlier is more than _OUTLIER_RATIO times the mean magnitude of its row's non-zero elements.
_OUTLIER_RATIO = 8
_MAX_OUTLIERS = 7
# The size of one row's outlier record, in float32 values: the count, and then each outlier's column and value.
OUTLIER_STRIDE = 2 + 2 * _MAX_OUTLIERS
_GROUP_COLUMNS = 4 * GROUP_WORDS
_MIN_SCALE = 1e-15  # smaller inputs have squares that underflow, which would invalidate the bound on their norm


@jit_inline
def _compute_magnitudes(value: Vector) -> Vector:
    return maximum(value, 0.0 - value)


@jit_inline
def _copy_row(values: Pointer, padded_size: int, source: Pointer, inner_size: int) -> tuple[float, float]:
    """Copy `source` to `values`, padded with zeros. Return the maximum and mean magnitude of its non-zero elements."""
    maxima = sums = counts = splat(0.0)
    for column in range(0, padded_size, LANES):
        value = load_partial(source, column, inner_size - column)
        store(values, column, value)
        magnitudes = _compute_magnitudes(value)
        maxima, sums = maximum(maxima, magnitudes), sums + magnitudes
        counts = counts - maximum(magnitudes * -1e30, -1.0)
    return reduce_max(maxima), reduce_sum(sums) / max(reduce_sum(counts), np.float32(1))


@jit_inline
def _find_outliers(outliers: Pointer, values: Pointer, inner_size: int, threshold: float) -> int:
    """Record the values whose magnitude exceeds `threshold`. Return their count, or -1 if there are too many."""
    count = 0
    for start in range(0, inner_size, LANES):
        if reduce_max(_compute_magnitudes(load(values, start))) > threshold:
            for column in range(start, start + LANES):
                if abs(values[column]) > threshold:
                    if count == _MAX_OUTLIERS:
                        return -1
                    outliers[1 + 2 * count], outliers[2 + 2 * count] = column, values[column]
                    count += 1
    return count


@jit_inline
def _compute_scale(values: Pointer, inner_size: int) -> float:
    """Return the smallest scale at which each value and pair sum is within 127, and each group within its norm."""
    max_squares = squared_norms = splat(0.0)
    for start in range(0, inner_size, _GROUP_COLUMNS):
        squares = splat(0.0)
        for column in range(start, start + _GROUP_COLUMNS, LANES):
            value = load(values, column)
            square, pair_sum = value * value, value + swap_lanes(value, 1)
            max_squares = maximum(max_squares, maximum(square, pair_sum * pair_sum))
            squares += square
        squares += swap_lanes(squares, 8)
        squares += swap_lanes(squares, 4)
        squared_norms = maximum(squared_norms, squares + swap_lanes(squares, 1))
    return max(np.sqrt(reduce_max(max_squares)) / 127, np.sqrt(reduce_max(squared_norms)) / MAX_INPUT_NORM, _MIN_SCALE)


@jit_inline
def quantize_rows(
    block: ndarray, x: ndarray, start_row: int, row_count: int, scales: Pointer, offsets: Pointer, outliers: Pointer
) -> None:
    """Quantize `x[start_row : start_row + row_count]` into `block` symmetrically, by row, excluding the outliers.

    `offsets[row]` is 0, or NaN if the row has a non-finite value, which a byte cannot hold.
    """
    inner_size, chunk_size = round_up(x.shape[1], _GROUP_COLUMNS), 4 * BLOCK_WORDS
    buffer = np.empty(inner_size, np.float32)
    for row in range(round_up(row_count, TILE_ROWS)):
        values, row_outliers = get_row(buffer, 0), offset_pointer(outliers, row * OUTLIER_STRIDE)
        max_magnitude, mean = _copy_row(values, inner_size, get_row(x, start_row + min(row, row_count - 1)), x.shape[1])
        threshold, outlier_count = mean * _OUTLIER_RATIO, -1
        while outlier_count < 0:
            outlier_count = (
                _find_outliers(row_outliers, values, inner_size, threshold) if max_magnitude > threshold > 0 else 0
            )
            threshold *= 2
        row_outliers[0] = outlier_count
        for index in range(outlier_count):
            values[int(row_outliers[1 + 2 * index])] = 0
        scales[row], offsets[row] = _compute_scale(values, inner_size), mean * 0
        inverse_scale = np.float32(1) / scales[row]
        for start in range(0, inner_size, chunk_size):
            out = offset_pointer(get_row(block, start // chunk_size), row * block.shape[2])
            column_count = min(chunk_size, inner_size - start)
            for column in range(0, column_count, LANES):
                store(out, column, load(values, start + column) * inverse_scale)
            for word in range(0, column_count // 4, GROUP_WORDS):
                store_corrections(out, word)


@jit_inline
def accumulate_outliers(tile: Pointer, row_count: int, panel: Pointer, scales: Pointer, outliers: Pointer) -> None:
    """Add the products of each row's outliers with `panel` to `tile`, in units of the row's scale."""
    for row in range(row_count):
        row_outliers = offset_pointer(outliers, row * OUTLIER_STRIDE)
        for index in range(int(row_outliers[0])):
            weights = load_weights(panel, int(row_outliers[1 + 2 * index]))
            store(
                tile,
                row * TILE_COLUMNS,
                load(tile, row * TILE_COLUMNS) + weights * (row_outliers[2 + 2 * index] / scales[row]),
            )
