"""Label-smoothed cross-entropy, which leaves its gradient in the logits."""

import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.cuda.kernels.launch import launch
from fairseq.ops.reference.loss import get_smoothing_weights

_MAX_BLOCK = 4096


@triton.jit
def _cross_entropy(
    Logits, Labels, Losses, Scale, stride, vocabulary_size, confidence, uniform,
    NEEDS_GRAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    logits, label = Logits + row.to(tl.int64) * stride, tl.load(Labels + row)
    label_logit = tl.load(logits + tl.maximum(label, 0)).to(tl.float32)
    maximum, total, logit_sums = -1e30, 0.0, tl.zeros([BLOCK], tl.float32)
    for block in range(0, vocabulary_size, BLOCK):
        columns = block + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < stride, other=0.0).to(tl.float32)
        logit_sums += tl.where(columns < vocabulary_size, values, 0.0)
        values = tl.where(columns < vocabulary_size, values, -1e30)
        new_maximum = tl.maximum(maximum, tl.max(values, 0))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(values - new_maximum), 0)
        maximum = new_maximum
    log_sum = maximum + tl.log(total)
    likelihood_loss = log_sum - label_logit
    loss = confidence * likelihood_loss + uniform * (vocabulary_size * log_sum - tl.sum(logit_sums, 0))
    tl.store(Losses + 2 * row, tl.where(label >= 0, loss, 0.0))
    tl.store(Losses + 2 * row + 1, tl.where(label >= 0, likelihood_loss, 0.0))
    if NEEDS_GRAD:
        scale = tl.load(Scale)
        tl.debug_barrier()  # every thread has read the logits before any overwrites them
        for block in range(0, stride, BLOCK):
            columns = block + tl.arange(0, BLOCK)
            values = tl.load(logits + columns, columns < stride, other=0.0).to(tl.float32)
            gradient = (tl.exp(values - log_sum) - uniform - tl.where(columns == label, confidence, 0.0)) * scale
            gradient = tl.where((label >= 0) & (columns < vocabulary_size), gradient, 0.0)
            tl.store(logits + columns, gradient, columns < stride)


def compute_cross_entropy_(
    logits: Tensor,
    labels: Tensor,
    losses: Tensor,
    vocabulary_size: int,
    smoothing: float,
    scale: Tensor,
    needs_grad: bool,
) -> None:
    """Fill `losses`, [rows, 2]. Columns from `vocabulary_size` on, and rows with a negative label, are padding."""
    block = min(triton.next_power_of_2(logits.shape[1]), _MAX_BLOCK)
    arguments = labels, losses, scale, logits.shape[1], vocabulary_size
    weights = get_smoothing_weights(smoothing, vocabulary_size)
    launch(
        _cross_entropy, (len(logits),), logits, *arguments, *weights, NEEDS_GRAD=needs_grad, BLOCK=block, num_warps=8
    )
