"""Each operation as a plain torch formula. The tuned back ends inherit those that they have no kernel for."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fairseq.ops.backend import (
    SCALED_DOT_PRODUCT,
    AdamStep,
    AttentionPattern,
    Backend,
    Hidden,
    LowRank,
    PreparedWeights,
    Scoring,
    StepRunner,
)
from fairseq.ops.layout import KVCacheView
from fairseq.ops.norms import Norm
from fairseq.ops.packed_adapter import RowAdapters
from fairseq.ops.pages import release_pages
from fairseq.ops.parameters import ParameterBuffer
from fairseq.ops.reference import row_adapters
from fairseq.ops.reference.attention import attend
from fairseq.ops.reference.linear import LinearWeights, linear
from fairseq.ops.reference.loss import Losses, PrecomputedLoss, compute_losses_by_rows

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "swish": F.silu,
    "tanh": torch.tanh,
    "linear": lambda x: x,
}


class ReferenceBackend(Backend):
    name = "reference"
    parameters: ParameterBuffer | None = None

    def prepare_weights(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], merged: Sequence[LowRank] = (), is_wide: bool = False
    ) -> PreparedWeights:
        return LinearWeights(weights, biases, self.precision, merged)

    def linear(
        self, x: Tensor, weights: PreparedWeights, low_ranks: Sequence[LowRank] = (), relu: bool = False
    ) -> Tensor:
        return linear(x, weights, low_ranks, relu)

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        rows = F.embedding(ids, table)
        if torch.is_grad_enabled():  # otherwise training gradually pages in all of a memory-mapped table
            release_pages(table)
        return rows

    def activate(self, x: Tensor, name: str) -> Tensor:
        return _ACTIVATIONS[name](x)

    def activate_gated(self, x: Tensor, name: str) -> Tensor:
        inputs, gates = x.chunk(2, 1)
        return _ACTIVATIONS[name](inputs) * gates

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate) if rate else x

    def add(self, stream: Tensor | None, branch: Tensor, dropout: float = 0.0) -> Hidden:
        dropped = self.dropout(branch, dropout)
        total = dropped if stream is None else stream + dropped
        return Hidden(total, total)

    def norm(self, stream: Tensor, norm: Norm) -> Hidden:
        return Hidden(stream, self.add_norm(stream, None, norm).inputs)

    def add_norm(self, stream: Tensor, branch: Tensor | None, norm: Norm, dropout: float = 0.0) -> Hidden:
        normalized = norm(stream if branch is None else self.add(stream, branch, dropout).residual)
        return Hidden(normalized, normalized)

    def attend(self, queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> Tensor:
        return attend(queries, keys, pattern)

    def drop_layer(self, layer: Callable[[Hidden], Hidden], x: Hidden, rate: float) -> Hidden:
        return x if torch.rand(()) < rate else layer(x)

    def map_segments(
        self, function: Callable[[Tensor, Any], Tensor], stream: Tensor, segments: Sequence[tuple[Any, int]]
    ) -> Tensor:
        segment_rows = stream.split([row_count for _, row_count in segments])
        return torch.cat([function(rows, key) for rows, (key, _) in zip(segment_rows, segments, strict=True)])

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # Reentrant, because the autograd functions keep prepared operands, which non-reentrant mode would not free.
        return checkpoint(function, *inputs, use_reentrant=True)

    def compute_loss(
        self, hidden: Tensor, output: PreparedWeights, labels: Tensor, smoothing: float, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        compute = partial(self._compute_losses, hidden, output, labels, smoothing, scale, torch.is_grad_enabled())
        return PrecomputedLoss.apply(hidden, output.weights[0], scale, compute)

    def _compute_losses(
        self, hidden: Tensor, output: PreparedWeights, labels: Tensor, smoothing: float, scale: Tensor, needs_grad: bool
    ) -> Losses:
        return compute_losses_by_rows(hidden, output, labels, smoothing, scale, needs_grad)

    def add_row_low_ranks(self, output: Tensor, x: Tensor, adapters: RowAdapters, sites: range, relu: bool) -> Tensor:
        return row_adapters.add_low_ranks(output, x, adapters, sites, relu)

    def apply_row_bottlenecks(self, stream: Tensor, adapters: RowAdapters, site: int) -> Tensor:
        return row_adapters.apply_bottlenecks(stream, adapters, site)

    def attend_cached(
        self, projected: Tensor, cache: KVCacheView, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        width = projected.shape[1] // 3
        cache.keys.narrow(0, int(cache.new_entries.rows[0]), len(projected)).copy_(projected[:, width:])
        return attend(
            projected, cache.keys, AttentionPattern(cache.hypotheses, cache.ancestors, heads, width, scoring=scoring)
        )

    def compute_log_normalizers(self, logits: Tensor) -> Tensor:
        return logits.float().logsumexp(1)

    def find_top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, columns = logits.topk(count)
        return values.float(), columns

    def create_step_runner(self) -> StepRunner:
        return lambda function, inputs: function()

    def set_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def attach_parameters(self, buffer: ParameterBuffer, is_distributed: bool) -> None:
        self.parameters = buffer

    def zero_gradients(self, spans: Sequence[slice]) -> None:
        assert self.parameters
        for span in spans:
            self.parameters.gradients[span].zero_()

    def reduce_gradients(self, spans: Sequence[slice], all_reduce: Callable[[Tensor], None]) -> None:
        assert self.parameters
        for span in spans:
            all_reduce(self.parameters.gradients[span])

    def step_adam(self, span: slice, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None:
        assert self.parameters
        # The kernel behind torch.optim.AdamW(fused=True), whose class would take seconds to import.
        torch._fused_adamw_(
            [self.parameters.values[span]],
            [self.parameters.gradients[span]],
            [exp_avg],
            [exp_avg_sq],
            [],
            [torch.full((), float(step.step), device=self.device)],
            lr=step.learning_rate,
            beta1=step.betas[0],
            beta2=step.betas[1],
            weight_decay=step.weight_decay,
            eps=step.epsilon / math.sqrt(1 - step.betas[1] ** step.step),  # torch adds it after the bias correction
            amsgrad=False,
            maximize=False,
            grad_scale=step.gradient_divisor,
            found_inf=step.skip,
        )

    def get_capacities(self, *counts: int) -> tuple[int, ...]:
        return counts

    def run_graph[Result](self, key: Hashable, function: Callable[[], Result], inputs: Sequence[Tensor]) -> Result:
        return function()

    def suspend_graphs(self) -> AbstractContextManager[None]:
        return nullcontext()

    def release_memory(self) -> bool:
        had_workspaces = bool(self.workspaces)
        self.workspaces.clear()
        return had_workspaces
