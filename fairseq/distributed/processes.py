"""Starting a node's worker processes, and terminating all of them when one fails."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from fairseq.errors import TrainingInterrupted, UserError, get_user_message
from fairseq.utils.signals import handle_signals

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

# After one worker fails, the timeout for the others to report their own errors.
_GRACE_SECONDS = 2.0


class WorkerConnectionError(UserError):
    """A collective failed because another worker did. Any other error takes precedence as the root cause."""


def run_processes[Result](jobs: Mapping[int, Callable[[], Result]]) -> list[Result]:
    """Run each rank's job in a new process, forward stop signals, and return the results or raise the root cause."""
    context = multiprocessing.get_context("spawn")
    pipes = {rank: context.Pipe(duplex=False) for rank in jobs}
    processes = {rank: context.Process(target=_run_job, args=(job, pipes[rank][1])) for rank, job in jobs.items()}
    received_signals = []

    def forward_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        for process in processes.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, signal_number)

    with handle_signals(STOP_SIGNALS, forward_signal):
        try:
            for process in processes.values():
                start_process(process)
            if received_signals:  # workers that were started after the signal did not get it
                forward_signal(received_signals[0], None)
            outcomes = _wait_for_outcomes(processes, {rank: reader for rank, (reader, _) in pipes.items()})
        finally:
            for process in processes.values():
                if process.pid:
                    process.kill()
                    process.join()
    if not (errors := [outcome for outcome in outcomes.values() if isinstance(outcome, UserError)]):
        return [outcomes[rank] for rank in jobs]
    if received_signals and all(isinstance(error, _StoppedError | WorkerConnectionError) for error in errors):
        raise TrainingInterrupted(received_signals[0])
    raise min(errors, key=lambda error: isinstance(error, WorkerConnectionError))


class _StoppedError(UserError):
    """A worker got a stop signal before it had anything to save."""


def _wait_for_outcomes(processes: Mapping[int, BaseProcess], readers: Mapping[int, Connection]) -> dict[int, Any]:
    """Return the result or the UserError of each rank that exited, in order of exit."""
    outcomes: dict[int, Any] = {}
    deadline: float | None = None
    while running := {rank: process for rank, process in processes.items() if rank not in outcomes}:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready_sentinels = wait([process.sentinel for process in running.values()], timeout)
        if not ready_sentinels:
            break
        for rank, process in running.items():
            if process.sentinel not in ready_sentinels:
                continue
            process.join()
            reader = readers[rank]
            outcomes[rank] = reader.recv() if reader.poll() else _create_exit_error(rank, process.exitcode or 0)
            if deadline is None and isinstance(outcomes[rank], UserError):
                deadline = time.monotonic() + _GRACE_SECONDS
    return outcomes


def _create_exit_error(rank: int, exit_code: int) -> UserError:
    error_class = _StoppedError if -exit_code in STOP_SIGNALS else UserError
    return error_class(f"worker {rank} {describe_exit(exit_code)}")


def describe_exit(exit_code: int) -> str:
    """Describe an abnormal exit. A negative `exit_code` is a signal."""
    if exit_code >= 0:
        return f"failed with exit status {exit_code}; its own message is above"
    hint = ", which is how the system ends a process when memory runs out" if -exit_code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-exit_code).name}{hint}"


def _run_job(job: Callable[[], object], connection: Connection) -> None:
    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from each worker
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    try:
        connection.send(job())
    except Exception as error:
        if (message := get_user_message(error)) is None:
            traceback.print_exc()
            os._exit(1)
        connection.send(error if isinstance(error, UserError) else UserError(message))
    os._exit(0)  # the log is flushed, and normal shutdown could wait for the other workers


def start_process(process: BaseProcess) -> None:
    """Start `process` with SIGINT blocked, so that Ctrl-C during its imports prints no traceback."""
    if isinstance(process, SpawnProcess):
        resource_tracker.ensure_running()  # `start` would do this, and unblock SIGINT
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def exit_with_parent() -> None:
    """Exit when the parent process does, so that an orphaned worker neither writes files nor holds a GPU."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def exit_when_orphaned() -> None:
    """Like `exit_with_parent`, for a process that multiprocessing did not start. It polls the parent's pid."""
    parent_pid = os.getppid()

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
