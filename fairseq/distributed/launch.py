"""Starting a training command's processes, and joining them to the job."""

import atexit
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from fairseq.config.commands import TrainConfig
from fairseq.distributed.placement import Placement, resolve_placement
from fairseq.distributed.processes import exit_when_orphaned, run_processes
from fairseq.distributed.workers import Workers
from fairseq.ops.device import choose_device, count_usable_gpus, limit_thread_count
from fairseq.utils.logs import log_to_file, log_to_stream
from fairseq.utils.signals import handle_signals

logger = logging.getLogger(__name__)


_WAIT_WARNING_SECONDS = 30.0


def launch_workers[Result](job: Callable[[Workers], Result], config: TrainConfig) -> list[Result]:
    """Run `job` in each of this node's workers, and return their results in the order of their ranks."""
    placement = find_placement(config)
    first_worker, process_count = placement.first_worker, placement.process_count
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun cannot terminate its workers when it is killed
        exit_when_orphaned()
    if first_worker.world_size == 1:
        return [job(first_worker)]
    if process_count == 1:
        return [_join_and_run(job, config, placement, first_worker)]
    with ExitStack() as stack:
        if placement.init_method is None:
            # The rendezvous uses a file, so that nothing listens on the network.
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="fairseq-"))
            placement = replace(placement, init_method=f"file://{directory}/store")
        local_workers = [
            Workers(first_worker.rank + index, first_worker.world_size, first_worker.local_rank + index)
            for index in range(process_count)
        ]
        run_worker = partial(_join_and_run, job, config, placement)
        return run_processes({worker.rank: partial(run_worker, worker) for worker in local_workers})


def find_placement(config: TrainConfig) -> Placement:
    return resolve_placement(config.workers, config.cluster, count_usable_gpus(config.device))


def _join_and_run[Result](
    job: Callable[[Workers], Result], config: TrainConfig, placement: Placement, workers: Workers
) -> Result:
    cluster, device = config.cluster, choose_device(config.device, workers.local_rank)
    if not placement.spans_nodes:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
            "lo0" if sys.platform == "darwin" else "lo"
        )
    limit_thread_count(placement.process_count)
    backend = (cluster.distributed_backend or "nccl") if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=cluster.heartbeat_timeout if cluster.heartbeat_timeout > 0 else 3600)
    log_file, level = (config.logging.log_file, logging.INFO) if workers.is_primary else (None, logging.ERROR)
    atexit.register(os._exit, 1)  # after a failure, NCCL's shutdown could wait for the other workers
    with log_to_file(log_file), log_to_stream(sys.stdout, level):
        logger.info(f"waiting for {workers.world_size} workers at {placement.init_method}")
        with _monitor_rendezvous(placement, workers, timeout):
            with workers.convert_errors():
                dist.init_process_group(backend, placement.init_method, timeout, workers.world_size, workers.rank)
            workers.all_gather(None)  # NCCL connects at the first collective
        result = job(workers)
        workers.all_gather(None)  # a launcher may end the job when one worker exits, so all wait for the last save
        dist.destroy_process_group()
    atexit.unregister(os._exit)
    return result


@contextmanager
def _monitor_rendezvous(placement: Placement, workers: Workers, timeout: timedelta) -> Iterator[None]:
    """Report a long rendezvous on standard error, and let signals end it: Python's handlers wait for native calls."""
    done_event = threading.Event()
    address = placement.init_method
    if address == "env://":
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"

    def report_wait() -> None:
        while not done_event.wait(_WAIT_WARNING_SECONDS):
            print(  # not logged, because only rank 0 logs warnings
                f"rank {workers.rank} is still waiting for all {workers.world_size} ranks to join at {address}; "
                "check that each was started with this world size and address. "
                f"The timeout is {timeout.total_seconds():.0f} s",
                file=sys.stderr,
            )

    if workers == placement.first_worker:
        threading.Thread(target=report_wait, daemon=True).start()
    try:
        with handle_signals([signal.SIGINT, signal.SIGTERM], signal.SIG_DFL):
            yield
    finally:
        done_event.set()
