"""The CUDA back end. Small models are bound by kernel launches, so whole passes are replayed as graphs."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fairseq.ops.backend import (
    SCALED_DOT_PRODUCT,
    AdamStep,
    AttentionPattern,
    Bottleneck,
    Hidden,
    LowRank,
    PreparedWeights,
    Scoring,
)
from fairseq.ops.beam_state import BeamState, SpecialColumns
from fairseq.ops.cuda import graphs
from fairseq.ops.cuda.gradients import GradientReducer, GradientWriter
from fairseq.ops.cuda.kernels import adam, beam_search, bottleneck
from fairseq.ops.cuda.kernels.attention import PackedAttention
from fairseq.ops.cuda.kernels.dropout import Dropout, draw_gate
from fairseq.ops.cuda.kernels.paged_attention import attend_paged
from fairseq.ops.cuda.kernels.row_adapters import add_updates
from fairseq.ops.cuda.linear import CastWeights, Embedding, Linear, compute_losses
from fairseq.ops.cuda.residual import Residual, ResidualConfig
from fairseq.ops.layout import PagedKVCache, PagedLayout
from fairseq.ops.norms import Norm
from fairseq.ops.packed_adapter import RowAdapters
from fairseq.ops.parameters import ParameterBuffer, get_padded_row_count
from fairseq.ops.reference.backend import ReferenceBackend
from fairseq.ops.reference.linear import concatenate, merge_weights
from fairseq.ops.reference.loss import PrecomputedLoss


class CudaBackend(ReferenceBackend):
    name = "cuda"
    searches_on_device = True

    def __init__(self, device: torch.device, precision: torch.dtype, for_training: bool = False) -> None:
        super().__init__(device, precision, for_training)
        self.is_asynchronous = True  # under the interpreter too, so that it takes the same paths
        self._graphs, self._writer = graphs.GraphCache(device), GradientWriter(device)
        self._seed, self._site = torch.zeros(1, dtype=torch.int64, device=device), 0
        self._cast_values: Tensor | None = None  # the attached parameters in `precision`, which Adam keeps current
        self._frozen_factors: dict[Tensor, CastWeights] = {}
        self._address_tables: dict[tuple[tuple[int, ...], ...], Tensor] = {}

    def prepare_weights(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], merged: Sequence[LowRank] = (), is_wide: bool = False
    ) -> PreparedWeights:
        output_count = sum(map(len, weights))
        row_count = get_padded_row_count(output_count)
        matrix = None if merged else self._get_cast_view(weights, row_count)
        if matrix is None:
            matrix = self._copy_padded(merge_weights(weights, merged), row_count)
        bias = self._get_cast_view(biases, row_count) if biases else None
        if biases and bias is None:
            bias = self._copy_padded(concatenate(biases), row_count)
        return CastWeights(weights, biases, matrix, bias, output_count)

    def _get_cast_view(self, parameters: Sequence[Tensor], row_count: int) -> Tensor | None:
        if self.parameters is None or self._cast_values is None:
            return None
        return self.parameters.get_joined_view(self._cast_values, parameters, row_count)

    def _copy_padded(self, values: Tensor, row_count: int) -> Tensor:
        if row_count == len(values):
            copy = values.to(self.precision)
        else:
            copy = values.new_zeros(row_count, *values.shape[1:], dtype=self.precision)
            copy[: len(values)] = values
        weakref.finalize(copy, self._graphs.invalidate)
        return copy

    def linear(
        self, x: Tensor, weights: PreparedWeights, low_ranks: Sequence[LowRank] = (), relu: bool = False
    ) -> Tensor:
        factors = [(self._prepare_factor(pair.down), self._prepare_factor(pair.up)) for pair in low_ranks]
        trainable = weights.trainable + [tensor for pair in factors for half in pair for tensor in half.trainable]
        scales = [low_rank.scale for low_rank in low_ranks]
        return Linear.apply(x.to(self.precision), weights, factors, scales, relu, self._writer, *trainable)

    def _prepare_factor(self, factor: Tensor) -> CastWeights:
        if factor.requires_grad:
            return self.prepare_weights([factor], [])
        if factor not in self._frozen_factors:
            self._frozen_factors[factor] = self.prepare_weights([factor], [])
        return self._frozen_factors[factor]

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        return Embedding.apply(ids, table, self._writer)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return self._apply_residual(None, x, None, rate, updates_stream=False, precision=x.dtype).inputs if rate else x

    def add(self, stream: Tensor | None, branch: Tensor, dropout: float = 0.0) -> Hidden:
        return self._apply_residual(stream, branch, None, dropout)

    def norm(self, stream: Tensor, norm: Norm) -> Hidden:
        return self._apply_residual(stream, None, norm, 0.0, updates_stream=False)

    def add_norm(self, stream: Tensor, branch: Tensor | None, norm: Norm, dropout: float = 0.0) -> Hidden:
        return self._apply_residual(stream, branch, norm, dropout)

    def _apply_residual(
        self,
        stream: Tensor | None,
        branch: Tensor | None,
        norm: Norm | None,
        rate: float,
        updates_stream: bool = True,
        precision: torch.dtype | None = None,
    ) -> Hidden:
        dropout, needs_grad = self._next_dropout(rate), torch.is_grad_enabled()
        config = ResidualConfig(norm, dropout, precision or self.precision, updates_stream, needs_grad, self._writer)
        trainable = [parameter for parameter in norm.parameters() if parameter.requires_grad] if norm else []
        tensors = (None if tensor is None else tensor.contiguous() for tensor in (stream, branch))
        output, inputs = Residual.apply(*tensors, config, *trainable)
        return Hidden(output, output if inputs is None else inputs)

    def _next_dropout(self, rate: float) -> Dropout:
        self._site = (self._site + (rate > 0)) % (1 << 30)
        return Dropout(float(rate), self._seed, self._site)

    def attend(self, queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> Tensor:
        keys = None if keys is None else keys.contiguous()
        dropout, bias = self._next_dropout(pattern.dropout), pattern.scoring.bias
        return PackedAttention.apply(queries.contiguous(), keys, bias and bias.weight, pattern, dropout, self._writer)

    def drop_layer(self, layer: Callable[[Hidden], Hidden], x: Hidden, rate: float) -> Hidden:
        """A graph cannot branch, so the layer always runs, and its result may be discarded."""
        gate = draw_gate(self._next_dropout(rate))
        stream = torch.where(gate, layer(x).residual, x.residual)
        return Hidden(stream, stream)

    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        first_site = self._site

        def run_from_first_site(*tensors: Tensor) -> Tensor:
            self._site = first_site
            return function(*tensors)

        return checkpoint(run_from_first_site, *inputs, use_reentrant=True, preserve_rng_state=False)

    def compute_loss(
        self, hidden: Tensor, output: PreparedWeights, labels: Tensor, smoothing: float, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(self.precision)
        arguments = hidden, output, labels, smoothing, scale, torch.is_grad_enabled(), self._writer
        return PrecomputedLoss.apply(hidden, output.weights[0], scale, partial(compute_losses, *arguments))

    def add_row_low_ranks(self, output: Tensor, x: Tensor, adapters: RowAdapters, sites: range, relu: bool) -> Tensor:
        output, x, (depth, rank, _) = output.contiguous(), x.contiguous(), adapters.capacity
        for level, addresses in enumerate(adapters.table.unbind(1), 1):
            output = add_updates(output, x, addresses, sites, rank, self.precision, False, relu and level == depth)
        return output

    def apply_row_bottlenecks(self, stream: Tensor, adapters: RowAdapters, site: int) -> Tensor:
        stream, sites, size = stream.contiguous(), range(site, site + 1), adapters.capacity.bottleneck_size
        for addresses in adapters.table.unbind(1):
            stream = add_updates(stream, stream, addresses, sites, size, self.precision, is_bottleneck=True)
        return stream

    def attend_paged(
        self, queries: Tensor, keys: Tensor, layout: PagedLayout, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        return attend_paged(queries, keys, layout, heads, scoring, is_self_attention=False)

    def attend_paged_cache(
        self, projected: Tensor, cache: PagedKVCache, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        return attend_paged(projected, cache.keys, cache.layout, heads, scoring, is_self_attention=True)

    def apply_bottlenecks(self, x: Hidden, routes: Sequence[Sequence[Bottleneck]], route_index: Tensor) -> Hidden:
        for adapters in zip_longest(*routes):
            entries = tuple(map(bottleneck.get_table_entry, adapters))
            if entries not in self._address_tables:  # in the eager run, since a capture cannot upload
                self._address_tables[entries] = torch.tensor(entries, device=self.device)
            stream = torch.empty_like(x.residual)
            output = Hidden(
                stream, stream if self.precision == stream.dtype else torch.empty_like(stream, dtype=self.precision)
            )
            epsilon = next((adapter.norm.eps for adapter in adapters if adapter and adapter.norm), 1.0)
            sizes = [entry[0] for entry in entries]
            bottleneck.apply_bottlenecks(x.residual, output, route_index, self._address_tables[entries], sizes, epsilon)
            x = output
        return x

    def advance_beams(self, logits: Tensor, state: BeamState, slots: Tensor, specials: SpecialColumns) -> None:
        beam_search.advance_beams(logits, state, slots, specials)

    def set_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self._seed.fill_(seed)

    def attach_parameters(self, buffer: ParameterBuffer, is_distributed: bool) -> None:
        super().attach_parameters(buffer, is_distributed)
        self._writer.buffer, self._cast_values = buffer, buffer.values.to(self.precision)
        if is_distributed and self.device.type == "cuda":
            self._writer.reducer = GradientReducer(buffer)

    def zero_gradients(self, spans: Sequence[slice]) -> None:
        super().zero_gradients(spans)
        if self._writer.reducer:
            self._writer.reducer.recorded_buckets = frozenset()

    def reduce_gradients(self, spans: Sequence[slice], all_reduce: Callable[[Tensor], None]) -> None:
        if self._writer.reducer:
            self._writer.reducer.reduce(spans, all_reduce)
        else:
            super().reduce_gradients(spans, all_reduce)

    def step_adam(self, span: slice, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None:
        assert self.parameters and self._cast_values is not None
        cast = None if self.precision == torch.float32 else self._cast_values[span]
        adam.step_adam(self.parameters.values[span], self.parameters.gradients[span], exp_avg, exp_avg_sq, cast, step)

    def get_capacities(self, *counts: int) -> tuple[int, ...]:
        return graphs.get_capacities(counts)

    def run_graph[Result](self, key: Hashable, function: Callable[[], Result], inputs: Sequence[Tensor]) -> Result:
        def run_function() -> Result:
            self._site = 0
            # The backward pass stays on this thread, whose current device and capture mode are set.
            with torch.autograd.set_multithreading_enabled(False), self._writer.defer_writes():
                return function()

        reducer = self._writer.reducer
        if reducer is None or not torch.is_grad_enabled():
            return self._graphs.run(key, run_function, inputs)
        reducer.recorded_buckets = frozenset()
        result, reducer.recorded_buckets = self._graphs.run(
            key, partial(reducer.record_events, (key, *(tensor.shape for tensor in inputs)), run_function), inputs
        )
        return result

    def suspend_graphs(self) -> AbstractContextManager[None]:
        return self._graphs.suspend()

    def release_memory(self) -> bool:
        return super().release_memory() | self._graphs.release()
