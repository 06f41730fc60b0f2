"""The residual sum, dropout and the norm in one pass. A pointer that is None leaves its part out.

A norm without a bias is RMS norm, which does not subtract the mean.
"""

import triton
import triton.language as tl

from fairseq.ops.cuda.kernels.dropout import draw_dropout


@triton.jit
def _get_tile(tile, row_count, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_W)[None, :]
    return rows, rows.to(tl.int64) * WIDTH + columns, (rows < row_count) & (columns < WIDTH)


@triton.jit(do_not_specialize=["site", "row_count"])
def residual_forward(
    Seed, Stream, Branch, Weight, Bias, OutStream, OutInputs, Normalized, InverseStd, site, row_count, epsilon, gain,
    DROPOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Both outputs get norm(stream + dropout(branch)), each in its own dtype."""
    rows, offsets, mask = _get_tile(tl.program_id(0), row_count, WIDTH, BLOCK_W, ROWS)
    values = tl.zeros([ROWS, BLOCK_W], tl.float32)
    if Branch is not None:
        values = tl.load(Branch + offsets, mask, other=0.0).to(tl.float32)
        if DROPOUT > 0:
            values *= draw_dropout(Seed, site, offsets, DROPOUT)
    if Stream is not None:
        values += tl.load(Stream + offsets, mask, other=0.0)
    if Weight is not None:
        columns = tl.arange(0, BLOCK_W)[None, :]
        if Bias is not None:
            values = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
        inverse_std = gain * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
        values *= inverse_std
        if Normalized is not None:
            tl.store(Normalized + offsets, values, mask)
            tl.store(InverseStd + rows, inverse_std, rows < row_count)
        values *= tl.load(Weight + columns, columns < WIDTH)
        if Bias is not None:
            values += tl.load(Bias + columns, columns < WIDTH)
    if OutStream is not None:
        tl.store(OutStream + offsets, values, mask)
    if OutInputs is not None:
        tl.store(OutInputs + offsets, values, mask)


@triton.jit(do_not_specialize=["site", "row_count"])
def residual_backward(
    Seed, GradOutStream, GradOutInputs, GradBypass, Weight, Normalized, InverseStd, GradStream, GradBranch, Partials,
    site, row_count, gain,
    CENTERED: tl.constexpr, DROPOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """GradBypass is the gradient of a stream that went around the norm.

    Each program takes every num_programs'th tile, and writes its share of the weight's and the bias's gradient to its
    row of Partials, [programs, 2 * WIDTH], or without a bias [programs, WIDTH].
    """
    columns = tl.arange(0, BLOCK_W)[None, :]
    grad_weight, grad_bias = tl.zeros([ROWS, BLOCK_W], tl.float32), tl.zeros([ROWS, BLOCK_W], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows, offsets, mask = _get_tile(tile, row_count, WIDTH, BLOCK_W, ROWS)
        grad = tl.zeros([ROWS, BLOCK_W], tl.float32)
        if GradOutStream is not None:
            grad += tl.load(GradOutStream + offsets, mask, other=0.0)
        if GradOutInputs is not None:
            grad += tl.load(GradOutInputs + offsets, mask, other=0.0).to(tl.float32)
        if Weight is not None:
            normalized = tl.load(Normalized + offsets, mask, other=0.0).to(tl.float32)
            inverse_std = tl.load(InverseStd + rows, rows < row_count, other=0.0)
            if Partials is not None:
                grad_weight += grad * normalized
                grad_bias += grad
            grad *= tl.load(Weight + columns, columns < WIDTH, other=0.0)
            projection = normalized * (tl.sum(grad * normalized, 1)[:, None] / (gain * gain))
            if CENTERED:
                projection += tl.sum(grad, 1)[:, None]
            grad = (grad - projection / WIDTH) * inverse_std
        if GradBypass is not None:
            grad += tl.load(GradBypass + offsets, mask, other=0.0)
        if GradStream is not None:
            tl.store(GradStream + offsets, grad, mask)
        if GradBranch is not None:
            if DROPOUT > 0:
                grad *= draw_dropout(Seed, site, offsets, DROPOUT)
            tl.store(GradBranch + offsets, grad, mask)
    if Partials is not None:
        partials = Partials + tl.program_id(0) * (2 if CENTERED else 1) * WIDTH + columns
        tl.store(partials, tl.sum(grad_weight, 0)[None, :], columns < WIDTH)
        if CENTERED:
            tl.store(partials + WIDTH, tl.sum(grad_bias, 0)[None, :], columns < WIDTH)
