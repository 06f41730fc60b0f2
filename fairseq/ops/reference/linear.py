"""Linear layers in the run's precision, from float32 master weights. The CPU back end shares this autograd code."""

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fairseq.ops.backend import LowRank
from fairseq.ops.low_rank import add_low_rank_update, add_up_gradient, add_weight_gradient, compute_latent_gradient
from fairseq.ops.pages import release_pages
from fairseq.ops.parameters import get_gradient
from fairseq.ops.reference.matmul import PlainMatrix, truncate_rows


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach() for tensor in tensors]) if len(tensors) > 1 else tensors[0].detach()


def merge_weights(weights: Sequence[Tensor], low_ranks: Sequence[LowRank]) -> Tensor:
    """[outputs, inputs] in float32: the concatenated weights plus each scale * up @ down."""
    matrix = concatenate(weights)
    for factors in low_ranks:
        up = _build_block_diagonal(factors.up.detach(), len(weights))
        matrix = matrix.addmm(up, factors.down.detach(), alpha=factors.scale)
    return matrix


def _build_block_diagonal(up: Tensor, block_count: int) -> Tensor:
    return torch.block_diag(*up.chunk(block_count)) if block_count > 1 else up


class LinearWeights:
    """The weights of one or more linear layers with the same input, concatenated and cast. They are never saved."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        precision: torch.dtype,
        merged: Sequence[LowRank] = (),
    ) -> None:
        self.weights, self.biases, self.precision, self._merged = weights, biases, precision, merged

    def prepare_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> Any:
        """`matrix` as the right operand of multiplications, with the methods of `PlainMatrix`."""
        return PlainMatrix(matrix.detach(), self.precision, bias)

    @cached_property
    def forward_matrix(self) -> Any:
        """The matrix that maps inputs to outputs."""
        bias = concatenate(self.biases) if self.biases else None
        return self._prepare_and_release(merge_weights(self.weights, self._merged).t(), bias)

    @cached_property
    def backward_matrix(self) -> Any:
        """The matrix that maps the outputs' gradient to the inputs' gradient."""
        return self.forward_matrix.get_transposed() or self._prepare_and_release(
            merge_weights(self.weights, self._merged), None
        )

    def _prepare_and_release(self, matrix: Tensor, bias: Tensor | None) -> Any:
        prepared = self.prepare_matrix(matrix, bias)
        for weight in self.weights:
            release_pages(weight)
        return prepared


def linear(x: Tensor, weights: LinearWeights, low_ranks: Sequence[LowRank], relu: bool) -> Tensor:
    if not (low_ranks or torch.is_grad_enabled()):
        return weights.forward_matrix.matmul(x, relu)
    factors = (factor for low_rank in low_ranks for factor in (low_rank.down, low_rank.up))
    return _Linear.apply(x, weights, low_ranks, relu, *weights.weights, *weights.biases, *factors)


class _Linear(torch.autograd.Function):
    """`parameters` only make autograd call `backward`, which adds to their gradients directly."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: LinearWeights, low_ranks: Sequence[LowRank], relu: bool, *parameters: Tensor
    ) -> Tensor:
        ctx.weights, ctx.low_ranks, ctx.x_dtype, row_count = weights, low_ranks, x.dtype, len(x)
        inputs = (matrix := weights.forward_matrix).prepare_input(x)
        # A frozen layer has no weight gradient, so it need not keep its input.
        is_trainable = any(parameter.requires_grad for parameter in (*weights.weights, *weights.biases))
        ctx.inputs = weights.prepare_matrix(inputs) if is_trainable else None
        output = truncate_rows(matrix.matmul(inputs, relu and not low_ranks), row_count)
        latents = []
        for low_rank in low_ranks:
            x, down, up = (tensor.to(output.dtype) for tensor in (x, low_rank.down, low_rank.up))
            latents.append(add_low_rank_update(output, x, down, up, low_rank.scale))
        if relu and low_ranks:
            output.relu_()
        ctx.save_for_backward(x if low_ranks else None, output if relu else None, *latents)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, activated, *latents), weights, inputs = ctx.saved_tensors, ctx.weights, ctx.inputs
        ctx.inputs = ctx.weights = None  # the graph outlives this step
        if activated is not None:
            grad = torch.ops.aten.threshold_backward(grad, activated, 0)
        prepared_grad, x_grad = inputs.prepare_input(grad) if inputs else grad, None
        if ctx.needs_input_grad[0]:
            x_grad = truncate_rows(weights.backward_matrix.matmul(prepared_grad, dtype=ctx.x_dtype), len(grad))
        if inputs:
            start = 0
            for weight, bias in zip_longest(weights.weights, weights.biases):
                inputs.accumulate_gradients(
                    prepared_grad, start, get_gradient(weight), None if bias is None else get_gradient(bias)
                )
                start += len(weight)
        for low_rank, low_rank_latents in zip(ctx.low_ranks, latents, strict=True):
            _backpropagate_low_rank(low_rank, x, low_rank_latents, grad, x_grad)
        return x_grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _backpropagate_low_rank(low_rank: LowRank, x: Tensor, latents: Tensor, grad: Tensor, x_grad: Tensor | None) -> None:
    """Add to the gradients of the factors, and to `x_grad`."""
    latent_grad = compute_latent_gradient(grad, latents, low_rank.up.to(grad.dtype), low_rank.scale)
    if low_rank.up.requires_grad:
        add_up_gradient(latents, grad, get_gradient(low_rank.up))
        add_weight_gradient(x, latent_grad, get_gradient(low_rank.down))
    if x_grad is not None:
        x_grad.addmm_(latent_grad.to(x_grad.dtype), low_rank.down.to(x_grad.dtype))
