"""The stepping search on the host, which keeps a batch for each set of requests that can share a decoder."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from fairseq.config.inference import SearchConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.generation.search_types import OutputVocabulary, Results, SearchRequest
from fairseq.generation.sequence_generator import SequenceGenerator
from fairseq.models.translation_model import TranslationModel
from fairseq.utils.grouping import group_indices

# Each batch may hold its own copy of the decoder's weights, with LoRA merged into it.
_MAX_BATCHES = 4
_LENGTH_FLAGS = ("min_len", "max_len_a", "max_len_b")


def get_batch_key(models: Sequence[TranslationModel], lang_pair: RoutedPair, vocabulary: OutputVocabulary) -> Hashable:
    """Directions with the same key can share a batch."""
    specials, shortlist = vocabulary
    return tuple(model.get_batch_key(lang_pair) for model in models), specials, shortlist is None or shortlist.tobytes()


class _QueuedRequests(NamedTuple):
    batch_key: Hashable
    config: SearchConfig
    vocabulary: OutputVocabulary
    requests: dict[int, SearchRequest]  # by id


class HostSearch:
    """A `SteppingSearch` that admits every queued request at the next step, so the caller limits their number."""

    def __init__(self, models: Sequence[TranslationModel]) -> None:
        self._models, self._next_id = models, 0
        self._queue: deque[_QueuedRequests] = deque()
        self._batches: dict[Hashable, SequenceGenerator] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._queue or self._batches)

    def submit(
        self,
        requests: Sequence[SearchRequest],
        config: SearchConfig,
        get_vocabulary: Callable[[RoutedPair], OutputVocabulary],
    ) -> range:
        ids = range(self._next_id, self._next_id + len(requests))
        self._next_id = ids.stop
        settings = tuple(
            (name, value) for name, value in config.get_non_default_values().items() if name not in _LENGTH_FLAGS
        )
        for pair, indices in group_indices(request.lang_pair for request in requests).items():
            vocabulary = get_vocabulary(pair)
            key = get_batch_key(self._models, pair, vocabulary), settings
            self._queue.append(_QueuedRequests(key, config, vocabulary, {ids[i]: requests[i] for i in indices}))
        return ids

    def cancel(self, ids: Collection[int]) -> None:
        for queued in self._queue:
            for request_id in queued.requests.keys() & ids:
                del queued.requests[request_id]
        for batch in self._batches.values():
            batch.cancel(ids)

    def step(self) -> Results:
        # Requests start in order, so a stream for the running batches cannot starve one that needs a new batch.
        while self._queue and (self._queue[0].batch_key in self._batches or len(self._batches) < _MAX_BATCHES):
            key, config, vocabulary, requests = self._queue.popleft()
            if key not in self._batches:
                self._batches[key] = SequenceGenerator(self._models, config, *vocabulary)
            for request_id, request in requests.items():
                self._batches[key].add(request_id, request, config)
        results: Results = []
        for key, batch in list(self._batches.items()):
            if not batch.is_idle:
                results += [(request_id, hypotheses[: batch.config.nbest]) for request_id, hypotheses in batch.step()]
            if batch.is_idle:
                del self._batches[key]
        return results
