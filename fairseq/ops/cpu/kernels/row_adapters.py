"""LoRA and bottlenecks whose weights differ by row. ops/packed_adapter.py defines the tables and the weights' layout.

Up to four adjacent rows with the same adapter form a tile, which reads the weights once and sequentially. A row's
result does not depend on its tile.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_function, jit_inline, round_up
from fairseq.ops.cpu.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    get_row,
    load,
    load_partial,
    load_scalar,
    mask_tail,
    maximum,
    offset_pointer,
    prefetch,
    reduce_sum,
    splat,
    store,
    store_partial,
)
from fairseq.ops.packed_adapter import ADDRESS_FIELD, ENTRY_SIZE, NORM_EPSILON, NORM_FIELD, SIZE_FIELD

_TILE_ROWS = 4
_PREFETCH_DISTANCE = 1024  # in elements


@intrinsic
def _to_pointer(_: Any, address: Any, like: Any) -> Any:
    """Return `address` as a pointer to the element type of the array `like`."""
    pointer_type = types.CPointer(like.dtype)

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, like), generate_ir


@jit_inline
def _count_tile_rows(addresses: ndarray, level: int, row: int, end_row: int) -> int:
    count = 1
    while count < _TILE_ROWS and row + count < end_row and addresses[row + count, level] == addresses[row, level]:
        count += 1
    return count


@jit_inline
def _read_entry(addresses: ndarray, level: int, row: int, site: int, field: int) -> int:
    address = addresses[row, level]
    return _to_pointer(address, addresses)[site * ENTRY_SIZE + field] if address else 0


@jit_inline
def _copy_row(destination: Pointer, source: Pointer, width: int) -> None:
    for column in range(0, width, LANES):
        store_partial(destination, column, load_partial(source, column, width - column), width - column)


@jit_inline
def _multiply_panel(tile: Pointer, stride: int, panel: Pointer, inner_size: int, bias: Vector) -> tuple[Vector, ...]:
    """Return `bias` plus the product of each of the tile's rows with `panel`, [inner_size, LANES]."""
    first = second = third = fourth = bias
    for index in range(inner_size):
        prefetch(offset_pointer(panel, index * LANES + _PREFETCH_DISTANCE))
        weights = load(panel, index * LANES)
        first += weights * load_scalar(tile, index)
        second += weights * load_scalar(tile, stride + index)
        third += weights * load_scalar(tile, 2 * stride + index)
        fourth += weights * load_scalar(tile, 3 * stride + index)
    return first, second, third, fourth


@jit_inline
def _add_to_row(row: Pointer, column: int, value: Vector, count: int) -> None:
    store_partial(row, column, load_partial(row, column, count) + value, count)


@jit_function
def _add_tile_update(
    out: Pointer,
    out_stride: int,
    output_count: int,
    row_count: int,
    inputs: ndarray,  # [_TILE_ROWS, input count]
    hidden: ndarray,  # [_TILE_ROWS, at least `size`]
    down: Pointer,
    size: int,
    is_bottleneck: bool,
) -> None:
    """Add up(down(inputs)) to `row_count` rows at `out`. A bottleneck also has biases and a ReLU."""
    input_count, hidden_stride = inputs.shape[1], hidden.shape[1]
    up = offset_pointer(down, size * input_count)
    biases = offset_pointer(up, round_up(output_count) * size)
    for unit in range(0, size, LANES):
        bias = load(biases, unit) if is_bottleneck else splat(0.0)
        panel = offset_pointer(down, unit * input_count)
        sums = _multiply_panel(get_row(inputs, 0), input_count, panel, input_count, bias)
        for row in range(_TILE_ROWS):
            value = maximum(sums[row], 0.0) if is_bottleneck else sums[row]
            store(get_row(hidden, row), unit, value)
    for column in range(0, output_count, LANES):
        bias = load(biases, size + column) if is_bottleneck else splat(0.0)
        sums = _multiply_panel(get_row(hidden, 0), hidden_stride, offset_pointer(up, column * size), size, bias)
        for row in range(_TILE_ROWS):
            if row < row_count:
                _add_to_row(offset_pointer(out, row * out_stride), column, sums[row], output_count - column)


@Kernel
def add_low_ranks(
    task_index: int,
    task_count: int,
    out: ndarray,  # [rows, site_count * outputs], updated in place
    x: ndarray,  # [rows, inputs]
    addresses: ndarray,  # [rows, depth]
    weight_type: ndarray,  # an empty array with the weights' dtype
    first_site: int,
    site_count: int,
    max_rank: int,
    relu: bool,
) -> None:
    rows, width = get_task_range(len(x), task_index, task_count), out.shape[1]
    inputs, hidden = np.zeros((_TILE_ROWS, x.shape[1]), np.float32), np.empty((_TILE_ROWS, max_rank), np.float32)
    output_count = width // site_count
    for level in range(addresses.shape[1]):
        row = rows.start
        while row < rows.stop:
            row_count, has_inputs = _count_tile_rows(addresses, level, row, rows.stop), False
            for block in range(site_count):
                site = first_site + block
                rank = _read_entry(addresses, level, row, site, SIZE_FIELD)
                if rank:
                    if not has_inputs:
                        has_inputs = True
                        for index in range(row_count):
                            _copy_row(get_row(inputs, index), get_row(x, row + index), x.shape[1])
                    down = _to_pointer(_read_entry(addresses, level, row, site, ADDRESS_FIELD), weight_type)
                    block_out = offset_pointer(get_row(out, row), block * output_count)
                    _add_tile_update(block_out, width, output_count, row_count, inputs, hidden, down, rank, False)
            row += row_count
    if relu:
        for row in rows:
            for column in range(0, width, LANES):
                value = load_partial(get_row(out, row), column, width - column)
                store_partial(get_row(out, row), column, maximum(value, 0.0), width - column)


@jit_inline
def _normalize_row(row: Pointer, width: int) -> None:
    sums, squares = splat(0.0), splat(0.0)
    for column in range(0, width, LANES):
        sums += load_partial(row, column, width - column)
    mean = reduce_sum(sums) / width
    for column in range(0, width, LANES):
        centered = mask_tail(load_partial(row, column, width - column) - mean, width - column, 0.0)
        squares += centered * centered
    inverse_std = 1 / np.sqrt(reduce_sum(squares) / width + NORM_EPSILON)
    for column in range(0, width, LANES):
        store_partial(row, column, (load_partial(row, column, width - column) - mean) * inverse_std, width - column)


@Kernel
def apply_bottlenecks(
    task_index: int,
    task_count: int,
    out: ndarray,  # [rows, width], float32
    stream: ndarray,
    addresses: ndarray,
    weight_type: ndarray,
    site: int,
    max_size: int,
) -> None:
    rows, width = get_task_range(len(stream), task_index, task_count), out.shape[1]
    inputs, hidden = np.zeros((_TILE_ROWS, width), np.float32), np.empty((_TILE_ROWS, max_size), np.float32)
    for row in rows:
        _copy_row(get_row(out, row), get_row(stream, row), width)
    for level in range(addresses.shape[1]):
        row = rows.start
        while row < rows.stop:
            row_count = _count_tile_rows(addresses, level, row, rows.stop)
            size = _read_entry(addresses, level, row, site, SIZE_FIELD)
            if size:
                for index in range(row_count):
                    _copy_row(get_row(inputs, index), get_row(out, row + index), width)
                    if _read_entry(addresses, level, row, site, NORM_FIELD):
                        _normalize_row(get_row(inputs, index), width)
                down = _to_pointer(_read_entry(addresses, level, row, site, ADDRESS_FIELD), weight_type)
                _add_tile_update(get_row(out, row), width, width, row_count, inputs, hidden, down, size, True)
            row += row_count
