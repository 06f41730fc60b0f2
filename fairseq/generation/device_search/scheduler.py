"""The scheduler: it admits queued sentences to free slots, gives them pages, and collects finished ones."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from fairseq.config.inference import SearchConfig
from fairseq.data.batching import split_by_total
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError, is_out_of_memory
from fairseq.generation.device_search.cache import SearchCache, count_pages, get_free_memory
from fairseq.generation.device_search.decoding import DecoderGroup, get_group_key
from fairseq.generation.search_types import NO_FINITE_SCORES, Hypothesis, OutputVocabulary, Results, SearchRequest
from fairseq.models.stacks import TransformerDecoder
from fairseq.models.translation_model import TranslationModel
from fairseq.ops.beam_state import COUNTER_COUNT, MAX_BEAM, Counter
from fairseq.ops.transfer import start_download, to_device
from fairseq.text.dictionary import SpecialIds
from fairseq.utils.ragged import Ragged, compute_positions

STEPS_PER_POLL = 4  # between two reads from the device
_MAX_ROWS = 10_240  # maximum hypothesis count of a step
_MAX_ENCODER_TOKENS = 32_768
_ACTIVATION_MEMORY_SHARE = 0.08  # of the free memory, for one pass. Eager runs and the graph pool each hold copies.
_MAX_SCHEDULERS = 2  # for a model, one for each beam size
_MAX_ROUTES = 64  # of a queue


def can_search_on_device(models: Sequence[TranslationModel], config: SearchConfig) -> bool:
    """Ensembles, sampling, n-gram bans and wide beams take the host's search."""
    model = models[0]
    if len(models) > 1 or model.architecture.decodes_in_parallel or not model.backend.searches_on_device:
        return False
    return not config.sampling and not config.no_repeat_ngram_size and config.beam <= MAX_BEAM


def get_scheduler(model: TranslationModel, beam: int) -> "SearchScheduler":
    """Return the model's scheduler, whose memory and graphs later searches reuse."""
    workspaces, key = model.backend.workspaces, (SearchScheduler, beam)
    with model.backend.lock:
        scheduler = workspaces[key] = workspaces.pop(key, None) or SearchScheduler(model, beam)
        for old_key in list(workspaces)[:-_MAX_SCHEDULERS]:
            del workspaces[old_key]
    return scheduler


@dataclass(slots=True)
class _Job:
    id: int
    request: SearchRequest
    config: SearchConfig
    settings: tuple[float, ...]  # in the order of `Setting`
    route: int
    encoder_key: Hashable
    max_position: int
    expected_length: int  # for admission only


@dataclass
class _Queue:
    key: Hashable
    group: DecoderGroup
    jobs: deque[_Job] = field(default_factory=deque)
    has_started: bool = False


class SearchScheduler:
    """A `SteppingSearch`, whose hypotheses are those of `SequenceGenerator`.

    One `DecoderGroup` runs at a time, in the order of submission. Callers on several threads must hold `lock`.
    """

    def __init__(self, model: TranslationModel, beam: int) -> None:
        self.model, self.beam, self.lock = model, beam, model.backend.lock
        self.max_sentences: int | None = None  # in progress at once, if fewer than memory allows
        self.max_encoder_tokens: int | None = None
        self._cache: SearchCache | None = None
        self._queues: deque[_Queue] = deque()
        self._slots = np.zeros(0, np.int64)  # those in progress, the oldest first
        self._jobs: dict[int, _Job] = {}  # by slot, as are the next two
        self._counters = np.zeros((2 * _MAX_ROWS // beam + 1, COUNTER_COUNT), np.int32)  # as last read
        self._expected_pages = np.zeros(len(self._counters), np.int64)
        self._wait_for_counters: Callable[[], np.ndarray] | None = None
        self._next_id = 0
        self._activation_budget = _ACTIVATION_MEMORY_SHARE * get_free_memory(model.device)

    @property
    def is_idle(self) -> bool:
        return not self._queues

    def submit(
        self,
        requests: Sequence[SearchRequest],
        config: SearchConfig,
        get_vocabulary: Callable[[RoutedPair], OutputVocabulary],
        max_length: int | None = None,
    ) -> range:
        """Queue `requests` and return their ids. `get_vocabulary` gives a direction's special symbols and shortlist."""
        assert config.beam == self.beam and can_search_on_device([self.model], config)
        max_length = min(self.model.architecture.max_target_positions - 1, max_length or 1 << 30)
        ids = range(self._next_id, self._next_id + len(requests))
        self._next_id = ids.stop
        threshold = math.inf if config.beam_threshold is None else config.beam_threshold
        length_penalty = 0 if config.unnormalized else config.lenpen
        settings = length_penalty, config.unkpen, 1 / config.temperature, threshold, config.beam_threshold_length
        routes: dict[int, tuple[_Queue, int, Hashable]] = {}  # by identity, which is faster to hash than a pair
        for request_id, request in zip(ids, requests, strict=True):
            if id(request.lang_pair) not in routes:
                routes[id(request.lang_pair)] = self._route(request.lang_pair, *get_vocabulary(request.lang_pair))
            (queue, route, encoder_key), source_length = routes[id(request.lang_pair)], len(request.source)
            max_position = config.get_max_length(source_length, max_length)
            expected_length = min(max(source_length + source_length // 4 + 8, config.min_len), max_position)
            queue.jobs.append(
                _Job(request_id, request, config, settings, route, encoder_key, max_position, expected_length)
            )
        return ids

    def cancel(self, ids: Collection[int]) -> None:
        for queue in self._queues:
            queue.jobs = deque(job for job in queue.jobs if job.id not in ids)
        if slots := [slot for slot, job in self._jobs.items() if job.id in ids]:
            self._get_cache().release(np.array(slots))
            self._slots = self._slots[~np.isin(self._slots, slots)]
            for slot in slots:
                del self._jobs[slot]

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self) -> Results:
        """Advance all sentences by a few tokens, and return the --nbest hypotheses of those that have finished.

        A sentence gets none if the model's scores are not finite. The device keeps working after this returns.
        """
        if self.is_idle:
            return []
        queue = self._queues[0]
        queue.has_started = True
        build_results = self._collect_finished(queue.group)
        self._admit(queue)
        if self._jobs:
            self._advance(queue)
        else:
            self._queues.popleft()
        return build_results()

    def generate(
        self,
        requests: Sequence[SearchRequest],
        config: SearchConfig,
        get_vocabulary: Callable[[RoutedPair], OutputVocabulary],
        max_length: int | None = None,
        on_progress: Callable[[int], object] = lambda sentence_count: None,
    ) -> list[list[Hypothesis]]:
        """The hypotheses of each request. The longest start first, so that few slots idle at the end."""
        order = np.argsort([-len(request.source) for request in requests], kind="stable").tolist()
        all_hypotheses: list[list[Hypothesis]] = [[] for _ in requests]
        with self.lock:
            try:
                first_id = self.submit([requests[index] for index in order], config, get_vocabulary, max_length).start
                while not self.is_idle:
                    for request_id, hypotheses in (results := self.step()):
                        if not hypotheses:
                            raise UserError(NO_FINITE_SCORES)
                        all_hypotheses[order[request_id - first_id]] = hypotheses
                    on_progress(len(results))
            except BaseException as error:
                self.reset()
                if isinstance(error, Exception) and is_out_of_memory(error):
                    self.model.backend.release_memory()
                raise
        return all_hypotheses

    def reset(self) -> None:
        """Drop all sentences and free the memory."""
        self._cache, self._queues, self._jobs, self._wait_for_counters = None, deque(), {}, None
        self._slots = self._slots[:0]

    def _route(
        self, pair: RoutedPair, specials: SpecialIds, shortlist: np.ndarray | None
    ) -> tuple[_Queue, int, Hashable]:
        key = get_group_key(self.model, pair, shortlist), specials
        queue = next((queue for queue in reversed(self._queues) if queue.key == key), None)
        # In an endless stream, a queue must neither delay the others indefinitely nor accumulate routes.
        if queue is None or (queue.has_started and len(self._queues) > 1) or queue.group.route_count == _MAX_ROUTES:
            with torch.inference_mode(False):
                self._queues.append(queue := _Queue(key, DecoderGroup(self.model, pair, specials, shortlist)))
        return queue, queue.group.add_route(pair), self.model.get_route_key(pair, 0)

    def _get_cache(self) -> SearchCache:
        if self._cache is None:
            decoder = next(module for module in self.model.modules() if isinstance(module, TransformerDecoder))
            sizes, backend = (len(decoder.layers), decoder.shape.attention_width), self.model.backend
            self._cache = SearchCache(self.beam, *sizes, backend.precision, backend.device)
        return self._cache

    def _count_pages(self, source_lengths: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The pages that sentences need for their steps up to `positions`, inclusive."""
        return count_pages(source_lengths) + count_pages((positions + 1) * self.beam)

    def _admit(self, queue: _Queue) -> None:
        """Start as many queued sentences as the slots, and the pages that they are expected to need, allow."""
        memory_limit = int(self._activation_budget // (queue.group.get_row_bytes() * self.beam))
        limit = max(min(_MAX_ROWS // self.beam, memory_limit, self.max_sentences or _MAX_ROWS), 1)
        if not (jobs := list(islice(queue.jobs, max(limit - len(self._slots), 0)))):
            return
        cache = self._get_cache()
        sizes = np.array([(len(job.request.source), job.max_position, job.expected_length) for job in jobs])
        source_lengths, max_positions, expected_lengths = sizes.T
        expected_pages = self._count_pages(source_lengths, expected_lengths)
        reserved = np.maximum(self._expected_pages[self._slots], cache.page_counts[self._slots]).sum()
        page_totals = reserved + expected_pages.cumsum()
        cache.reserve_pages(int(page_totals[-1]), required_count=int(expected_pages[0]))
        if not (count := int(page_totals.searchsorted(cache.page_count, "right"))):
            return
        cache.reserve_slots(len(self._slots) + count, int(max_positions.max()), int(source_lengths.max()))
        jobs = [queue.jobs.popleft() for _ in range(count)]
        slots = np.array([cache.free_slots.pop() for _ in range(count)])
        self._slots, self._expected_pages[slots] = np.append(self._slots, slots), expected_pages[:count]
        self._jobs.update(zip(slots.tolist(), jobs, strict=True))
        self._counters[slots] = _initialize_slots(cache, queue.group, slots, jobs)
        cache.allocate_pages(slots, count_pages(source_lengths[:count]))
        self._encode(queue.group, slots, jobs, source_lengths[:count])

    def _encode(self, group: DecoderGroup, slots: np.ndarray, jobs: list[_Job], source_lengths: np.ndarray) -> None:
        memory_limit = int(self._activation_budget // group.get_source_token_bytes())
        max_tokens = max(min(_MAX_ENCODER_TOKENS, memory_limit, self.max_encoder_tokens or memory_limit), 1)
        by_encoder: dict[Hashable, list[int]] = {}
        for index, job in enumerate(jobs):
            by_encoder.setdefault(job.encoder_key, []).append(index)
        for indices in map(np.array, by_encoder.values()):
            for part in np.split(indices, split_by_total(source_lengths[indices], max_tokens)):
                sources = [jobs[index].request.source for index in part.tolist()]
                lang_pairs = [jobs[index].request.lang_pair for index in part.tolist()]
                group.encode(self._get_cache(), slots[part], sources, lang_pairs)

    def _advance(self, queue: _Queue) -> None:
        """Enqueue the next steps. If their pages do not fit, the newest sentences are preempted and requeued."""
        cache, counters = self._get_cache(), self._counters[self._slots]
        positions = np.minimum(counters[:, Counter.POSITION] + STEPS_PER_POLL - 1, counters[:, Counter.MAX_POSITION])
        page_counts = self._count_pages(counters[:, Counter.SOURCE_LENGTH], positions)
        cache.reserve_pages(int(page_counts.sum()), required_count=int(page_counts[0]))
        count = int(page_counts.cumsum().searchsorted(cache.page_count, "right"))
        if count < len(self._slots):
            for slot in self._slots[count:][::-1].tolist():
                job = self._jobs.pop(slot)
                job.expected_length = max(job.expected_length, int(self._counters[slot, Counter.POSITION]))
                queue.jobs.appendleft(job)
            cache.release(self._slots[count:])
            self._slots = self._slots[:count]
        cache.allocate_pages(self._slots, page_counts[:count])
        step_count = int((positions - counters[:, Counter.POSITION]).max()) + 1
        queue.group.advance(cache, self._slots, step_count, lambda slot: self._jobs[slot].request.lang_pair)
        self._wait_for_counters = start_download(cache.state.counters)

    def _collect_finished(self, group: DecoderGroup) -> Callable[[], Results]:
        """Free the slots that are done. The returned function builds their results, while later steps run."""
        if self._wait_for_counters is None:
            return list
        counters, self._wait_for_counters, cache = self._wait_for_counters(), None, self._get_cache()
        self._counters[: len(counters)] = counters
        is_done = counters[self._slots, Counter.IS_DONE] > 0
        if not is_done.any():
            return list
        slots, self._slots = self._slots[is_done], self._slots[~is_done]
        cache.release(slots)
        jobs = [self._jobs.pop(slot) for slot in slots.tolist()]
        return _download_results(cache, group, slots, jobs, counters[slots])


def _initialize_slots(cache: SearchCache, group: DecoderGroup, slots: np.ndarray, jobs: list[_Job]) -> np.ndarray:
    """Write the jobs' first state to the device, and return their counters."""
    counters, state = np.zeros((len(jobs), COUNTER_COUNT), np.int32), cache.state
    columns = Counter.SOURCE_LENGTH, Counter.MAX_POSITION, Counter.PREFIX_LENGTH, Counter.MIN_LENGTH, Counter.NBEST
    counters[:, [*columns, Counter.ROUTE]] = [
        (
            len(job.request.source),
            job.max_position,
            len(job.request.prefix),
            job.config.min_len,
            job.config.nbest,
            job.route,
        )
        for job in jobs
    ]
    counters[:, Counter.TOKENS :] = group.to_columns(np.array([job.request.decoder_start for job in jobs]))[:, None]
    settings = np.array([job.settings for job in jobs], np.float32)
    rows = to_device(slots, cache.device)
    state.counters.index_copy_(0, rows, to_device(counters, cache.device))
    state.settings.index_copy_(0, rows, to_device(settings, cache.device))
    if counters[:, Counter.PREFIX_LENGTH].any():
        prefixes = Ragged.from_arrays([job.request.prefix[: job.max_position] for job in jobs])
        entries = slots.repeat(prefixes.lengths) * state.prefixes.shape[1] + compute_positions(prefixes.lengths)
        tokens = group.to_columns(prefixes.tokens).astype(np.int32)
        state.prefixes.view(-1).index_copy_(0, to_device(entries, cache.device), to_device(tokens, cache.device))
    return counters


def _download_results(
    cache: SearchCache, group: DecoderGroup, slots: np.ndarray, jobs: list[_Job], counters: np.ndarray
) -> Callable[[], Results]:
    state, rows, length = cache.state, to_device(slots, cache.device), counters[:, Counter.POSITION].max() + 1
    tokens, token_scores = state.finished_tokens[:, :, :length], state.finished_token_scores[:, :, :length]
    tensors = state.finished_scores, state.finished_lengths, tokens, token_scores
    downloads = [start_download(tensor.index_select(0, rows)) for tensor in tensors]

    def build_results() -> Results:
        arrays, finished_counts = [wait() for wait in downloads], counters[:, Counter.FINISHED_COUNT]
        scores = np.where(np.arange(cache.beam) < finished_counts[:, None], arrays[0], -np.inf)
        counts = np.minimum(finished_counts, counters[:, Counter.NBEST])
        is_selected = np.arange(cache.beam) < counts[:, None]
        best = is_selected.nonzero()[0], (-scores).argsort(1, kind="stable")[is_selected]
        scores, lengths, columns, token_scores = (array[best] for array in arrays)
        ids, truncation_flags = group.to_ids(columns), lengths == counters[best[0], Counter.MAX_POSITION] + 1
        hypotheses = (
            Hypothesis(ids[row, :length], token_scores[row, :length], score, is_truncated)
            for row, (length, score, is_truncated) in enumerate(
                zip(lengths.tolist(), scores.tolist(), truncation_flags.tolist(), strict=True)
            )
        )
        return [(job.id, list(islice(hypotheses, count))) for job, count in zip(jobs, counts.tolist(), strict=True)]

    return build_results
