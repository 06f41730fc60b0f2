"""Assigning ranks and GPUs to a training command's processes, however it was launched."""

import os
import re
from dataclasses import dataclass

from fairseq.config.distributed import ClusterConfig, WorkerConfig
from fairseq.distributed.environment import RankVariables, SlurmTask, find_rank_variables, format_tcp_url, read_integer
from fairseq.distributed.workers import Workers
from fairseq.errors import UserError


@dataclass(frozen=True)
class Placement:
    """The ranks and GPUs of a job that this command runs."""

    first_worker: Workers
    process_count: int  # this command's processes, on consecutive ranks and GPUs
    init_method: str | None  # None if this command runs all ranks
    spans_nodes: bool = False


def resolve_placement(config: WorkerConfig, cluster: ClusterConfig, gpu_count: int) -> Placement:
    """`gpu_count` is the number of GPUs visible to this process, or 0 to train on the CPU."""
    world_size, launchers, task = config.distributed_world_size, find_rank_variables(), SlurmTask.from_environment()
    device_id = config.device_id if "device_id" in config.explicit_names else None
    # mpirun may only be starting one command for each node, whose flags then describe the job.
    has_address = bool(cluster.distributed_init_method or os.environ.get("MASTER_ADDR"))
    has_rank_flags = has_address and "distributed_rank" in cluster.explicit_names
    if launchers and has_rank_flags and world_size not in (None, read_integer(launchers[0].world_size)):
        placement = _resolve_from_flags(cluster, world_size, device_id, gpu_count, has_rank_flags)
    elif launchers and world_size == 1 and "MASTER_ADDR" not in os.environ:  # independent runs, as in a sweep
        placement = Placement(Workers(0, 1, _choose_rank_gpu(launchers, task, device_id, gpu_count)), 1, None)
    elif launchers:
        placement = _resolve_from_rank_variables(launchers, task, cluster, device_id, gpu_count)
    elif task and world_size == 1:
        gpu_index = task.local_index % max(gpu_count, 1) if device_id is None else device_id
        placement = Placement(Workers(0, 1, gpu_index), 1, None)
    elif task:
        placement = _resolve_from_slurm_task(task, cluster, world_size, device_id, gpu_count)
    else:
        placement = _resolve_from_flags(cluster, world_size, device_id, gpu_count, has_rank_flags)
    first_worker = placement.first_worker
    if world_size not in (None, first_worker.world_size):
        raise UserError(
            f"--distributed-world-size is {world_size}, but the job has {first_worker.world_size} processes"
        )
    if cluster.distributed_rank not in (0, first_worker.rank):
        raise UserError(
            f"--distributed-rank is {cluster.distributed_rank}, but the launcher assigns {first_worker.rank}; "
            "omit the flag"
        )
    if first_worker.rank >= first_worker.world_size:
        raise UserError(f"rank {first_worker.rank} must be less than the world size, {first_worker.world_size}")
    if 0 < gpu_count < (required_count := first_worker.local_rank + placement.process_count):
        raise UserError(f"{required_count} GPUs are needed on this node, but {gpu_count} are visible")
    return placement


def _resolve_from_flags(
    cluster: ClusterConfig, world_size: int | None, device_id: int | None, gpu_count: int, has_rank_flags: bool
) -> Placement:
    rank = cluster.distributed_rank
    if device_id is None:
        device_id = rank % gpu_count if cluster.distributed_no_spawn and gpu_count else 0
    explicit_count = 1 if cluster.distributed_no_spawn else cluster.nprocs_per_node
    process_count = explicit_count or max(gpu_count - device_id, 1)
    job_size = world_size or process_count
    if rank >= job_size:
        raise UserError(f"--distributed-rank {rank} must be less than the world size, {job_size}")
    expects_other_commands = has_rank_flags or explicit_count or cluster.distributed_init_method
    if not rank and (job_size <= process_count or not expects_other_commands):
        return Placement(Workers(0, job_size, device_id), job_size, None)
    return Placement(
        Workers(rank, job_size, device_id), min(process_count, job_size - rank), _get_init_method(cluster), True
    )


def _resolve_from_rank_variables(
    launchers: list[RankVariables],
    task: SlurmTask | None,
    cluster: ClusterConfig,
    device_id: int | None,
    gpu_count: int,
) -> Placement:
    rank, job_size = read_integer(launchers[0].rank), read_integer(launchers[0].world_size)
    local_world_size = read_integer(launchers[0].local_world_size, 0)
    gpu_index = _choose_rank_gpu(launchers, task, device_id, gpu_count)
    if job_size == 1:
        return Placement(Workers(rank, 1, gpu_index), 1, None)
    if "TORCHELASTIC_RUN_ID" in os.environ and cluster.distributed_init_method not in (None, "env://"):
        raise UserError("torchrun provides the rendezvous; omit --distributed-init-method")
    if task and not (cluster.distributed_init_method or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
        init_method = task.get_init_method(_get_port(cluster))
    else:
        init_method = _get_init_method(cluster)
    return Placement(Workers(rank, job_size, gpu_index), 1, init_method, spans_nodes=local_world_size != job_size)


def _choose_rank_gpu(
    launchers: list[RankVariables], task: SlurmTask | None, device_id: int | None, gpu_count: int
) -> int:
    """Return the GPU index of a process whose rank a launcher's variables specify."""
    rank, job_size = read_integer(launchers[0].rank), read_integer(launchers[0].world_size)
    local_rank_name = next((names.local_rank for names in launchers if os.environ.get(names.local_rank)), None)
    local_rank = read_integer(local_rank_name) if local_rank_name else None
    if task and (task.index, task.task_count) == (rank, job_size) and local_rank in (None, task.local_index):
        # A wrapper has copied srun's variables.
        gpu_indices = _find_task_gpus(task, device_id, gpu_count)
        return min(gpu_indices.start, task.local_index) if task.local_index else gpu_indices.start
    if device_id is not None and local_rank_name != "LOCAL_RANK":
        return device_id
    if local_rank is not None:
        # mpirun's local rank stays set when a wrapper gives each process one GPU in CUDA_VISIBLE_DEVICES.
        is_isolated = local_rank_name != "LOCAL_RANK" and gpu_count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
        return 0 if is_isolated else local_rank
    local_world_size = read_integer(launchers[0].local_world_size, 0)
    if 0 < gpu_count < local_world_size and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise UserError(f"{local_world_size} GPUs are needed on this node, but {gpu_count} are visible")
    # Processes that a batch script starts itself all inherit its SLURM_PROCID and SLURM_LOCALID.
    if gpu_count > 1 and read_integer("SLURM_PROCID", rank) == rank:
        return read_integer("SLURM_LOCALID", rank % gpu_count)
    return rank % max(gpu_count, 1)


def _resolve_from_slurm_task(
    task: SlurmTask, cluster: ClusterConfig, world_size: int | None, device_id: int | None, gpu_count: int
) -> Placement:
    """Each task starts one process for each of its GPUs, unless flags specify fewer."""
    gpu_indices = _find_task_gpus(task, device_id, gpu_count)
    if cluster.distributed_no_spawn:
        process_count = 1
    elif cluster.nprocs_per_node:
        process_count = _divide_among_tasks("--nprocs-per-node", cluster.nprocs_per_node, task.max_tasks_per_node)
    elif world_size:
        process_count = _divide_among_tasks("--distributed-world-size", world_size, task.task_count)
    else:
        process_count = len(gpu_indices)
    if gpu_count and process_count > len(gpu_indices):
        raise UserError(
            f"each of srun's {task.task_count} tasks would start {process_count} processes, "
            f"but has {len(gpu_indices)} GPU(s); omit --distributed-world-size and --nprocs-per-node, "
            "or request more GPUs"
        )
    first_worker = Workers(task.index * process_count, task.task_count * process_count, gpu_indices.start)
    is_explicit = cluster.distributed_init_method is not None
    init_method = _get_init_method(cluster) if is_explicit else task.get_init_method(_get_port(cluster))
    return Placement(first_worker, process_count, init_method, spans_nodes=task.node_count > 1)


def _find_task_gpus(task: SlurmTask, device_id: int | None, gpu_count: int) -> range:
    """Return the indices of the visible GPUs that belong to `task`. On the CPU there is one nominal index."""
    if task.max_tasks_per_node == 1 or not gpu_count:
        return range(device_id or 0, max(gpu_count, (device_id or 0) + 1))
    if device_id not in (None, 0, task.local_index):
        raise UserError(
            f"--device-id {device_id} is ambiguous with several srun tasks on a node; use CUDA_VISIBLE_DEVICES"
        )
    if task.has_exclusive_gpus(gpu_count) or (gpu_count == 1 and device_id == 0):
        return range(gpu_count)
    if not (gpus_per_task := gpu_count // task.max_tasks_per_node):
        raise UserError(
            f"srun started {task.max_tasks_per_node} tasks on a node with {gpu_count} visible GPU(s), but each needs "
            "its own: lower --ntasks-per-node, or request --gpus-per-task=1. If each task's CUDA_VISIBLE_DEVICES "
            "already names a different GPU, give --device-id 0"
        )
    return range(task.local_index * gpus_per_task, (task.local_index + 1) * gpus_per_task)


def _divide_among_tasks(flag_name: str, process_count: int, task_count: int) -> int:
    if process_count % task_count:
        raise UserError(f"{flag_name} is {process_count}, which is no multiple of srun's {task_count} tasks")
    return process_count // task_count


def _get_port(cluster: ClusterConfig) -> int | None:
    """torchrun's store is at MASTER_PORT, regardless of --distributed-port."""
    is_explicit = cluster.distributed_port > 0 and "TORCHELASTIC_RUN_ID" not in os.environ
    port = cluster.distributed_port if is_explicit else read_integer("MASTER_PORT", 0)
    if port > 65535:
        raise UserError(f"the environment variable MASTER_PORT must be at most 65535, not {port}")
    return port or None


def _get_init_method(cluster: ClusterConfig) -> str:
    """Return the rendezvous URL from --distributed-init-method, or else from MASTER_ADDR and the port."""
    if (url := cluster.distributed_init_method) not in (None, "env://"):
        address = re.fullmatch(r"file://[^/]*/.+|tcp://.+:(\d+)/?(\?.*)?", str(url))
        if not address or int(address[1] or 0) > 65535:
            raise UserError(f"--distributed-init-method must be tcp://HOST:PORT, file:///PATH or env://, not {url!r}")
        return str(url)
    host, port = os.environ.get("MASTER_ADDR"), _get_port(cluster)
    if not (host and port):
        raise UserError(
            "this command runs only some of the job's ranks, and needs the address of rank 0: "
            "give --distributed-init-method tcp://HOST:PORT, or set MASTER_ADDR and MASTER_PORT"
        )
    return "env://" if os.environ.get("MASTER_PORT") == str(port) else format_tcp_url(host, port)
