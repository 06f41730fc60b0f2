"""Running jobs on one copy of the models, a step at a time. Jobs are picklable, so a runner can be in a replica."""

import logging
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fairseq.config.data import BatchConfig
from fairseq.config.inference import SearchConfig
from fairseq.errors import UserError, is_out_of_memory
from fairseq.generation.device_search.scheduler import SearchScheduler, can_search_on_device
from fairseq.generation.host_search import HostSearch
from fairseq.generation.search_types import NO_FINITE_SCORES, OutputVocabulary, SteppingSearch
from fairseq.inference.replica_jobs import ConfigureFunction, Models
from fairseq.models.translation_model import TranslationModel
from fairseq.ops.backend import Backend
from fairseq.utils.grouping import group_indices

logger = logging.getLogger(__name__)

_MAX_IDLE_SEARCHES = 2  # a device search keeps its memory and graphs for later jobs

type Outcomes = list[tuple[int, Any]]  # a job's id, and its result or its exception


class SearchOperation(NamedTuple):
    """An autoregressive search, whose item is a `SearchRequest`."""

    config: SearchConfig
    vocabulary: OutputVocabulary


# Computes the results of a batch of items in one call. Jobs with equal functions share a batch.
type BatchFunction = Callable[[Models, Sequence[Any]], list[Any]]


class Job(NamedTuple):
    operation: SearchOperation | BatchFunction
    item: Any
    cost: float  # the share of a full batch that it occupies


class _RunningSearch:
    def __init__(self, search: SteppingSearch) -> None:
        self.search = search
        self.jobs: dict[int, Job] = {}  # by job id
        self._job_ids: dict[int, int] = {}  # by the search's request id

    def cancel(self, job_ids: Collection[int]) -> None:
        if request_ids := {request_id for request_id, job_id in self._job_ids.items() if job_id in job_ids}:
            self.search.cancel(request_ids)
            for request_id in request_ids:
                del self.jobs[self._job_ids.pop(request_id)]

    def step(self, new_jobs: Mapping[int, Job]) -> Outcomes:
        self.jobs |= new_jobs
        all_ids = list(new_jobs)
        for indices in group_indices(id(job.operation) for job in new_jobs.values()).values():
            self._submit([all_ids[index] for index in indices])
        outcomes: Outcomes = []
        for request_id, hypotheses in self.search.step():
            del self.jobs[job_id := self._job_ids.pop(request_id)]
            outcomes.append((job_id, hypotheses or UserError(NO_FINITE_SCORES)))
        return outcomes

    def _submit(self, job_ids: list[int]) -> None:
        operation = self.jobs[job_ids[0]].operation
        assert isinstance(operation, SearchOperation)
        requests = [self.jobs[job_id].item for job_id in job_ids]
        request_ids = self.search.submit(requests, operation.config, lambda _: operation.vocabulary)
        self._job_ids.update(zip(request_ids, job_ids, strict=True))


class ModelRunner:
    """An exception becomes the outcome of only the jobs that cause it: the others in their batch are run again."""

    def __init__(self, models: Models, batching: BatchConfig) -> None:
        self._models, self._batching = models, batching
        self._searches: dict[int | None, _RunningSearch] = {}  # by the beam of a device search, or None for the host

    def step(self, new_jobs: Mapping[int, Job], cancelled_ids: Collection[int]) -> Outcomes:
        """Start `new_jobs`, advance all searches by a step, and return the outcomes of the jobs that have ended."""
        search_jobs: dict[int | None, dict[int, Job]] = {key: {} for key in self._searches}
        batches: dict[Hashable, dict[int, Job]] = {}
        for job_id, job in new_jobs.items():
            if isinstance(job.operation, SearchOperation):
                search_jobs.setdefault(self._get_search_key(job), {})[job_id] = job
            else:
                batches.setdefault(job.operation, {})[job_id] = job
        backend = self._models[0].backend
        with (
            torch.cuda.device(backend.device) if backend.device.type == "cuda" else nullcontext(),  # it is per thread
            backend.lock if backend.searches_on_device else nullcontext(),
        ):
            outcomes = [outcome for jobs in batches.values() for outcome in self._run_to_completion(jobs)]
            for key, jobs in search_jobs.items():
                outcomes += self._advance_search(key, jobs, cancelled_ids)
        idle_keys = [key for key, running in self._searches.items() if running.search.is_idle]
        for key in idle_keys[:-_MAX_IDLE_SEARCHES]:
            del self._searches[key]
        return outcomes

    def _get_search_key(self, job: Job) -> int | None:
        assert isinstance(job.operation, SearchOperation)
        config = job.operation.config
        return config.beam if can_search_on_device(self._models, config) and not job.item.constraints else None

    def _create_search(self, key: int | None) -> _RunningSearch:
        if key is None:
            return _RunningSearch(HostSearch(self._models))
        scheduler = SearchScheduler(self._models[0], key)
        scheduler.max_encoder_tokens = self._batching.max_tokens
        return _RunningSearch(scheduler)

    def _advance_search(self, key: int | None, new_jobs: Mapping[int, Job], cancelled_ids: Collection[int]) -> Outcomes:
        running = self._searches[key] = self._searches.get(key) or self._create_search(key)
        if cancelled_ids:
            running.cancel(cancelled_ids)
        try:
            return running.step(new_jobs)
        except Exception as error:
            self._handle_failure(error, len(jobs := running.jobs))
        del running, self._searches[key]  # frees its memory
        return self._run_in_halves(jobs)

    def _run_to_completion(self, jobs: Mapping[int, Job]) -> Outcomes:
        """Run `jobs` without any others. They have one batch function, or one search key."""
        try:
            return self._compute_outcomes(jobs)
        except Exception as error:
            self._handle_failure(error, len(jobs))
            if len(jobs) == 1:
                return [(job_id, error) for job_id in jobs]
        return self._run_in_halves(jobs)

    def _compute_outcomes(self, jobs: Mapping[int, Job]) -> Outcomes:
        first_job = next(iter(jobs.values()))
        if not isinstance(first_job.operation, SearchOperation):
            return list(zip(jobs, first_job.operation(self._models, [job.item for job in jobs.values()]), strict=True))
        running = self._create_search(self._get_search_key(first_job))
        outcomes = running.step(jobs)
        while running.jobs:
            outcomes += running.step({})
        return outcomes

    def _run_in_halves(self, jobs: Mapping[int, Job]) -> Outcomes:
        items = list(jobs.items())
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [outcome for half in halves if half for outcome in self._run_to_completion(dict(half))]

    def _handle_failure(self, error: Exception, job_count: int) -> None:
        logger.debug(f"a batch of {job_count} sentences failed with {type(error).__name__}")
        if is_out_of_memory(error):
            self._models[0].backend.release_memory()


@lru_cache(maxsize=1)
def _get_replica_runner(models: tuple[TranslationModel, ...], backend: Backend, batching: BatchConfig) -> ModelRunner:
    """`backend` is only a part of the cache key: a runner does not outlast a change of precision."""
    return ModelRunner(models, batching)


def step_replica(
    batching: BatchConfig,
    configure: ConfigureFunction | None,
    new_jobs: Mapping[int, Job],
    cancelled_ids: Collection[int],
    models: Models,
) -> Outcomes:
    """Apply `configure` to `models`, and run a step of the runner of this replica's process."""
    if configure:
        configure(models)
    return _get_replica_runner(tuple(models), models[0].backend, batching).step(new_jobs, cancelled_ids)
