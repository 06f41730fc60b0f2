"""Linear layers, LoRA, embeddings and the output layer's loss, with gradients that go to a `GradientWriter`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq.ops.cuda.gradients import GradientWriter
from fairseq.ops.cuda.kernels.column_sum import add_column_sums
from fairseq.ops.cuda.kernels.cross_entropy import compute_cross_entropy_
from fairseq.ops.low_rank import add_low_rank_update, add_up_gradient, add_weight_gradient, compute_latent_gradient
from fairseq.ops.reference.loss import Losses

_LOGIT_CHUNK_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class CastWeights:
    """Concatenated parameters in the precision of the multiplications, with `get_padded_row_count` rows."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    matrix: Tensor
    bias: Tensor | None
    output_count: int  # without the padding

    @property
    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in (*self.weights, *self.biases) if parameter.requires_grad]

    @property
    def unpadded(self) -> Tensor:
        return self.matrix[: self.output_count]

    def project(self, x: Tensor, relu: bool = False) -> Tensor:
        """[tokens, padded outputs]"""
        if relu and self.bias is not None:
            return torch._addmm_activation(self.bias, x, self.matrix.t())  # in cuBLAS's epilogue
        output = F.linear(x, self.matrix, self.bias)
        return output.relu_() if relu else output

    def accumulate_gradients(self, writer: GradientWriter, x: Tensor, grad: Tensor) -> None:
        """`grad` is that of `project(x)`, with or without the padding columns."""
        if any(weight.requires_grad for weight in self.weights):
            writer.accumulate(self.weights, grad.shape[1], partial(add_weight_gradient, x, grad))
        if any(bias.requires_grad for bias in self.biases):
            writer.accumulate(self.biases, grad.shape[1], partial(add_column_sums, matrix=grad))


class Linear(torch.autograd.Function):
    """x @ W.T + b, plus scale * x @ down.T @ up.T for each of `low_ranks` and `scales`. up is block diagonal.

    `parameters` are the trainable ones. They only make autograd call `backward`, which returns no gradient for them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: CastWeights,
        low_ranks: Sequence[tuple[CastWeights, CastWeights]],
        scales: Sequence[float],
        relu: bool,
        writer: GradientWriter,
        *parameters: Tensor,
    ) -> Tensor:
        output = weights.project(x, relu and not low_ranks)
        if output.shape[1] != weights.output_count:
            output = output[:, : weights.output_count]
        latents = [
            add_low_rank_update(output, x, down.unpadded, up.unpadded, scale)
            for (down, up), scale in zip(low_ranks, scales, strict=True)
        ]
        if relu and low_ranks:
            output.relu_()
        ctx.arguments = weights, low_ranks, scales, writer
        ctx.save_for_backward(x if parameters else None, output if relu else None, *latents)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights, low_ranks, scales, writer), (x, activated, *latents) = ctx.arguments, ctx.saved_tensors
        grad = grad.contiguous() if activated is None else torch.ops.aten.threshold_backward(grad, activated, 0)
        weights.accumulate_gradients(writer, x, grad)
        x_grad = grad @ weights.unpadded if ctx.needs_input_grad[0] else None
        for (down, up), scale, hidden in zip(low_ranks, scales, latents, strict=True):
            hidden_grad = compute_latent_gradient(grad, hidden, up.unpadded, scale)
            if up.trainable:
                writer.accumulate(up.weights, up.output_count, partial(add_up_gradient, hidden, grad))
            down.accumulate_gradients(writer, x, hidden_grad)
            if x_grad is not None:
                x_grad.addmm_(hidden_grad, down.unpadded)
        return x_grad, *[None] * (len(ctx.needs_input_grad) - 1)


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, writer: GradientWriter) -> Tensor:
        ctx.arguments = ids, table, writer
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ids, table, writer = ctx.arguments
        writer.accumulate([table], len(table), partial(_add_embedding_gradient, ids, grad))
        return None, None, None


def _add_embedding_gradient(ids: Tensor, grad: Tensor, out: Tensor) -> None:
    """In deterministic mode, because torch otherwise sums the rows of a small table with atomics."""
    mode, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True)  # the public setter imports the compiler, which takes seconds
    try:
        gradient = torch.ops.aten.embedding_dense_backward(grad, ids, len(out), -1, False)
    finally:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)
    out.add_(gradient)


def compute_losses(
    hidden: Tensor,
    output: CastWeights,
    labels: Tensor,
    smoothing: float,
    scale: Tensor,
    needs_grad: bool,
    writer: GradientWriter,
) -> Losses:
    losses, hidden_grad = hidden.new_empty(len(hidden), 2, dtype=torch.float32), torch.empty_like(hidden)
    chunk_count = -(-len(hidden) * len(output.matrix) * hidden.itemsize // _LOGIT_CHUNK_BYTES)
    chunk_size = -(-len(hidden) // (16 * chunk_count)) * 16
    for rows in (slice(start, start + chunk_size) for start in range(0, len(hidden), chunk_size)):
        writer.join()  # frees the previous chunk's logits
        logits = output.project(hidden[rows])
        compute_cross_entropy_(logits, labels[rows], losses[rows], output.output_count, smoothing, scale, needs_grad)
        if needs_grad:
            output.accumulate_gradients(writer, hidden[rows], logits)
            torch.mm(logits, output.matrix, out=hidden_grad[rows])
        del logits
    return losses, hidden_grad if needs_grad else None
