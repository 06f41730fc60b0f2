"""Label-smoothed cross-entropy with its output projection, in chunks of rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq.ops.parameters import get_gradient
from fairseq.ops.reference.linear import LinearWeights

# The number of logits in a chunk: small enough for a CPU's cache, or large enough to saturate a GPU.
_CPU_CHUNK_ELEMENTS = 1 << 23
_GPU_CHUNK_ELEMENTS = 1 << 27
# A chunk's row count is a multiple of this. With fewer, reading the weights would cost more than multiplying by them.
_CHUNK_ROW_MULTIPLE = 240

type Losses = tuple[Tensor, Tensor | None]  # [tokens, 2] losses, and the gradient of the decoder's states
type CrossEntropy = Callable[[Tensor, Tensor, float, Tensor], tuple[Tensor, Tensor]]


def get_smoothing_weights(smoothing: float, vocabulary_size: int) -> tuple[float, float]:
    """Return the weights of the label's term and of every entry's term. They sum to 1 - smoothing for the label."""
    uniform_weight = smoothing / (vocabulary_size - 1)
    return 1 - smoothing - uniform_weight, uniform_weight


def compute_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [tokens, 2] losses, and the gradient of the scaled loss with respect to `logits`."""
    target_weight, uniform_weight = get_smoothing_weights(smoothing, logits.shape[1])
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    nll_losses = -log_probabilities.gather(1, labels[:, None])  # [tokens, 1]
    smoothed_losses = target_weight * nll_losses - uniform_weight * log_probabilities.sum(1, keepdim=True)
    gradient = log_probabilities.exp_().scatter_add_(
        1, labels[:, None], torch.full_like(smoothed_losses, -target_weight)
    )
    return torch.cat([smoothed_losses, nll_losses], 1), gradient.sub_(uniform_weight).mul_(scale).to(logits.dtype)


def compute_losses_by_rows(
    hidden: Tensor,
    output: LinearWeights,
    labels: Tensor,
    smoothing: float,
    scale: Tensor,
    needs_grad: bool,
    cross_entropy: CrossEntropy = compute_cross_entropy,
) -> Losses:
    weight, matrix = output.weights[0], output.forward_matrix
    chunk_elements = _CPU_CHUNK_ELEMENTS if hidden.is_cpu else _GPU_CHUNK_ELEMENTS
    max_chunk_rows = _CHUNK_ROW_MULTIPLE * max(1, chunk_elements // len(weight) // _CHUNK_ROW_MULTIPLE)
    chunk_count = -(-len(hidden) // max_chunk_rows)
    bias_grad = next((get_gradient(bias) for bias in output.biases if needs_grad and bias.requires_grad), None)
    losses, hidden_grads = [], []
    for states, chunk_labels in zip(hidden.chunk(chunk_count), labels.chunk(chunk_count), strict=True):
        row_count = len(chunk_labels)
        states = matrix.prepare_input(states)  # may append padding rows
        chunk_labels = F.pad(chunk_labels, (0, len(states) - row_count))
        chunk_losses, gradient = cross_entropy(matrix.matmul(states), chunk_labels, smoothing, scale)
        gradient[row_count:] = 0
        losses.append(chunk_losses[:row_count])
        if needs_grad:
            hidden_grads.append(output.backward_matrix.matmul(gradient, dtype=torch.float32)[:row_count])
        if needs_grad and weight.requires_grad:
            output.prepare_matrix(states).accumulate_gradients(gradient, 0, get_gradient(weight), bias_grad)
    return torch.cat(losses), torch.cat(hidden_grads) if needs_grad else None


class PrecomputedLoss(torch.autograd.Function):
    """Attaches a precomputed gradient to autograd. `weight` is an input so that the loss requires grad if it does."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, scale: Tensor, compute_losses: Callable[[], Losses]
    ) -> tuple[Tensor, Tensor]:
        token_losses, ctx.hidden_grad = compute_losses()
        ctx.mark_non_differentiable(token_losses)
        ctx.set_materialize_grads(False)
        return token_losses[:, 0].sum() * scale, token_losses

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, ctx.hidden_grad = ctx.hidden_grad, None
        return hidden_grad, None, None, None
