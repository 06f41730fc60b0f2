"""The CPU back end. Its kernels need widths that are multiples of 16; other widths use the reference formulas."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq.ops.backend import (
    SCALED_DOT_PRODUCT,
    AttentionPattern,
    Hidden,
    LowRank,
    PreparedWeights,
    Scoring,
    StepRunner,
)
from fairseq.ops.cpu import activation, attention, loss, residual
from fairseq.ops.cpu.kernels import row_adapters, softmax
from fairseq.ops.cpu.kernels.attention import copy_keys
from fairseq.ops.cpu.kernels.launch import can_use_kernels, record_calls, to_array
from fairseq.ops.cpu.matmul import get_output_dtype
from fairseq.ops.cpu.replay import Replay, record_segments
from fairseq.ops.cpu.weights import LowMemoryWeights, PackedWeights, QuantizedWeights
from fairseq.ops.layout import KVCacheView
from fairseq.ops.norms import Norm
from fairseq.ops.packed_adapter import RowAdapters
from fairseq.ops.pages import is_mapped
from fairseq.ops.parameters import get_gradient
from fairseq.ops.reference.backend import ReferenceBackend
from fairseq.ops.reference.loss import Losses, compute_losses_by_rows


class CpuBackend(ReferenceBackend):
    name = "cpu"

    def __init__(self, device: torch.device, precision: torch.dtype, for_training: bool = False) -> None:
        super().__init__(device, precision, for_training)
        self.activation_dtype = get_output_dtype(precision)
        self._weight_type = to_array(torch.empty(0, dtype=self.activation_dtype))  # of packed adapters

    def prepare_weights(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], merged: Sequence[LowRank] = (), is_wide: bool = False
    ) -> PreparedWeights:
        if is_wide and self.precision == torch.int8:
            return QuantizedWeights(weights, biases, self.precision, merged)
        use_low_memory = self.for_training and not merged and all(map(is_mapped, weights))
        return (LowMemoryWeights if use_low_memory else PackedWeights)(weights, biases, self.precision, merged)

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        return _Embedding.apply(ids, table) if table.requires_grad else super().embed(ids, table)

    def activate(self, x: Tensor, name: str) -> Tensor:
        if name in activation.KINDS and can_use_kernels(x, x.shape[1]):
            return activation.activate(x, name, x.shape[1], x.dtype)
        return super().activate(x, name)

    def activate_gated(self, x: Tensor, name: str) -> Tensor:
        # A product of two activations may exceed the range of float16, which int8 stores them in.
        width, dtype = x.shape[1] // 2, torch.float32 if self.precision == torch.int8 else x.dtype
        if name in activation.KINDS and can_use_kernels(x, width):
            return activation.activate(x, name, width, dtype)
        return super().activate_gated(x.to(dtype), name)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if rate and can_use_kernels(x, x.shape[1]):
            return residual.add_dropout(None, x, rate)
        return super().dropout(x, rate)

    def add(self, stream: Tensor | None, branch: Tensor, dropout: float = 0.0) -> Hidden:
        if stream is None or not can_use_kernels(branch, branch.shape[1]):
            return super().add(stream, branch, dropout)
        total = residual.add_dropout(stream, branch, dropout)
        return Hidden(total, total)

    def add_norm(self, stream: Tensor, branch: Tensor | None, norm: Norm, dropout: float = 0.0) -> Hidden:
        if not can_use_kernels(stream if branch is None else branch, stream.shape[1]):
            return super().add_norm(stream, branch, norm, dropout)
        normalized = residual.add_norm(stream, branch, norm, dropout)
        return Hidden(normalized, normalized)

    def attend(self, queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> Tensor:
        if not can_use_kernels(queries, pattern.width // pattern.heads):
            return super().attend(queries, keys, pattern)
        return attention.attend(queries, keys, pattern)

    def map_segments(
        self, function: Callable[[Tensor, Any], Tensor], stream: Tensor, segments: Sequence[tuple[Any, int]]
    ) -> Tensor:
        with record_calls():  # excludes the inner calls from the recording, because their sizes change at each step
            output = super().map_segments(function, stream, segments)
        record_segments(function, output, stream, segments)
        return output

    def _compute_losses(
        self, hidden: Tensor, output: PreparedWeights, labels: Tensor, smoothing: float, scale: Tensor, needs_grad: bool
    ) -> Losses:
        arguments = hidden, output, labels, smoothing, scale, needs_grad
        if isinstance(output, LowMemoryWeights) and self.precision != torch.float16:  # float16 sums could overflow
            return loss.compute_losses_by_columns(*arguments)
        if can_use_kernels(hidden.new_empty(0, dtype=self.activation_dtype)):
            return compute_losses_by_rows(*arguments, loss.compute_cross_entropy)
        return super()._compute_losses(*arguments)

    def add_row_low_ranks(self, output: Tensor, x: Tensor, adapters: RowAdapters, sites: range, relu: bool) -> Tensor:
        if not can_use_kernels(output):
            return super().add_row_low_ranks(output, x, adapters, sites, relu)
        output, constants = output.contiguous(), (sites.start, len(sites), adapters.capacity.rank, relu)
        row_adapters.add_low_ranks(output, x.contiguous(), adapters.table, self._weight_type, *constants)
        return output

    def apply_row_bottlenecks(self, stream: Tensor, adapters: RowAdapters, site: int) -> Tensor:
        if not can_use_kernels(stream.new_empty(0, dtype=self.activation_dtype)):
            return super().apply_row_bottlenecks(stream, adapters, site)
        output, max_size = stream.new_empty(stream.shape), adapters.capacity.bottleneck_size
        row_adapters.apply_bottlenecks(output, stream.contiguous(), adapters.table, self._weight_type, site, max_size)
        return output

    def attend_cached(
        self, projected: Tensor, cache: KVCacheView, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        width = projected.shape[1] // 3
        if not can_use_kernels(projected, width // heads):
            return super().attend_cached(projected, cache, heads, scoring)
        copy_keys(cache.keys, projected, cache.new_entries.spans)
        pattern = AttentionPattern(cache.hypotheses, cache.ancestors, heads, width, scoring=scoring)
        return attention.attend(projected, cache.keys, pattern)

    def compute_log_normalizers(self, logits: Tensor) -> Tensor:
        if not can_use_kernels(logits):
            return super().compute_log_normalizers(logits)
        normalizers = torch.empty(len(logits))
        softmax.compute_log_normalizers(normalizers, logits)
        return normalizers

    def find_top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if not can_use_kernels(logits):
            return super().find_top_k(logits, count)
        values = torch.full((len(logits), count), -torch.inf)
        columns = torch.zeros(len(logits), count, dtype=torch.int64)
        softmax.find_top_k(values, columns, logits)
        return values, columns

    def create_step_runner(self) -> StepRunner:
        return Replay()


class _Embedding(torch.autograd.Function):
    """Adds to the table's gradient in place, whereas torch would allocate a dense gradient."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> Tensor:
        ctx.ids, ctx.table = ids, table
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        get_gradient(ctx.table).index_add_(0, ctx.ids, grad.float())
        return None, None
