"""What both attention kernels are built from: one head's rows, the position bias, and the online softmax."""

import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.backend import RelativeBias


def get_head_constants(width: int, heads: int) -> dict[str, int]:
    return {"HEADS": heads, "HEAD_DIM": width // heads, "BLOCK_D": max(16, triton.next_power_of_2(width // heads))}


@triton.jit
def load_head(pointer, rows, row_mask, stride, head, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)[None, :]
    offsets = rows[:, None].to(tl.int64) * stride + head * HEAD_DIM + columns
    return tl.load(pointer + offsets, row_mask[:, None] & (columns < HEAD_DIM), other=0.0)


@triton.jit
def store_head(pointer, rows, row_mask, stride, head, values, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)[None, :]
    offsets = rows[:, None].to(tl.int64) * stride + head * HEAD_DIM + columns
    tl.store(pointer + offsets, values, row_mask[:, None] & (columns < HEAD_DIM))


@triton.jit
def multiply(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")  # float32 operands must not round to TF32


def get_bias_arguments(bias: RelativeBias | None) -> tuple[Tensor | None, Tensor | None, int]:
    """Return `Bias`, `Buckets` and `max_distance` for `add_bias`."""
    return (None, None, 0) if bias is None else (bias.weight, bias.buckets, len(bias.buckets) // 2)


@triton.jit
def add_bias(scores, Bias, Buckets, max_distance, distances, head, HEADS: tl.constexpr):
    """`distances` are key positions minus query positions."""
    if Bias is not None:
        buckets = tl.load(Buckets + max_distance + tl.minimum(tl.maximum(distances, -max_distance), max_distance))
        scores += tl.load(Bias + buckets * HEADS + head)
    return scores


@triton.jit
def update_softmax(scores, visible, maximum, total):
    """One step of the online softmax: this block's weights, the factor for earlier blocks, and the new statistics."""
    scores = tl.where(visible, scores, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    weights = tl.exp(scores - new_maximum[:, None])
    factor = tl.exp(maximum - new_maximum)
    return weights, factor, new_maximum, total * factor + tl.sum(weights, 1)
