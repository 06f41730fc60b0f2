"""The residual kernels as an autograd function."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fairseq.ops.cuda.gradients import GradientWriter
from fairseq.ops.cuda.kernels.column_sum import add_column_sums
from fairseq.ops.cuda.kernels.dropout import Dropout
from fairseq.ops.cuda.kernels.launch import launch
from fairseq.ops.cuda.kernels.residual import residual_backward, residual_forward
from fairseq.ops.norms import Norm, get_gain

FORWARD_TILE_SIZE, BACKWARD_TILE_SIZE = 1024, 2048  # elements
MAX_BACKWARD_PROGRAMS = 1024  # with a trainable norm, each adds a row of partial sums


class ResidualConfig(NamedTuple):
    norm: Norm | None
    dropout: Dropout
    precision: torch.dtype  # of the second output
    updates_stream: bool  # otherwise the first output is the unchanged stream
    needs_grad: bool
    writer: GradientWriter


def _get_constants(width: int, tile_size: int, dropout: Dropout) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    warp_count = 4 if block <= 2048 else 8
    rows = max(tile_size // block, 1)
    return {"DROPOUT": dropout.rate, "WIDTH": width, "BLOCK_W": block, "ROWS": rows, "num_warps": warp_count}


class Residual(torch.autograd.Function):
    """Returns the stream and norm(stream + dropout(branch)) in `precision`, or None if that would equal the stream.

    `parameters` are the norm's trainable ones, which only make autograd call `backward`.
    """

    @staticmethod
    def forward(
        ctx: Any, stream: Tensor | None, branch: Tensor | None, config: ResidualConfig, *parameters: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        like = branch if stream is None else stream
        assert like is not None
        (row_count, width), norm, dropout = like.shape, config.norm, config.dropout
        out_stream = torch.empty_like(like, dtype=torch.float32) if config.updates_stream else None
        is_cast = config.precision != torch.float32 or not config.updates_stream
        out_inputs = torch.empty_like(like, dtype=config.precision) if is_cast else None
        normalized = inverse_std = None
        if norm and config.needs_grad and any(ctx.needs_input_grad):
            normalized, inverse_std = torch.empty_like(like, dtype=config.precision), like.new_empty(row_count)
        constants = _get_constants(width, FORWARD_TILE_SIZE, dropout)
        launch(
            residual_forward,
            (triton.cdiv(row_count, constants["ROWS"]),),
            *(dropout.seed, stream, branch, norm and norm.weight, norm and norm.bias),
            *(out_stream, out_inputs, normalized, inverse_std, dropout.site, row_count),
            *(norm.eps if norm else 0.0, get_gain(norm)),
            **constants,
        )
        ctx.config, ctx.branch_dtype = config, None if branch is None else branch.dtype
        ctx.save_for_backward(normalized, inverse_std)
        ctx.set_materialize_grads(False)
        return out_stream if config.updates_stream else stream, out_inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        stream_grad, inputs_grad = (None if grad is None else grad.contiguous() for grad in grads)
        like = inputs_grad if stream_grad is None else stream_grad
        if like is None:
            return (None,) * len(ctx.needs_input_grad)
        (row_count, width), config = like.shape, ctx.config
        norm, dropout, trains_norm = config.norm, config.dropout, len(ctx.needs_input_grad) > 3
        constants = _get_constants(width, BACKWARD_TILE_SIZE, dropout)
        program_count = triton.cdiv(row_count, constants["ROWS"])
        if trains_norm:
            program_count = min(triton.cdiv(program_count, 2), MAX_BACKWARD_PROGRAMS)
        grad_stream = torch.empty_like(like, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        grad_branch = torch.empty_like(like, dtype=ctx.branch_dtype) if ctx.needs_input_grad[1] else None
        parameters = list(norm.parameters()) if norm else []
        partials = like.new_empty(program_count, len(parameters) * width, dtype=torch.float32) if trains_norm else None
        incoming = (stream_grad, inputs_grad, None) if config.updates_stream else (None, inputs_grad, stream_grad)
        launch(
            residual_backward,
            (program_count,),
            *(dropout.seed, *incoming, norm and norm.weight, *ctx.saved_tensors),
            *(grad_stream, grad_branch, partials, dropout.site, row_count, get_gain(norm)),
            CENTERED=len(parameters) == 2,
            **constants,
        )
        if partials is not None:
            config.writer.accumulate(parameters, partials.shape[1], partial(add_column_sums, matrix=partials))
        return grad_stream, grad_branch, *[None] * (len(ctx.needs_input_grad) - 2)
