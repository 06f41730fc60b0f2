"""Continuous batching for a long-running process: requests from any number of threads share the engine's batches."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from typing import Any, Self

from fairseq.config.inference import SearchConfig
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.dispatcher import Dispatcher, SchedulerClosedError
from fairseq.inference.engine import Engine, GenerationRequest, ProgressCallback
from fairseq.inference.model_runner import Job
from fairseq.inference.replica_jobs import ConfigureFunction, Models
from fairseq.inference.workers import release_thread_pool

__all__ = ["ScheduledEngine", "Scheduler", "SchedulerClosedError"]


def _leave_unchanged(models: Models) -> None:
    pass


class Scheduler:
    """Thread-safe. Until it is closed, run the models only through it and the engines of `create_engine`.

    A new sentence joins a batch at its next step. The first sentences of a submission take precedence over the later
    sentences of others, and those take turns. An error reaches only the requests that cause it.
    """

    def __init__(self, engine: Engine) -> None:
        """Start the workers: one for each replica or, on a CPU, for each core."""
        self._engine, self._configuration_lock = engine, threading.Lock()
        with ExitStack() as resources:
            self._workers = resources.enter_context(engine.reserve_workers())
            self._workers.configure_models(_leave_unchanged)  # waits until any replicas have loaded their models
            self._resources = resources.pop_all()
        release_thread_pool()
        self._dispatcher = Dispatcher(self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(drain=error_type is None)

    @property
    def queue_length(self) -> int:
        """The number of sentences that wait to join a batch."""
        return self._dispatcher.count_jobs()[0]

    @property
    def running_count(self) -> int:
        """The number of sentences in a batch."""
        return self._dispatcher.count_jobs()[1]

    @property
    def is_open(self) -> bool:
        """False after `close`, and after the processes of all replicas have exited."""
        return self._dispatcher.is_open

    def submit(self, requests: Sequence[GenerationRequest]) -> list[Future[list[Hypothesis]]]:
        """Return a future for each request's --nbest hypotheses. Cancelling it removes the sentence from its batch."""
        if any(request.needs_attention for request in requests):
            raise ValueError("`submit` computes no attention; use `create_engine().generate` for `needs_attention`")
        return self._dispatcher.submit(self._engine.create_search_jobs(requests))

    def create_engine(self) -> "ScheduledEngine":
        """Return an engine whose calls run here. Create one for each unit of work that may be cancelled."""
        return ScheduledEngine(self._engine, self._dispatcher, self.configure_models)

    def configure_models(self, configure: ConfigureFunction) -> None:
        """Apply `configure` to each copy of the models, between two steps. For replicas, it must be picklable.

        It may add adapters, and remove those that no unfinished sentence uses.
        """
        with self._configuration_lock, self._dispatcher.pause():
            self._workers.configure_models(configure)

    def close(self, drain: bool = True) -> None:
        """Refuse further requests, and wait for the unfinished ones or, without `drain`, cancel them."""
        self._dispatcher.close(drain)
        self._resources.close()


class ScheduledEngine(Engine):
    """An `Engine` whose calls block until a `Scheduler` has run them. It shares all other state with `engine`."""

    def __init__(
        self, engine: Engine, dispatcher: Dispatcher, configure_models: Callable[[ConfigureFunction], None]
    ) -> None:
        vars(self).update(vars(engine))
        self._dispatcher, self._configure_models = dispatcher, configure_models
        self._lock = threading.Lock()
        self._futures: set[Future[Any]] = set()  # of the calls in progress
        self._is_cancelled = False

    def cancel(self) -> None:
        """Make the current calls, and all later ones, raise `concurrent.futures.CancelledError`."""
        with self._lock:
            self._is_cancelled, futures = True, list(self._futures)
        for future in futures:
            future.cancel()

    def configure_models(self, configure: ConfigureFunction) -> None:
        self._configure_models(configure)

    def _can_search_directly(self, search: SearchConfig) -> bool:
        return False

    def _run_jobs(self, jobs: Sequence[Job], on_progress: ProgressCallback) -> list[Any]:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._futures.update(futures := self._dispatcher.submit(jobs))
        try:
            results = []
            for future in futures:
                results.append(future.result())
                on_progress(1)
            return results
        finally:
            for future in futures:  # after an error, the remaining results are not needed
                future.cancel()
            with self._lock:
                self._futures.difference_update(futures)
