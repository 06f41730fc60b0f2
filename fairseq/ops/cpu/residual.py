"""Dropout, the residual sum and the norm, through the CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from fairseq.ops.cpu.kernels import residual as kernels
from fairseq.ops.cpu.kernels.launch import draw_seed, get_max_task_count
from fairseq.ops.norms import Norm, get_gain

DropoutState = tuple[float, int]  # (rate, seed)


def add_dropout(residual: Tensor | None, branch: Tensor, dropout: float) -> Tensor:
    """Return residual + dropout(branch), or dropout(branch) if `residual` is None."""
    function = _KernelAddDropout.apply if torch.is_grad_enabled() else _run_add_dropout
    return function(residual, branch, (float(dropout), draw_seed(dropout)))


def add_norm(x: Tensor, branch: Tensor | None, norm: Norm, dropout: float) -> Tensor:
    dropout_state = float(dropout), draw_seed(dropout)
    if torch.is_grad_enabled():
        return _KernelAddNorm.apply(x, branch, norm.weight, norm.bias, norm, dropout_state)
    out = torch.empty_like(x)
    kernels.add_norm_forward(
        out, x, None, None, branch, norm.weight, norm.bias, norm.eps, get_gain(norm), *dropout_state
    )
    return out


def _run_add_dropout(residual: Tensor | None, branch: Tensor, dropout_state: DropoutState) -> Tensor:
    out = torch.empty_like(branch if residual is None else residual)
    kernels.add_dropout(out, branch, residual, *dropout_state)
    return out


class _KernelAddDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor | None, branch: Tensor, dropout_state: DropoutState) -> Tensor:
        ctx.dropout_state, ctx.branch_dtype = dropout_state, branch.dtype
        return _run_add_dropout(residual, branch, dropout_state)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        branch_grad = grad.new_empty(grad.shape, dtype=ctx.branch_dtype)
        kernels.add_dropout(branch_grad, grad.contiguous(), None, *ctx.dropout_state)
        return grad if ctx.needs_input_grad[0] else None, branch_grad, None


class _KernelAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm,
        dropout_state: DropoutState,
    ) -> Tensor:
        ctx.dropout_state, ctx.has_branch, ctx.norm = dropout_state, branch is not None, norm
        out, inverse_stds = torch.empty_like(x), x.new_empty(len(x))
        # Saved in the branch's precision, like the other activations that the backward pass reads.
        normalized = torch.empty_like(x if branch is None else branch)
        kernels.add_norm_forward(
            out, x, normalized, inverse_stds, branch, weight, bias, norm.eps, get_gain(norm), *ctx.dropout_state
        )
        ctx.save_for_backward(normalized, inverse_stds, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normalized, inverse_stds, weight = ctx.saved_tensors
        grad = grad.contiguous()
        x_grad = torch.empty_like(grad)
        branch_grad = torch.empty_like(normalized) if ctx.has_branch else None
        weight_grads, bias_grads = grad.new_zeros(2, get_max_task_count(), len(weight))
        has_bias = ctx.norm.bias is not None
        kernels.add_norm_backward(
            *(x_grad, grad, branch_grad, weight_grads, bias_grads, normalized, inverse_stds, weight),
            *(has_bias, get_gain(ctx.norm), *ctx.dropout_state),
        )
        return x_grad, branch_grad, weight_grads.sum(0), bias_grads.sum(0) if has_bias else None, None, None
