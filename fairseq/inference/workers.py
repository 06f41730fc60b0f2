"""The workers that run jobs, and running a fixed list of jobs on them. `Dispatcher` feeds them an endless stream."""

import ctypes
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from fairseq.config.data import BatchConfig
from fairseq.distributed.replicas import Replicas
from fairseq.inference.model_runner import Job, ModelRunner, Outcomes, step_replica
from fairseq.inference.replica_jobs import ConfigureFunction, Models
from fairseq.ops.device import count_parallel_batches

# A full batch is refilled when this share of it is free, because the encoder is inefficient on a few sentences.
MIN_REFILL_COST = 0.2
COST_TOLERANCE = 1e-9  # of rounding in sums of costs
# Up to this load, one batch on all cores is faster than a batch on each, which would read all weights again.
_MIN_LOAD_PER_CORE = 0.05
_PROGRESS_INTERVAL_SECONDS = 0.2
_OMP_PAUSE_SOFT = 1  # from omp.h

type StepFunction = Callable[[Mapping[int, Job], Collection[int]], Outcomes]  # as `ModelRunner.step`


class Workers(NamedTuple):
    """Each of `steps` has its own batches, and needs its own thread."""

    steps: Sequence[StepFunction]
    configure_models: Callable[[ConfigureFunction], None]  # applies its argument to each copy of the models
    thread_count: int | None = None  # torch's, which they divide. None if each has its own process.

    def count_needed(self, total_load: float) -> int:
        """Return how many workers should share jobs whose costs sum to `total_load`."""
        if self.thread_count is None:
            return len(self.steps)
        return min(len(self.steps), max(math.ceil(total_load / _MIN_LOAD_PER_CORE), 1))


def create_local_workers(models: Models, batching: BatchConfig) -> Workers:
    steps = [ModelRunner(models, batching).step for _ in range(count_parallel_batches(models[0].backend))]
    return Workers(steps, lambda configure: configure(models), torch.get_num_threads())


@contextmanager
def reserve_replica_workers(
    replicas: Replicas, batching: BatchConfig, configure: ConfigureFunction | None
) -> Iterator[Workers]:
    """`configure` is applied to a replica's models before each step."""

    def run_step(call: Callable[[Any], Outcomes], new_jobs: Mapping[int, Job], cancelled_ids: Collection[int]) -> Any:
        try:
            return call(partial(step_replica, batching, configure, new_jobs, cancelled_ids))
        except Exception:  # a runner returns the errors of jobs, so the process has exited
            live_calls.remove(call)
            raise

    def configure_models(function: ConfigureFunction) -> None:
        with ThreadPoolExecutor(replicas.count) as pool:
            list(pool.map(lambda call: call(function), live_calls))

    with replicas.reserve() as calls:
        live_calls = list(calls)
        yield Workers([partial(run_step, call) for call in calls], configure_models)


def release_thread_pool() -> None:
    """End the caller's OpenMP threads. If a process has more than its cores, they all sleep between kernels."""
    if pause_resources := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause_resources(_OMP_PAUSE_SOFT)


def set_thread_count(thread_count: int) -> None:
    """Set torch's thread count for the calling thread. Reading it first also completes torch's lazy initialization."""
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


def run_jobs(workers: Workers, jobs: Sequence[Job], on_progress: Callable[[int], object]) -> list[Any]:
    """Return the results of `jobs`, or raise the first error. The calling thread is the first worker.

    The workers get the jobs in turn, so the batches do not depend on timing, and neither does their rounding.
    """
    worker_count = min(workers.count_needed(sum(job.cost for job in jobs)), len(jobs))
    results: dict[int, Any] = {}
    has_failed, reported_count = threading.Event(), 0

    def report_progress() -> None:
        nonlocal reported_count
        if finished_count := len(results) - reported_count:
            reported_count += finished_count
            on_progress(finished_count)

    def run_worker(index: int) -> None:
        if workers.thread_count:
            set_thread_count(workers.thread_count // worker_count)
        try:
            for outcomes in _iterate_steps(workers.steps[index], jobs, range(index, len(jobs), worker_count)):
                if errors := [outcome for _, outcome in outcomes if isinstance(outcome, Exception)]:
                    raise errors[0]
                results.update(outcomes)
                if has_failed.is_set():
                    return
                if index == 0:
                    report_progress()
        except BaseException:
            has_failed.set()
            raise

    if not jobs:
        return []
    pool = ThreadPoolExecutor(worker_count)
    try:
        futures = [pool.submit(run_worker, index) for index in range(1, worker_count)]
        run_worker(0)
        while wait(futures, _PROGRESS_INTERVAL_SECONDS).not_done:
            report_progress()
        for future in futures:
            future.result()
    finally:
        has_failed.set()
        pool.shutdown()
        if workers.thread_count and worker_count > 1:
            torch.set_num_threads(workers.thread_count)
    report_progress()
    return [results[index] for index in range(len(jobs))]


def _iterate_steps(step: StepFunction, jobs: Sequence[Job], indices: range) -> Iterator[Outcomes]:
    """Run the `jobs` at `indices`, and refill the batch as they finish."""
    waiting, running_count, load = deque(indices), 0, 0.0
    while waiting or running_count:
        new_jobs = {}
        if load <= 1 - MIN_REFILL_COST:
            while waiting and load < 1 - COST_TOLERANCE:
                index = waiting.popleft()
                new_jobs[index] = jobs[index]
                load += jobs[index].cost
        outcomes = step(new_jobs, ())
        running_count += len(new_jobs) - len(outcomes)
        load -= sum(jobs[index].cost for index, _ in outcomes)
        yield outcomes
