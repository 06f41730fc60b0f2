"""The two graphs of search on the device: encoding new sentences, and one step for all slots."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from torch import Tensor

from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.generation.device_search.cache import SearchCache
from fairseq.models.batch import PackedTokens
from fairseq.models.stacks import TransformerDecoder
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.multihead_attention import EncoderKV
from fairseq.ops.beam_state import Counter, SpecialColumns
from fairseq.ops.layout import PagedKVCache, PagedLayout, round_up_capacity
from fairseq.ops.packed_adapter import NO_CAPACITY, RowAdapters
from fairseq.ops.transfer import to_device
from fairseq.text.dictionary import SpecialIds
from fairseq.utils.ragged import Ragged, compute_positions


def get_group_key(model: TranslationModel, lang_pair: RoutedPair, shortlist: np.ndarray | None) -> Hashable:
    """Directions with the same key can be decoded in one step. A plug-in or a large bottleneck needs its own group."""
    names = lang_pair.adapters[1]
    is_indexable = all(layer.adapters.is_indexable(names) for layer in model.get_decoder(lang_pair).layers)
    return model.get_batch_key(lang_pair), None if is_indexable else names, shortlist is None or shortlist.tobytes()


class DecoderGroup:
    """Directions that share a decoder, an output layer and LoRA. Bottlenecks and packed adapters may differ by row."""

    def __init__(
        self, model: TranslationModel, lang_pair: RoutedPair, specials: SpecialIds, shortlist: np.ndarray | None
    ) -> None:
        self._model, self._shortlist = model, shortlist
        self._lang_pair = replace(lang_pair, packed_adapters=((), ()))
        self._capacities = [NO_CAPACITY] * 2  # of the packed adapters that each side has had, which graphs depend on
        self._decoder = cast(TransformerDecoder, model.get_decoder(lang_pair))
        output = self._decoder.get_output_projection(lang_pair)
        self._output = output if shortlist is None else output.select_outputs(shortlist)
        self._device_shortlist = None if shortlist is None else to_device(shortlist, model.device)
        self._specials = SpecialColumns(*self.to_columns(np.array([specials.pad, specials.eos, specials.unk])).tolist())
        self._routes: dict[Hashable, int] = {}
        self._segments: tuple[AdapterSegment, ...] = ()

    @property
    def route_count(self) -> int:
        return len(self._routes)

    def add_route(self, lang_pair: RoutedPair) -> int:
        """Return the index of the direction's decoder adapters."""
        index = self._routes.setdefault(self._model.get_route_key(lang_pair, 1), len(self._routes))
        if index == len(self._segments):
            self._segments += (AdapterSegment(lang_pair.adapters[1]),)
        return index

    def get_row_bytes(self) -> int:
        """An estimate of the activations that one hypothesis needs in a step."""
        shape, itemsize = self._decoder.shape, self._model.backend.precision.itemsize
        return (len(self._output.weight) + 2 * shape.ffn_width) * itemsize + 32 * shape.width

    def get_source_token_bytes(self) -> int:
        """An estimate of one source token's activations, with its keys and values for all decoder layers."""
        shape, itemsize = self._model.get_encoder(self._lang_pair).shape, self._model.backend.precision.itemsize
        return (
            2 * (len(self._decoder.layers) * self._decoder.shape.width + shape.ffn_width) * itemsize + 32 * shape.width
        )

    def to_columns(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._shortlist is None else self._shortlist.searchsorted(ids)

    def to_ids(self, columns: np.ndarray) -> np.ndarray:
        """Entries past a hypothesis's end may hold another group's columns."""
        return columns.astype(np.int64) if self._shortlist is None else self._shortlist.take(columns, mode="clip")

    def encode(
        self, cache: SearchCache, slots: np.ndarray, sources: Sequence[np.ndarray], lang_pairs: Sequence[RoutedPair]
    ) -> None:
        """Write each decoder layer's keys and values of `sources` to their slots' pages. They share a route key."""
        model, sentences = self._model, Ragged.from_arrays(sources)
        (capacity,) = model.backend.get_capacities(round_up_capacity(len(sentences.tokens), 2))
        source = PackedTokens.from_ragged(sentences, model.device, capacity)
        pool_rows = cache.get_pool_rows(slots.repeat(sentences.lengths), compute_positions(sentences.lengths))
        rows = to_device(pool_rows, model.device, capacity)
        lang_pair = replace(lang_pairs[0], packed_adapters=((), ()))
        encoder_adapters, decoder_adapters = (
            self._create_row_adapters(side, lang_pairs, sentences.lengths, capacity) for side in (0, 1)
        )

        def write_keys() -> None:
            encoded = model.get_encoder(lang_pair)(source, lang_pair=lang_pair, row_adapters=encoder_adapters)
            encoder_kv = self._decoder.compute_encoder_kv(
                encoded, source.layout, lang_pair=lang_pair, row_adapters=decoder_adapters
            )
            for pool, layer_kv in zip(cache.pool.unbind(), encoder_kv, strict=True):
                pool.index_copy_(0, rows, layer_kv.keys)

        key = cache.version, model.get_route_key(lang_pair, 0), model.get_batch_key(lang_pair), *self._capacities
        tables = [adapters.table for adapters in (encoder_adapters, decoder_adapters) if adapters]
        model.backend.run_graph(key, write_keys, [*source.get_tensors(), rows, *tables])

    def advance(
        self, cache: SearchCache, slots: np.ndarray, step_count: int, get_lang_pair: Callable[[int], RoutedPair]
    ) -> None:
        """Enqueue `step_count` steps for `slots`. `get_lang_pair` takes a slot."""
        backend = self._model.backend
        batch = to_device(slots, backend.device, round_up_capacity(len(slots), 2))
        inputs = [batch] if self._device_shortlist is None else [batch, self._device_shortlist]
        lang_pairs = list(map(get_lang_pair, slots.tolist())) if self._capacities[1].depth else []
        if row_adapters := self._create_row_adapters(1, lang_pairs, cache.beam, len(batch) * cache.beam):
            inputs.append(row_adapters.table)
        key = cache.version, self._decoder, self._output, self._specials, self._segments, self._capacities[1]
        for _ in range(step_count):
            backend.run_graph(key, lambda: self._run_step(cache, batch, row_adapters), inputs)

    def _create_row_adapters(
        self, side: int, lang_pairs: Sequence[RoutedPair], row_counts: np.ndarray | int, row_capacity: int
    ) -> RowAdapters | None:
        sentences = [pair.packed_adapters[side] for pair in lang_pairs]
        if adapters := self._decoder.create_row_adapters(sentences, row_counts, row_capacity, self._capacities[side]):
            self._capacities[side] = adapters.capacity
        return adapters

    def _run_step(self, cache: SearchCache, slots: Tensor, row_adapters: RowAdapters | None) -> None:
        state, pools = cache.state, cache.pool.unbind()
        counters = state.counters.index_select(0, slots)
        tokens = counters[:, Counter.TOKENS : Counter.TOKENS + cache.beam].flatten().contiguous()
        if self._device_shortlist is not None:
            tokens = self._device_shortlist.index_select(0, tokens)
        positions = counters[:, Counter.POSITION, None].expand(-1, cache.beam).flatten().contiguous()
        route_index = counters[:, Counter.ROUTE].contiguous() if len(self._segments) > 1 else None
        lang_pair = replace(self._lang_pair, decoder_segments=self._segments)
        layout = PagedLayout(slots, state.counters, state.page_table, state.ancestors)
        logits = self._decoder.compute_step_logits(
            self._decoder.embed(tokens, positions, lang_pair.target),
            [EncoderKV(pool, layout) for pool in pools],
            layout,
            [PagedKVCache(pool, layout) for pool in pools],
            self._output,
            lang_pair=lang_pair,
            route_index=route_index,
            row_adapters=row_adapters,
        )
        self._model.backend.advance_beams(logits, state, slots, self._specials)
