"""LoRA and bottlenecks whose weights differ by row. ops/packed_adapter.py defines the tables and the weights' layout.

The addresses and sizes are read on the device, so one graph serves all adapters within an `AdapterCapacity`. A program
takes a tile of rows, and makes one pass for each distinct adapter in it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops import packed_adapter
from fairseq.ops.cuda.kernels.heads import multiply
from fairseq.ops.cuda.kernels.launch import launch

_PANEL = tl.constexpr(packed_adapter.PANEL_WIDTH)
_ENTRY_SIZE = tl.constexpr(packed_adapter.ENTRY_SIZE)
_SIZE_FIELD = tl.constexpr(packed_adapter.SIZE_FIELD)
_NORM_FIELD = tl.constexpr(packed_adapter.NORM_FIELD)
_ADDRESS_FIELD = tl.constexpr(packed_adapter.ADDRESS_FIELD)
_NORM_EPSILON = tl.constexpr(packed_adapter.NORM_EPSILON)
_TILE_ROWS = tl.constexpr(16)
_BLOCK = tl.constexpr(128)  # columns of the input or of the output


@triton.jit
def _load_tile(Addresses, depth, row_count):
    """Return the tile's row indices, [rows, 1], and their adapters' addresses, [rows]."""
    rows = (tl.program_id(0) * _TILE_ROWS + tl.arange(0, _TILE_ROWS)).to(tl.int64)
    return rows[:, None], tl.load(Addresses + rows * depth, rows < row_count, other=0)


@triton.jit
def _load_entry(address, site, DTYPE: tl.constexpr):
    entry = address.to(tl.pointer_type(tl.int64)) + site * _ENTRY_SIZE
    weights = tl.multiple_of(tl.load(entry + _ADDRESS_FIELD).to(tl.pointer_type(DTYPE)), 16)
    size = tl.load(entry + _SIZE_FIELD).to(tl.int32) // _PANEL * _PANEL  # which tells the compiler the alignment
    return size, tl.load(entry + _NORM_FIELD) != 0, weights


@triton.jit
def _compute_moments(X, rows, row_mask, INPUTS: tl.constexpr):
    """Return each row's mean and inverse standard deviation, both [rows, 1]."""
    sums, squares = tl.zeros([_TILE_ROWS, _BLOCK], tl.float32), tl.zeros([_TILE_ROWS, _BLOCK], tl.float32)
    for start in range(0, INPUTS, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)[None, :]
        sums += tl.load(X + rows * INPUTS + columns, row_mask & (columns < INPUTS), other=0.0)
    mean = tl.sum(sums, 1)[:, None] / INPUTS
    for start in range(0, INPUTS, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)[None, :]
        mask = row_mask & (columns < INPUTS)
        centered = tl.where(mask, tl.load(X + rows * INPUTS + columns, mask, other=0.0) - mean, 0.0)
        squares += centered * centered
    return mean, tl.rsqrt(tl.sum(squares, 1)[:, None] / INPUTS + _NORM_EPSILON)


@triton.jit(do_not_specialize=["depth", "row_count", "first_site"])
def _project_down(
    Hidden, X, Addresses, depth, row_count, first_site,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CAPACITY: tl.constexpr, IS_BOTTLENECK: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, sites, CAPACITY / _PANEL), and `Hidden` is [rows, sites, CAPACITY]."""
    rows, pending = _load_tile(Addresses, depth, row_count)
    block, first_unit, lanes = tl.program_id(1), tl.program_id(2) * _PANEL, tl.arange(0, _PANEL)[None, :]
    address = tl.max(pending, 0)
    while address != 0:
        size, has_norm, down = _load_entry(address, first_site + block, Hidden.dtype.element_ty)
        if first_unit < size:
            row_mask, sums = (pending == address)[:, None], tl.zeros([_TILE_ROWS, _PANEL], tl.float32)
            if IS_BOTTLENECK:
                mean, inverse_std = _compute_moments(X, rows, row_mask, INPUTS)
            for start in range(0, INPUTS, _BLOCK):
                columns = start + tl.arange(0, _BLOCK)
                values = tl.load(
                    X + rows * INPUTS + columns[None, :], row_mask & (columns[None, :] < INPUTS), other=0.0
                )
                if IS_BOTTLENECK:
                    values = tl.where(has_norm, (values - mean) * inverse_std, values)
                offsets = first_unit * INPUTS + columns[:, None] * _PANEL + lanes
                sums += multiply(values, tl.load(down + offsets, columns[:, None] < INPUTS, other=0.0))
            if IS_BOTTLENECK:
                biases = down + size * (INPUTS + (OUTPUTS + _PANEL - 1) // _PANEL * _PANEL)
                sums = tl.maximum(sums + tl.load(biases + first_unit + lanes), 0.0, tl.PropagateNan.ALL)
            tl.store(Hidden + (rows * tl.num_programs(1) + block) * CAPACITY + first_unit + lanes, sums, row_mask)
        pending = tl.where(pending == address, 0, pending)
        address = tl.max(pending, 0)


@triton.jit(do_not_specialize=["depth", "row_count", "first_site"])
def _project_up(
    Out, Base, Hidden, Addresses, depth, row_count, first_site,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CAPACITY: tl.constexpr, IS_BOTTLENECK: tl.constexpr,
    RELU: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, sites, OUTPUTS / _BLOCK). `Out` is `Base` plus the update, both [rows, sites, OUTPUTS]."""
    rows, pending = _load_tile(Addresses, depth, row_count)
    columns, lanes = tl.program_id(2) * _BLOCK + tl.arange(0, _BLOCK)[None, :], tl.arange(0, _PANEL)
    block_rows, mask = rows * tl.num_programs(1) + tl.program_id(1), (rows < row_count) & (columns < OUTPUTS)
    total = tl.load(Base + block_rows * OUTPUTS + columns, mask, other=0.0).to(tl.float32)
    address = tl.max(pending, 0)
    while address != 0:
        size, _, down = _load_entry(address, first_site + tl.program_id(1), Hidden.dtype.element_ty)
        row_mask, sums = (pending == address)[:, None], tl.zeros([_TILE_ROWS, _BLOCK], tl.float32)
        up, unit = down + size * INPUTS, 0
        while unit < size:
            hidden = tl.load(Hidden + block_rows * CAPACITY + unit + lanes[None, :], row_mask, other=0.0)
            offsets = (columns // _PANEL * size + unit + lanes[:, None]) * _PANEL + columns % _PANEL
            sums += multiply(hidden, tl.load(up + offsets, columns < OUTPUTS, other=0.0))
            unit += _PANEL
        if IS_BOTTLENECK:
            biases = up + size * ((OUTPUTS + _PANEL - 1) // _PANEL * _PANEL + 1)
            sums += tl.load(biases + columns, columns < tl.where(size > 0, OUTPUTS, 0), other=0.0)
        total = tl.where(row_mask, total + sums, total)  # a non-finite weight must not reach the other rows
        pending = tl.where(pending == address, 0, pending)
        address = tl.max(pending, 0)
    if RELU:
        total = tl.maximum(total, 0.0, tl.PropagateNan.ALL)
    tl.store(Out + block_rows * OUTPUTS + columns, total, mask)


def add_updates(
    base: Tensor,
    x: Tensor,
    addresses: Tensor,
    sites: range,
    capacity: int,
    weight_dtype: torch.dtype,
    is_bottleneck: bool,
    relu: bool = False,
) -> Tensor:
    """Return `base` plus each row's update of `x`. `addresses` is one column of `RowAdapters.table`."""
    row_count, output_count = len(x), base.shape[1] // len(sites)
    out, hidden = torch.empty_like(base), x.new_empty(row_count, len(sites), capacity, dtype=weight_dtype)
    grid = triton.cdiv(row_count, _TILE_ROWS.value), len(sites)
    arguments = addresses, addresses.stride(0), row_count, sites.start
    constants = {"INPUTS": x.shape[1], "OUTPUTS": output_count, "CAPACITY": capacity, "IS_BOTTLENECK": is_bottleneck}
    launch(_project_down, (*grid, capacity // _PANEL.value), hidden, x, *arguments, **constants)
    block_count = triton.cdiv(output_count, _BLOCK.value)
    launch(_project_up, (*grid, block_count), out, base, hidden, *arguments, **constants, RELU=relu)
    return out
