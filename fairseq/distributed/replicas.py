"""Model replicas in worker processes, one per device."""

import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from fairseq.distributed.pool import ProcessPool
from fairseq.ops.device import configure_allocator, limit_thread_count


class Replicas:
    def __init__(self, load_models: Callable[[int], Any], devices: Sequence[int]) -> None:
        """`load_models` is called once in each process, with one of `devices`."""
        self.count = len(devices)
        self._pool = ProcessPool(partial(_load_replica, load_models, devices), self.count, "spawn")

    def reserve(self) -> AbstractContextManager[list[Callable[[Any], Any]]]:
        """Yield a function for each replica. It takes a picklable `function`, and returns `function(models)`."""
        return self._pool.reserve_workers()


def _load_replica(load_models: Callable[[int], Any], devices: Sequence[int], index: int) -> Callable[[Any], Any]:
    # systemd and Slurm send SIGTERM to all processes. The parent may still drain its requests, and then kills this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_allocator()
    limit_thread_count(len(devices))
    models = load_models(devices[index])
    return lambda function: function(models)
