"""Distributing an endless stream of jobs over workers, with a future for each job."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from fairseq.inference.job_queue import JobQueue, Ticket
from fairseq.inference.model_runner import Job, Outcomes
from fairseq.inference.workers import StepFunction, Workers, set_thread_count

logger = logging.getLogger(__name__)


class SchedulerClosedError(RuntimeError):
    """The scheduler accepts no more work."""


@dataclass(eq=False)
class _Worker:
    step: StepFunction
    tickets: dict[int, Ticket] = field(default_factory=dict)  # those in progress, by id
    cancelled_ids: set[int] = field(default_factory=set)
    is_stepping: bool = False


class Dispatcher:
    """Thread-safe. It runs each worker in a new thread, until `close`."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._count_needed = list(map(_Worker, workers.steps)), workers.count_needed
        self._total_thread_count = workers.thread_count
        self._queue, self._ids = JobQueue(), count()
        self._condition = threading.Condition()  # guards all state, including that of the queue and the workers
        self._unfinished: dict[int, Ticket] = {}
        self._total_load = 0.0  # of the unfinished jobs
        self._pause_count = 0
        self.is_open = True
        self._threads = [
            threading.Thread(target=self._run_worker, args=(worker,), name="search", daemon=True)
            for worker in self._workers
        ]
        for thread in self._threads:
            thread.start()

    def count_jobs(self) -> tuple[int, int]:
        """Return the numbers of waiting jobs and of jobs in progress."""
        with self._condition:
            running_count = sum(len(worker.tickets) for worker in self._workers)
            return len(self._unfinished) - running_count, running_count

    def submit(self, jobs: Sequence[Job]) -> list[Future[Any]]:
        """A future can be cancelled until it is done."""
        with self._condition:
            if not self.is_open:
                raise SchedulerClosedError("the scheduler is closed")
            tickets = [Ticket(next(self._ids), job) for job in jobs]
            for ticket in tickets:
                ticket.future.add_done_callback(partial(self._handle_cancellation, ticket.id))
                self._unfinished[ticket.id] = ticket
                self._total_load += ticket.job.cost
            self._queue.add(tickets)
            self._condition.notify_all()
        return [ticket.future for ticket in tickets]

    def close(self, drain: bool) -> None:
        """Refuse further jobs, and wait for the workers to exit. Without `drain`, cancel the unfinished jobs."""
        with self._condition:
            self.is_open = False
            self._condition.notify_all()
            tickets = [] if drain else list(self._unfinished.values())
        for ticket in tickets:
            ticket.future.cancel()
        for thread in self._threads:
            thread.join()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Within this context, no worker is in a step."""
        with self._condition:
            self._pause_count += 1
        try:
            with self._condition:
                self._condition.wait_for(lambda: not any(worker.is_stepping for worker in self._workers))
            yield
        finally:
            with self._condition:
                self._pause_count -= 1
                self._condition.notify_all()

    def _run_worker(self, worker: _Worker) -> None:
        while self._run_step(worker):
            pass

    def _run_step(self, worker: _Worker) -> bool:
        """Wait for work, and run one step. Return False if there will be no more work."""
        with self._condition:
            while self._pause_count or not ((new_jobs := self._admit_jobs(worker)) or worker.tickets):
                if worker.cancelled_ids and not self._pause_count:
                    break  # the runner still holds their memory
                if not (self.is_open or self._unfinished):
                    return False
                self._condition.wait()
            cancelled_ids, worker.cancelled_ids, worker.is_stepping = worker.cancelled_ids, set(), True
            self._set_thread_count(worker)
        try:
            outcomes = worker.step(new_jobs, cancelled_ids)
        except Exception as error:  # a runner returns the errors of jobs, so its process has exited
            self._remove_worker(worker, error)
            return False
        self._finish_step(worker, outcomes)
        return True

    def _admit_jobs(self, worker: _Worker) -> dict[int, Job]:
        """Give `worker` waiting jobs, up to its equal share of the total load."""
        worker_count = min(self._count_needed(self._total_load), len(self._workers))
        if not self.count_jobs()[0]:
            self._queue.clear()  # it may still reference cancelled jobs
            return {}
        if worker not in self._workers[:worker_count]:
            return {}
        tickets = self._queue.take(list(worker.tickets.values()), min(self._total_load / worker_count, 1))
        worker.tickets.update((ticket.id, ticket) for ticket in tickets)
        return {ticket.id: ticket.job for ticket in tickets}

    def _set_thread_count(self, worker: _Worker) -> None:
        """The first worker also uses the cores of idle ones. If all did, there would be more threads than cores."""
        if self._total_thread_count is None:
            return
        thread_count = max(self._total_thread_count // len(self._workers), 1)
        if worker is self._workers[0]:
            busy_count = sum(bool(other.tickets) for other in self._workers[1:])
            thread_count = max(self._total_thread_count - thread_count * busy_count, 1)
        set_thread_count(thread_count)

    def _finish_step(self, worker: _Worker, outcomes: Outcomes) -> None:
        finished = [(worker.tickets.get(job_id), outcome) for job_id, outcome in outcomes]
        for ticket, outcome in finished:
            with suppress(InvalidStateError):  # it was cancelled during the step
                if ticket and isinstance(outcome, Exception):
                    ticket.future.set_exception(outcome)
                elif ticket:
                    ticket.future.set_result(outcome)
        with self._condition:
            worker.is_stepping = False
            for job_id, _ in outcomes:
                worker.tickets.pop(job_id, None)
                self._forget_job(job_id)
            if outcomes or self._pause_count:
                self._condition.notify_all()

    def _forget_job(self, job_id: int) -> None:
        if ticket := self._unfinished.pop(job_id, None):
            self._total_load = self._total_load - ticket.job.cost if self._unfinished else 0.0

    def _handle_cancellation(self, job_id: int, future: Future[Any]) -> None:
        if not future.cancelled():
            return
        future.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`
        with self._condition:
            self._forget_job(job_id)
            for worker in self._workers:
                if worker.tickets.pop(job_id, None):
                    worker.cancelled_ids.add(job_id)
            self._condition.notify_all()

    def _remove_worker(self, worker: _Worker, error: Exception) -> None:
        """Fail the jobs of `worker` or, if it is the last one, all jobs."""
        logger.error(f"a search worker failed: {error}")
        with self._condition:
            if len(self._workers) == 1:
                self.is_open, worker.tickets = False, dict(self._unfinished)
            job_ids = list(worker.tickets)
        self._finish_step(worker, [(job_id, error) for job_id in job_ids])
        with self._condition:
            self._workers.remove(worker)
            self._condition.notify_all()
