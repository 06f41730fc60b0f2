"""Label-smoothed cross-entropy through the CPU kernels."""

import torch
from torch import Tensor

from fairseq.ops.cpu.kernels import softmax as kernels
from fairseq.ops.cpu.weights import BLOCK_ROWS, LowMemoryWeights
from fairseq.ops.reference.loss import Losses, get_smoothing_weights


def compute_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [tokens, 2] losses, and the gradient of the scaled loss, which overwrites `logits`."""
    losses = torch.empty(len(logits), 2)
    kernels.compute_smoothed_loss(
        losses, logits, labels, *get_smoothing_weights(smoothing, logits.shape[1]), float(scale)
    )
    return losses, logits


def compute_losses_by_columns(
    hidden: Tensor, output: LowMemoryWeights, labels: Tensor, smoothing: float, scale: Tensor, needs_grad: bool
) -> Losses:
    """Compute the losses one block of the vocabulary at a time, so that a frozen output layer is read only once.

    The gradient is the mean of the layer's rows under the softmax, minus their mean under the smoothed label. The first
    is accumulated as in online softmax, relative to the running maximum.
    """
    matrix = output.matrix  # [vocabulary, width]
    states = hidden.to(output.precision)  # [tokens, width]
    statistics = torch.empty(len(hidden), 4)  # of one block: maximum logit, and then the columns of `totals`
    maxima = torch.full((len(hidden), 1), -torch.inf)
    totals = torch.zeros(len(hidden), 3)  # sum of exponentials, sum of logits, label's logit
    weighted_rows = (
        torch.zeros(hidden.shape) if needs_grad else None
    )  # the rows of `matrix`, weighted by the exponentials
    for start in range(0, len(matrix), BLOCK_ROWS):
        columns = slice(start, start + BLOCK_ROWS)
        logits = output.prepare_forward(columns).matmul(states)  # [tokens, BLOCK_ROWS]
        kernels.compute_partial_softmax(statistics, logits, labels - start)
        previous_maxima, maxima = maxima, maxima.maximum(statistics[:, :1])
        previous_factor, block_factor = (previous_maxima - maxima).exp_(), (statistics[:, :1] - maxima).exp_()
        totals[:, :1].mul_(previous_factor).addcmul_(statistics[:, 1:2], block_factor)
        totals[:, 1:] += statistics[:, 2:]
        if weighted_rows is not None:
            block_weighted_rows = output.prepare_backward(columns).matmul(logits, dtype=torch.float32)
            weighted_rows.mul_(previous_factor).addcmul_(block_weighted_rows, block_factor)
    exp_sums, logit_sums, label_logits = totals.split(1, 1)
    target_weight, uniform_weight = get_smoothing_weights(smoothing, len(matrix))
    normalizers = maxima + exp_sums.log()
    nll_losses = normalizers - label_logits
    smoothed_losses = target_weight * nll_losses + uniform_weight * (len(matrix) * normalizers - logit_sums)
    losses = torch.cat([smoothed_losses, nll_losses], 1)
    if weighted_rows is None:
        return losses, None
    hidden_grad = (
        weighted_rows / exp_sums - target_weight * matrix[labels].float() - uniform_weight * output.sum_of_rows
    )
    return losses, scale * hidden_grad
