"""Multi-head attention over packed sentences, through the CPU kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq.ops.backend import AttentionPattern
from fairseq.ops.cpu.kernels.attention import attention_backward, attention_forward
from fairseq.ops.cpu.kernels.launch import draw_seed, get_max_task_count


def attend(queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> Tensor:
    seed, bias = draw_seed(pattern.dropout), pattern.scoring.bias
    if torch.is_grad_enabled():
        return _KernelAttention.apply(queries, keys, bias and bias.weight, pattern, seed)
    return _run_forward_kernel(queries, keys, pattern, seed)


def _run_forward_kernel(queries: Tensor, keys: Tensor | None, pattern: AttentionPattern, seed: int) -> Tensor:
    out = torch.empty(queries.shape[0], pattern.width, dtype=queries.dtype)
    attention_forward(out, *_get_kernel_arguments(queries, keys, pattern, seed))
    return out


def _get_kernel_arguments(
    queries: Tensor, keys: Tensor | None, pattern: AttentionPattern, seed: int
) -> tuple[Any, ...]:
    query_layout, key_layout, head_count, _, causal, dropout, (_, bias) = pattern
    keys = queries if keys is None else keys
    scoring = np.float32(pattern.scale), bias and bias.weight, bias and bias.buckets.numpy()
    return queries, keys, query_layout.spans, key_layout.spans, head_count, causal, dropout, seed, *scoring


class _KernelAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor | None, bias: Tensor | None, pattern: AttentionPattern, seed: int
    ) -> Tensor:
        ctx.pattern, ctx.seed = pattern, seed
        ctx.save_for_backward(queries, keys, bias)
        return _run_forward_kernel(queries, keys, pattern, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, bias = ctx.saved_tensors
        query_grad = torch.empty_like(queries)
        key_grad = None if keys is None else torch.empty_like(keys)
        bias_grads = bias.new_zeros(get_max_task_count(), *bias.shape) if ctx.needs_input_grad[2] else None
        attention_backward(
            query_grad,
            query_grad if keys is None else key_grad,
            bias_grads,
            grad.contiguous(),
            *_get_kernel_arguments(queries, keys, ctx.pattern, ctx.seed),
        )
        return query_grad, key_grad, None if bias_grads is None else bias_grads.sum(0), None, None
