"""Blocked matmul that casts or quantizes its inputs as it packs them, and applies the bias and ReLU as it stores.

`packing` describes the layouts of the operands.
"""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_inline, round_up
from fairseq.ops.cpu.kernels.packing import pack_input_columns, pack_input_rows
from fairseq.ops.cpu.kernels.quantize import OUTLIER_STRIDE, accumulate_outliers, quantize_rows
from fairseq.ops.cpu.kernels.simd import (
    LANES,
    Pointer,
    allocate_on_stack,
    get_row,
    load,
    load_partial,
    maximum,
    offset_pointer,
    prefetch,
    store_partial,
)
from fairseq.ops.cpu.kernels.tile import (
    BLOCK_WORDS,
    GROUP_WORDS,
    INT8_ROW_STRIDE,
    TILE_COLUMNS,
    TILE_ROWS,
    USES_INT16_SUMS,
    accumulate_tile,
)

_BLOCK_ROWS = 240  # a multiple of TILE_ROWS, and of LANES for transposing
_MIN_ROWS_PER_TASK = 48
# The sizes of the stack buffers, in vectors.
_ACCUMULATOR_VECTORS = _BLOCK_ROWS * TILE_COLUMNS // LANES
_SCALE_VECTORS = _BLOCK_ROWS // LANES
_OUTLIER_VECTORS = _BLOCK_ROWS * OUTLIER_STRIDE // LANES


@jit_inline
def _store_tile(
    out: Pointer,  # the tile's first element in the output, which is in column `start_column`
    column_count: int,
    start_column: int,
    tile: Pointer,  # [TILE_ROWS, TILE_COLUMNS]
    row_count: int,
    column_parameters: ndarray,
    row_parameters: tuple[Pointer, Pointer],  # each row's quantization scale and offset
    is_quantized: bool,
    accumulates: bool,
    relu: bool,
) -> None:
    """Dequantize `tile`, add the bias (or `out` if `accumulates`), apply ReLU if `relu`, and store it in `out`."""
    for column in range(0, min(TILE_COLUMNS, column_count - start_column), LANES):
        remaining_columns = column_count - start_column - column
        bias = load(get_row(column_parameters, 0), start_column + column)
        weight_scale = load(get_row(column_parameters, 1), start_column + column)
        weight_sum = load(get_row(column_parameters, 2), start_column + column)
        for row in range(row_count):
            value = load(tile, row * TILE_COLUMNS + column)
            index = row * column_count + column
            if is_quantized:
                value = value * row_parameters[0][row] * weight_scale + (weight_sum * row_parameters[1][row] + bias)
            else:
                value += load_partial(out, index, remaining_columns) if accumulates else bias
            store_partial(out, index, maximum(value, 0.0) if relu else value, remaining_columns)


@jit_inline
def _partition_output(
    row_count: int, panel_count: int, row_multiple: int, task_index: int, task_count: int
) -> tuple[range, range]:
    """Return the output rows and the panels of task `task_index`.

    Tasks with the same rows each pack those rows, and tasks with the same panels each read those panels.
    """
    is_wide = row_multiple == TILE_ROWS and 2 * row_count <= panel_count * TILE_COLUMNS
    row_tasks = 1 if is_wide else max(min(task_count, -(-row_count // _MIN_ROWS_PER_TASK)), 1)
    panel_tasks = min(task_count // row_tasks, panel_count)
    if task_index >= row_tasks * panel_tasks:
        return range(0), range(0)
    row_groups = get_task_range(-(-row_count // row_multiple), task_index % row_tasks, row_tasks)
    rows = range(row_groups.start * row_multiple, min(row_groups.stop * row_multiple, row_count))
    return rows, get_task_range(panel_count, task_index // row_tasks, panel_tasks)


@Kernel
def matmul(
    task_index: int,
    task_count: int,
    out: ndarray,  # [rows, columns]
    panels: ndarray,  # the weights, from `pack_panels`
    column_parameters: ndarray,  # [3, padded columns]: the bias, and for int8 the weights' scale and sum
    x: ndarray,  # [rows, inner_size], or with `sums` [inner_size, at least start_column + rows]
    relu: bool,
    start_column: int,
    sums: ndarray | None,  # [rows], or empty
) -> None:
    """If `sums` is None, compute out = x @ panels + bias.

    Otherwise compute the gradients of a linear layer: with `columns = x[:, start_column : start_column + len(out)]`,
    out += columns.T @ panels and, unless `sums` is empty, sums += columns.sum(0).
    """
    is_transposed = sums is not None
    total_rows, column_count = out.shape
    elements_per_word = 4 // panels.itemsize
    # USES_INT16_SUMS comes first in each condition, so that Numba prunes the AVX2 intrinsics on other targets.
    word_multiple = GROUP_WORDS if USES_INT16_SUMS and elements_per_word == 4 else 1
    word_count = round_up(x.shape[0 if is_transposed else 1], elements_per_word * word_multiple) // elements_per_word
    row_stride = (INT8_ROW_STRIDE if elements_per_word == 4 else BLOCK_WORDS) * elements_per_word
    row_multiple = LANES if is_transposed else TILE_ROWS
    task_rows, task_panels = _partition_output(total_rows, len(panels), row_multiple, task_index, task_count)
    block_row_count = min(_BLOCK_ROWS, round_up(round_up(len(task_rows), TILE_ROWS)))
    block = np.empty((round_up(word_count, BLOCK_WORDS) // BLOCK_WORDS, block_row_count, row_stride), panels.dtype)
    tiles = allocate_on_stack(_ACCUMULATOR_VECTORS, get_row(column_parameters, 0))
    scales = allocate_on_stack(_SCALE_VECTORS, tiles)
    offsets = allocate_on_stack(_SCALE_VECTORS, tiles)
    outliers = allocate_on_stack(_OUTLIER_VECTORS, tiles)
    for start_row in range(task_rows.start, task_rows.stop, _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, task_rows.stop - start_row)
        if sums is not None:
            input_column = start_column + start_row
            block_sums = get_row(sums, start_row)
            accumulates_sums = len(sums) > 0 and task_panels.start == 0
            pack_input_columns(block, x, input_column, row_count, block_sums, accumulates_sums)
        elif USES_INT16_SUMS and elements_per_word == 4:
            quantize_rows(block, x, start_row, row_count, scales, offsets, outliers)
        else:
            pack_input_rows(block, x, start_row, row_count, scales, offsets)
        # Each tile prefetches its fraction of the next block of weights.
        prefetch_stride = min(-(-TILE_COLUMNS * TILE_ROWS // round_up(row_count, TILE_ROWS)), LANES)
        for panel in task_panels:
            panel_column = panel * TILE_COLUMNS
            for word in range(0, word_count, BLOCK_WORDS):
                weights = offset_pointer(get_row(panels, panel), word * TILE_COLUMNS * elements_per_word)
                block_word_count = min(BLOCK_WORDS, word_count - word)
                is_last_block = word + block_word_count == word_count
                for tile_row in range(0, row_count, TILE_ROWS):
                    tile = offset_pointer(tiles, tile_row * TILE_COLUMNS if word_count > BLOCK_WORDS else 0)
                    next_block_offset = block_word_count * TILE_COLUMNS
                    tile_offset = tile_row // TILE_ROWS * prefetch_stride * block_word_count
                    prefetch_address = offset_pointer(weights, (next_block_offset + tile_offset) * elements_per_word)
                    tile_out = offset_pointer(get_row(out, start_row + tile_row), panel_column)
                    tile_row_count = min(TILE_ROWS, row_count - tile_row)
                    if is_last_block:
                        for row in range(tile_row_count):
                            for column in range(0, TILE_COLUMNS, 64 // out.itemsize):
                                prefetch(offset_pointer(tile_out, row * column_count + column))
                    inputs = offset_pointer(get_row(block, word // BLOCK_WORDS), tile_row * row_stride)
                    accumulate_tile(
                        tile, word == 0, inputs, weights, block_word_count, prefetch_address, prefetch_stride
                    )
                    if is_last_block:
                        row_parameters = offset_pointer(scales, tile_row), offset_pointer(offsets, tile_row)
                        if USES_INT16_SUMS and elements_per_word == 4:
                            tile_outliers = offset_pointer(outliers, tile_row * OUTLIER_STRIDE)
                            accumulate_outliers(
                                tile, tile_row_count, get_row(panels, panel), row_parameters[0], tile_outliers
                            )
                        _store_tile(
                            tile_out,
                            column_count,
                            panel_column,
                            tile,
                            tile_row_count,
                            column_parameters,
                            row_parameters,
                            elements_per_word == 4,
                            is_transposed,
                            relu,
                        )
