"""Running the decoders of an ensemble one token at a time, for a search on the host."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor, nn

from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.generation.search_types import SearchRequest
from fairseq.models.stacks import TransformerDecoder
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.decoder_cache import DecoderCache
from fairseq.modules.linear import Linear
from fairseq.modules.multihead_attention import EncoderKV
from fairseq.ops.layout import Layout
from fairseq.ops.packed_adapter import NO_CAPACITY, PackedAdapter, RowAdapters
from fairseq.ops.transfer import to_device

# A recording keeps the weights of every route that it has replayed. Beyond this many unused ones, it is discarded.
_MAX_UNUSED_ROUTES = 128

type Route = tuple[str, ...]  # the names of a sentence's decoder adapters


class _Member(NamedTuple):
    decoder: TransformerDecoder
    projection: Linear
    cache: DecoderCache

    def compute_logits(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        row_counts: np.ndarray,
        lang_pair: RoutedPair,
        row_adapters: RowAdapters | None,
    ) -> Tensor:
        decoder, projection, cache = self
        device = cache.source.device
        x = decoder.embed(to_device(tokens, device), to_device(positions, device), lang_pair.target)
        layout, views = Layout.from_lengths(row_counts, device), cache.begin_step(positions)

        def run_layers() -> Tensor:
            encoder_kv = [EncoderKV(keys, cache.source) for keys in cache.encoder_kv]
            return decoder.compute_step_logits(
                x, encoder_kv, layout, views, projection, lang_pair=lang_pair, row_adapters=row_adapters
            )

        spans = [row_layout.spans for row_layout in (layout, cache.source, *views[0][1:])]
        tables = [row_adapters.table] if row_adapters else []
        return cache.run_step(
            run_layers,
            [
                x.residual,
                *cache.encoder_kv,
                *(view.keys for view in views),
                *spans,
                *tables,
                lang_pair.decoder_segments,
            ],
        )


class IncrementalDecoder:
    """Encodes a batch's sentences, and owns their KV caches. They must share a decoder and an output projection."""

    def __init__(self, models: Sequence[TranslationModel], shortlist: np.ndarray | None) -> None:
        self._models, self._shortlist = models, shortlist
        self._members: list[_Member] = []
        self._lang_pair: RoutedPair  # that of the first sentence
        self._route_indices = np.zeros(0, np.int64)  # [sentences]: indices in `_routes`
        self._routes: list[Route] = []  # those that the step runners may have recorded
        self._route_adapters: dict[Route, list[nn.Module]] = {}
        self._layer_has_adapters: list[bool] = []
        self._packed: RowAdapters | None = None  # with a row for each sentence

    def add_sentences(self, requests: Sequence[SearchRequest]) -> None:
        """Encode the sources, and append one row for each. `find_route_order` must be applied before the next step."""
        sources, lang_pairs = [request.source for request in requests], [request.lang_pair for request in requests]
        caches = [model.start_search(sources, lang_pairs=lang_pairs) for model in self._models]
        if self._members:
            for member, cache in zip(self._members, caches, strict=True):
                member.cache.extend(cache)
        else:
            self._lang_pair = replace(lang_pairs[0], packed_adapters=((), ()))
            self._members = list(map(self._create_member, self._models, caches))
        self._add_packed_adapters([pair.packed_adapters[1] for pair in lang_pairs])
        self._add_routes([pair.adapters[1] for pair in lang_pairs])

    def find_route_order(self) -> np.ndarray | None:
        """Return the sentence order in which each route's rows are adjacent, or None if they already are."""
        if (self._route_indices[1:] >= self._route_indices[:-1]).all():
            return None
        return self._route_indices.argsort(kind="stable")

    def compute_logits(self, tokens: np.ndarray, positions: np.ndarray, row_counts: np.ndarray) -> list[Tensor]:
        """Return each model's next-token logits. Sentence i has `row_counts[i]` of the last `tokens`."""
        lang_pair = self._lang_pair
        if len(self._routes) > 1:
            segment_sizes = np.bincount(self._route_indices, row_counts, len(self._routes)).astype(int).tolist()
            segments = map(AdapterSegment, self._routes, segment_sizes)
            lang_pair = replace(lang_pair, decoder_segments=tuple(segment for segment in segments if segment.row_count))
        row_adapters = self._packed and self._packed.repeat_rows(row_counts)
        return [
            member.compute_logits(tokens, positions, row_counts, lang_pair, row_adapters) for member in self._members
        ]

    def select_hypotheses(self, rows: np.ndarray) -> None:
        for member in self._members:
            member.cache.select_hypotheses(rows)

    def select_sentences(self, indices: np.ndarray) -> None:
        self._route_indices = self._route_indices[indices]
        self._packed = self._packed and self._packed.select_rows(indices)
        for member in self._members:
            member.cache.select_sentences(indices)

    def _create_member(self, model: TranslationModel, cache: DecoderCache) -> _Member:
        decoder = cast(TransformerDecoder, model.get_decoder(self._lang_pair))
        projection = decoder.get_output_projection(self._lang_pair)
        if self._shortlist is not None:
            projection = projection.select_outputs(self._shortlist)
        return _Member(decoder, projection, cache)

    def _add_packed_adapters(self, sentences: list[tuple[PackedAdapter, ...]]) -> None:
        """The capacity never shrinks, so a step is recorded again only for a new kind or a larger size of adapter."""
        capacity = self._packed.capacity if self._packed else NO_CAPACITY
        earlier_sentences = self._packed.list_rows() if self._packed else [()] * len(self._route_indices)
        self._packed = self._members[0].decoder.create_row_adapters([*earlier_sentences, *sentences], 1, 0, capacity)
        if self._packed and self._packed.capacity != capacity:
            self._discard_recordings()

    def _discard_recordings(self) -> None:
        for model, member in zip(self._models, self._members, strict=True):
            member.cache.run_step = model.backend.create_step_runner()

    def _add_routes(self, new_routes: list[Route]) -> None:
        """Append a route for each new sentence, and discard the recorded steps if they do not apply to all routes.

        A step that was recorded with one route has that route's weights as constants. One that was recorded with
        several accepts any routes, on the layers that had adapters at the time.
        """
        layers = [layer.adapters for member in self._members for layer in member.decoder.layers]
        layer_has_adapters = [len(adapters) > 0 for adapters in layers]
        is_stale = layer_has_adapters != self._layer_has_adapters
        for route in dict.fromkeys(new_routes):
            modules = [adapters[name] for adapters in layers for name in route if name in adapters]
            is_stale |= self._route_adapters.get(route, modules) != modules  # a name has been given to other weights
            self._route_adapters[route] = modules
        routes = [self._routes[index] for index in self._route_indices.tolist()] + new_routes
        used_adapters = {route: self._route_adapters[route] for route in routes}
        is_stale |= len(self._routes) == 1 < len(self._route_adapters)
        is_stale |= len(self._routes) > 1 == len(used_adapters)  # a step that is recorded with one route is faster
        if is_stale or len(self._route_adapters) > len(used_adapters) + _MAX_UNUSED_ROUTES:
            self._route_adapters, self._layer_has_adapters = used_adapters, layer_has_adapters
            self._lang_pair = replace(self._lang_pair, decoder_segments=(AdapterSegment(routes[0]),))
            self._discard_recordings()
        self._routes = list(self._route_adapters)
        index_by_route = {route: index for index, route in enumerate(self._routes)}
        self._route_indices = np.array([index_by_route[route] for route in routes])
