"""Attention over packed sentences, and its gradient.

Each query has its own range of keys, looked up in `Layout.table`. That covers sentence boundaries, causality and
padding, so one launch shape serves every batch.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.backend import AttentionPattern
from fairseq.ops.cuda.gradients import GradientWriter
from fairseq.ops.cuda.kernels.dropout import Dropout, draw_dropout
from fairseq.ops.cuda.kernels.heads import (
    add_bias,
    get_bias_arguments,
    get_head_constants,
    load_head,
    multiply,
    store_head,
    update_softmax,
)
from fairseq.ops.cuda.kernels.launch import launch

FORWARD_CONFIG = {"BLOCK": 32, "num_warps": 4, "num_stages": 2}
BACKWARD_CONFIG = {"BLOCK": 32, "num_warps": 4, "num_stages": 1}
_MAX_TILE_BYTES = 16384  # so that the tiles fit the 99 KB of shared memory of the smaller GPUs


@triton.jit
def _load_ranges(Table, row_count, OtherTable, other_count, rows):
    """For each row, the [start, end) of its sentence on the other side. A padding row's range is empty."""
    sentences = tl.load(Table + row_count + rows, rows < row_count, other=-1)
    start = tl.load(OtherTable + 2 * other_count + sentences, sentences >= 0, other=0)
    return start, tl.load(OtherTable + 3 * other_count + sentences, sentences >= 0, other=0)


@triton.jit
def _get_covering_range(start, end):
    last = tl.max(end, 0)
    return tl.min(tl.where(end > start, start, last), 0), last


@triton.jit
def _draw_attention_dropout(Seed, site, head, queries, keys, key_count, DROPOUT: tl.constexpr, HEADS: tl.constexpr):
    return draw_dropout(Seed, site, (queries[:, None] * HEADS + head) * (key_count + 1) + keys[None, :], DROPOUT)


@triton.jit
def _compute_scores(q, k, scale, Bias, Buckets, max_distance, head, queries, keys, HEADS: tl.constexpr):
    """Only self-attention has a bias, so the distance between two rows is that between their positions."""
    scores = multiply(q, tl.trans(k)) * scale
    return add_bias(scores, Bias, Buckets, max_distance, keys[None, :] - queries[:, None], head, HEADS)


@triton.jit(do_not_specialize=["site", "query_count", "key_count"])
def _attention_forward(
    Q, K, V, Out, LogSum, QueryTable, KeyTable, Seed, site, q_stride, kv_stride, query_count, key_count, scale,
    Bias, Buckets, max_distance,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    queries, head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    mask = queries < query_count
    start, end = _load_ranges(QueryTable, query_count, KeyTable, key_count, queries)
    if CAUSAL:
        end = tl.minimum(end, queries + 1)
    first, last = _get_covering_range(start, end)
    q = load_head(Q, queries, mask, q_stride, head, HEAD_DIM, BLOCK_D)
    maximum, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    output = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for block in range(first, last, BLOCK):
        keys = block + tl.arange(0, BLOCK)
        k = load_head(K, keys, keys < last, kv_stride, head, HEAD_DIM, BLOCK_D)
        v = load_head(V, keys, keys < last, kv_stride, head, HEAD_DIM, BLOCK_D)
        visible = (keys[None, :] >= start[:, None]) & (keys[None, :] < end[:, None])
        scores = _compute_scores(q, k, scale, Bias, Buckets, max_distance, head, queries, keys, HEADS)
        weights, factor, maximum, total = update_softmax(scores, visible, maximum, total)
        if DROPOUT > 0:
            weights *= _draw_attention_dropout(Seed, site, head, queries, keys, key_count, DROPOUT, HEADS)
        output = output * factor[:, None] + multiply(weights, v)
    total = tl.maximum(total, 1e-30)
    store_head(Out, queries, mask, HEADS * HEAD_DIM, head, output / total[:, None], HEAD_DIM, BLOCK_D)
    tl.store(LogSum + head * query_count + queries, maximum + tl.log(total), mask)


@triton.jit
def _load_query_block(
    Q, Out, GradOut, LogSum, queries, mask, q_stride, query_count, head,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    q = load_head(Q, queries, mask, q_stride, head, HEAD_DIM, BLOCK_D)
    output = load_head(Out, queries, mask, HEADS * HEAD_DIM, head, HEAD_DIM, BLOCK_D)
    grad_output = load_head(GradOut, queries, mask, HEADS * HEAD_DIM, head, HEAD_DIM, BLOCK_D)
    delta = tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)
    return q, grad_output, delta, tl.load(LogSum + head * query_count + queries, mask, other=0.0)


@triton.jit
def _compute_score_gradients(
    scores, v, grad_output, delta, log_sum, visible, Seed, site, head, queries, keys, key_count,
    DROPOUT: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """The weights after dropout and the gradient of `scores`, both [queries, keys]."""
    weights = tl.exp(tl.where(visible, scores - log_sum[:, None], -1e30))
    grad_weights, dropped_weights = multiply(grad_output, tl.trans(v)), weights
    if DROPOUT > 0:
        multiplier = _draw_attention_dropout(Seed, site, head, queries, keys, key_count, DROPOUT, HEADS)
        grad_weights, dropped_weights = grad_weights * multiplier, weights * multiplier
    return dropped_weights, weights * (grad_weights - delta[:, None])


@triton.jit(do_not_specialize=["site", "query_count", "key_count"])
def _attention_backward(
    Q, K, V, Out, LogSum, GradOut, GradQ, GradK, GradV, GradBias, QueryTable, KeyTable, Seed, site, q_stride,
    kv_stride, query_count, key_count, scale,
    Bias, Buckets, max_distance,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid axis 2 selects a block of queries (0) or of keys (1)."""
    rows, head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    if tl.program_id(2) == 0:
        mask = rows < query_count
        start, end = _load_ranges(QueryTable, query_count, KeyTable, key_count, rows)
        if CAUSAL:
            end = tl.minimum(end, rows + 1)
        first, last = _get_covering_range(start, end)
        q, grad_output, delta, log_sum = _load_query_block(
            Q, Out, GradOut, LogSum, rows, mask, q_stride, query_count, head, HEADS, HEAD_DIM, BLOCK_D
        )
        grad_q = tl.zeros([BLOCK, BLOCK_D], tl.float32)
        # With GradBias, [queries, heads, 2 * max_distance + 1], only the clamped distances have several keys.
        bias_offsets = (rows.to(tl.int64) * HEADS + head) * (2 * max_distance + 1) + max_distance
        grad_before, grad_after = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for block in range(first, last, BLOCK):
            keys = block + tl.arange(0, BLOCK)
            k = load_head(K, keys, keys < last, kv_stride, head, HEAD_DIM, BLOCK_D)
            v = load_head(V, keys, keys < last, kv_stride, head, HEAD_DIM, BLOCK_D)
            visible = (keys[None, :] >= start[:, None]) & (keys[None, :] < end[:, None])
            scores = _compute_scores(q, k, scale, Bias, Buckets, max_distance, head, rows, keys, HEADS)
            weights, grad_scores = _compute_score_gradients(
                scores, v, grad_output, delta, log_sum, visible, Seed, site, head, rows, keys, key_count,
                DROPOUT, HEADS,
            )  # fmt: skip
            grad_q += multiply(grad_scores * scale, k)
            if GradBias is not None:
                distances = keys[None, :] - rows[:, None]
                is_near = visible & (tl.abs(distances) < max_distance)
                tl.store(GradBias + bias_offsets[:, None] + distances, grad_scores, is_near)
                grad_before += tl.sum(tl.where(distances <= -max_distance, grad_scores, 0.0), 1)
                grad_after += tl.sum(tl.where(distances >= max_distance, grad_scores, 0.0), 1)
        if GradBias is not None:
            tl.store(GradBias + bias_offsets - max_distance, grad_before, mask)
            tl.store(GradBias + bias_offsets + max_distance, grad_after, mask)
        store_head(GradQ, rows, mask, q_stride, head, grad_q, HEAD_DIM, BLOCK_D)
    else:
        mask = rows < key_count
        start, end = _load_ranges(KeyTable, key_count, QueryTable, query_count, rows)
        if CAUSAL:
            start = tl.maximum(start, rows)
        first, last = _get_covering_range(start, end)
        k = load_head(K, rows, mask, kv_stride, head, HEAD_DIM, BLOCK_D)
        v = load_head(V, rows, mask, kv_stride, head, HEAD_DIM, BLOCK_D)
        grad_k, grad_v = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
        for block in range(first, last, BLOCK):
            queries = block + tl.arange(0, BLOCK)
            q, grad_output, delta, log_sum = _load_query_block(
                Q, Out, GradOut, LogSum, queries, queries < last, q_stride, query_count, head, HEADS, HEAD_DIM, BLOCK_D
            )
            visible = (queries[:, None] >= start[None, :]) & (queries[:, None] < end[None, :])
            scores = _compute_scores(q, k, scale, Bias, Buckets, max_distance, head, queries, rows, HEADS)
            weights, grad_scores = _compute_score_gradients(
                scores, v, grad_output, delta, log_sum, visible, Seed, site, head, queries, rows, key_count,
                DROPOUT, HEADS,
            )  # fmt: skip
            grad_v += multiply(tl.trans(weights), grad_output)
            grad_k += multiply(tl.trans(grad_scores * scale), q)
        store_head(GradK, rows, mask, kv_stride, head, grad_k, HEAD_DIM, BLOCK_D)
        store_head(GradV, rows, mask, kv_stride, head, grad_v, HEAD_DIM, BLOCK_D)


def _split_projections(queries: Tensor, keys: Tensor | None) -> tuple[Tensor, ...]:
    return queries.chunk(3, 1) if keys is None else (queries, *keys.chunk(2, 1))


def _get_constants(config: dict[str, int], q: Tensor, pattern: AttentionPattern, dropout: Dropout) -> dict[str, Any]:
    head = get_head_constants(pattern.width, pattern.heads)
    block = min(config["BLOCK"], _MAX_TILE_BYTES // (head["BLOCK_D"] * q.itemsize))
    warp_count = config["num_warps"] * q.itemsize // 2  # float32 needs more registers
    return config | head | {"BLOCK": block, "num_warps": warp_count, "CAUSAL": pattern.causal, "DROPOUT": dropout.rate}


def _add_bias_gradient(row_grads: Tensor, buckets: Tensor, out: Tensor) -> None:
    """`row_grads` is [queries, heads, distances]. A matmul sums each bucket's distances deterministically."""
    membership = torch.arange(len(out), device=out.device)[:, None] == buckets
    out.addmm_(membership.float(), row_grads.sum(0).t())


class PackedAttention(torch.autograd.Function):
    """The arguments are those of `Backend.attend`, and contiguous. `bias` only makes autograd call `backward`."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor | None,
        bias: Tensor | None,
        pattern: AttentionPattern,
        dropout: Dropout,
        writer: GradientWriter,
    ) -> Tensor:
        q, k, v = _split_projections(queries, keys)
        output, log_sum = q.new_empty(q.shape), q.new_empty(pattern.heads, len(q), dtype=torch.float32)
        ctx.pattern, ctx.dropout, ctx.writer = pattern, dropout, writer
        ctx.arguments = (
            *(pattern.queries.table, pattern.keys.table, dropout.seed, dropout.site),
            *(q.stride(0), k.stride(0), len(q), len(k), pattern.scale, *get_bias_arguments(pattern.scoring.bias)),
        )
        constants = _get_constants(FORWARD_CONFIG, q, pattern, dropout)
        grid = triton.cdiv(len(q), constants["BLOCK"]), pattern.heads
        launch(_attention_forward, grid, q, k, v, output, log_sum, *ctx.arguments, **constants)
        ctx.save_for_backward(queries, keys, output, log_sum)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, output, log_sum = ctx.saved_tensors
        gradients = torch.empty_like(queries), None if keys is None else torch.empty_like(keys)
        q, k, v = _split_projections(queries, keys)
        constants = _get_constants(BACKWARD_CONFIG, q, ctx.pattern, ctx.dropout)
        grid = triton.cdiv(max(len(q), len(k)), constants["BLOCK"]), ctx.pattern.heads, 2
        tensors = q, k, v, output, log_sum, grad_output.contiguous(), *_split_projections(*gradients)
        bias, row_grads = ctx.pattern.scoring.bias, None
        if ctx.needs_input_grad[2]:
            row_grads = log_sum.new_zeros(len(q), ctx.pattern.heads, len(bias.buckets))
        launch(_attention_backward, grid, *tensors, row_grads, *ctx.arguments, **constants)
        if row_grads is not None:
            ctx.writer.accumulate([bias.weight], len(bias.weight), partial(_add_bias_gradient, row_grads, bias.buckets))
        return *gradients, None, None, None, None
