"""Column sums in float32, for the gradients of biases and norms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.cuda.kernels.launch import launch

_TILE_ROWS, _TILE_COLUMNS = 128, 64
_MAX_SINGLE_PASS_ROWS = 1024
_MAX_PARTIAL_ROWS = 64


@triton.jit(do_not_specialize=["row_count"])
def _sum_columns(
    Matrix, Out, row_count, column_count, stride, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    columns, part = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(part * ROWS, row_count, tl.num_programs(1) * ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        mask = (rows < row_count) & (columns[None, :] < column_count)
        sums += tl.load(Matrix + rows.to(tl.int64) * stride + columns[None, :], mask, other=0.0).to(tl.float32)
    total, out = tl.sum(sums, 0), Out + part * column_count + columns
    if ACCUMULATE:
        total += tl.load(out, columns < column_count)
    tl.store(out, total, columns < column_count)


def add_column_sums(out: Tensor, matrix: Tensor) -> None:
    """out += matrix.sum(0). A tall matrix is first reduced to a few rows, so that the whole GPU reads it."""
    if len(matrix) > _MAX_SINGLE_PASS_ROWS:
        part_count = min(triton.cdiv(len(matrix), 2 * _TILE_ROWS), _MAX_PARTIAL_ROWS)
        partials = matrix.new_empty(part_count, matrix.shape[1], dtype=torch.float32)
        _launch_sum(matrix, partials, part_count, accumulate=False)
        matrix = partials
    _launch_sum(matrix, out, 1, accumulate=True)


def _launch_sum(matrix: Tensor, out: Tensor, part_count: int, accumulate: bool) -> None:
    grid = triton.cdiv(matrix.shape[1], _TILE_COLUMNS), part_count
    constants = {"ACCUMULATE": accumulate, "ROWS": _TILE_ROWS, "COLUMNS": _TILE_COLUMNS, "num_warps": 8}
    launch(_sum_columns, grid, matrix, out, *matrix.shape, matrix.stride(0), **constants)
