"""Packing the operands of a matmul into the layouts that the microkernel in `tile` reads, with any cast.

- The weights (the right operand) are packed in advance into zero-padded `panels`:
  [columns / TILE_COLUMNS, words, TILE_COLUMNS, elements per word].
- The inputs (the left operand) are packed during the matmul, one `block` of rows at a time:
  [words / BLOCK_WORDS, rows, row stride].
"""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_inline, round_up
from fairseq.ops.cpu.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    allocate_on_stack,
    get_row,
    load_partial,
    maximum,
    offset_pointer,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_interleaved,
    store_partial,
)
from fairseq.ops.cpu.kernels.tile import TILE_COLUMNS, TILE_ROWS, transpose_words


@jit_inline
def _load_padded(matrix: ndarray, row: int, column: int) -> Vector:
    """Load a vector from `matrix[row, column:]`. Elements that are out of bounds are zero."""
    return load_partial(get_row(matrix, row), column, matrix.shape[1] - column if row < len(matrix) else 0)


@jit_inline
def _pack_column_words(
    out: Pointer, row_stride: int, matrix: ndarray, row: int, column: int, elements_per_word: int
) -> Vector:
    """Pack `matrix[row : row + LANES * elements_per_word, column : column + LANES]` into [LANES, LANES] words.

    Each word holds consecutive elements of one column. Return the column sums.
    """
    sums = splat(0.0)
    for word in range(LANES):
        # Prefetch the next block of rows.
        for row_offset in range(word * elements_per_word, (word + 1) * elements_per_word):
            prefetch(offset_pointer(get_row(matrix, row + LANES * elements_per_word + row_offset), column))
        first = _load_padded(matrix, row + word * elements_per_word, column)
        if elements_per_word == 1:
            store(out, word * row_stride, first)
        else:
            second = _load_padded(matrix, row + word * elements_per_word + 1, column)
            store_interleaved(out, word * row_stride, first, second)
            sums += second
        sums += first
    return sums


@Kernel
def pack_panels(task_index: int, task_count: int, panels: ndarray, matrix: ndarray, is_transposed: bool) -> None:
    """Pack the weights `matrix` into `panels`.

    `matrix` is [inner_size, columns], or [columns, inner_size] if `is_transposed`, which int8 requires.
    """
    panel_count, word_count = len(panels), panels.shape[1]
    elements_per_word = 4 // panels.itemsize
    row_stride = TILE_COLUMNS * elements_per_word
    scratch = allocate_on_stack(LANES, get_row(panels, 0))
    if is_transposed:
        for group in get_task_range(panel_count * TILE_COLUMNS // LANES, task_index, task_count):
            column = group * LANES
            out = offset_pointer(get_row(panels, column // TILE_COLUMNS), column % TILE_COLUMNS * elements_per_word)
            for word in range(0, word_count, LANES):
                for row_offset in range(LANES):
                    for offset in range(0, LANES * elements_per_word, LANES):
                        next_row = get_row(matrix, column + LANES + row_offset)
                        prefetch(offset_pointer(next_row, word * elements_per_word + offset))
                        value = _load_padded(matrix, column + row_offset, word * elements_per_word + offset)
                        store(scratch, row_offset * LANES * elements_per_word + offset, value)
                transpose_words(offset_pointer(out, word * row_stride), row_stride, scratch)
    else:
        for group in get_task_range(word_count // LANES, task_index, task_count):
            word = group * LANES
            for column in range(0, panel_count * TILE_COLUMNS, LANES):
                panel = get_row(panels, column // TILE_COLUMNS)
                out = offset_pointer(panel, word * row_stride + column % TILE_COLUMNS * elements_per_word)
                _pack_column_words(out, row_stride, matrix, word * elements_per_word, column, elements_per_word)


@jit_inline
def pack_input_rows(
    block: ndarray, x: ndarray, start_row: int, row_count: int, scales: Pointer, offsets: Pointer
) -> None:
    """Pack `x[start_row : start_row + row_count]` into `block`.

    For int8, each value is quantized to `offsets[row] + scales[row] * byte`, with a byte from 0 to 255.
    """
    inner_size, row_stride = x.shape[1], block.shape[2]
    for row in range(round_up(row_count, TILE_ROWS)):
        source_row = start_row + min(row, row_count - 1)
        offset, inverse_scale = np.float32(0), np.float32(1)
        if block.itemsize == 1:
            maxima = negated_minima = nan_flags = splat(0.0)
            for column in range(0, inner_size, LANES):
                value = _load_padded(x, source_row, column)
                maxima, negated_minima = maximum(maxima, value), maximum(negated_minima, 0.0 - value)
                nan_flags += value * 0.0  # a byte cannot hold NaN or infinity, so the offset propagates them
            offset = offsets[row] = reduce_sum(nan_flags) - reduce_max(negated_minima)
            scales[row] = max(reduce_max(maxima) - offset, np.float32(1e-30)) / np.float32(255)
            inverse_scale = np.float32(1) / scales[row]
        for start in range(0, inner_size, row_stride):
            out = offset_pointer(get_row(block, start // row_stride), row * row_stride)
            for column in range(0, round_up(min(row_stride, inner_size - start)), LANES):
                value = _load_padded(x, source_row, start + column)
                store(out, column, (value - offset) * inverse_scale if block.itemsize == 1 else value)


@jit_inline
def pack_input_columns(
    block: ndarray, x: ndarray, start_column: int, row_count: int, sums: Pointer, accumulates_sums: bool
) -> None:
    """Pack `row_count` columns of `x`, from `start_column`, as the rows of `block`.

    If `accumulates_sums`, add each column's sum to `sums`.
    """
    row_stride = block.shape[2]
    elements_per_word = 4 // block.itemsize
    scratch = allocate_on_stack(LANES, get_row(block, 0))
    for start in range(0, len(x), LANES * elements_per_word):
        out = offset_pointer(get_row(block, start // row_stride), start % row_stride)
        for row in range(0, row_count, LANES):
            column_sums = _pack_column_words(
                scratch, LANES * elements_per_word, x, start, start_column + row, elements_per_word
            )
            transpose_words(offset_pointer(out, row * row_stride), row_stride, scratch)
            if accumulates_sums:
                store_partial(sums, row, load_partial(sums, row, row_count - row) + column_sums, row_count - row)
