"""Activation functions, gated or not, through the CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from fairseq.ops.cpu.kernels import activation as kernels

KINDS = {
    "gelu": kernels.GELU,
    "gelu_accurate": kernels.TANH_GELU,
    "gelu_fast": kernels.TANH_GELU,
    "swish": kernels.SWISH,
}


def activate(x: Tensor, name: str, width: int, dtype: torch.dtype) -> Tensor:
    """Return [tokens, width] in `dtype`. If `x` is twice as wide, its second half multiplies the result."""
    function = _Activation.apply if torch.is_grad_enabled() else _run_forward_kernel
    return function(x, KINDS[name], width, dtype)


def _run_forward_kernel(x: Tensor, kind: int, width: int, dtype: torch.dtype) -> Tensor:
    output = torch.empty(len(x), width, dtype=dtype)
    kernels.activation_forward(output, x, kind)
    return output


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: int, width: int, dtype: torch.dtype) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(x)
        return _run_forward_kernel(x, kind, width, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = torch.empty_like(x := ctx.saved_tensors[0])
        kernels.activation_backward(x_grad, x, grad.contiguous(), ctx.kind)
        return x_grad, None, None, None
