"""Reading the environment variables that torchrun, mpirun and srun set for this process."""

import math
import os
import re
import tempfile
from dataclasses import dataclass

from fairseq.errors import UserError


def read_integer(name: str, default: int | None = None) -> int:
    """Read the non-negative integer in the variable `name`. Without a `default`, it must be set."""
    value = os.environ.get(name, "").strip()
    if not value and default is not None:
        return default
    if not value.isdecimal():
        raise UserError(f"the environment variable {name} must be a non-negative integer, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class RankVariables:
    """The variable names of a launcher that starts one process for each rank."""

    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


_TORCHRUN = RankVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = RankVariables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
_MPICH = RankVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def find_rank_variables() -> list[RankVariables]:
    """Return the launchers whose variables are set, innermost first: a wrapper may copy mpirun's rank into RANK."""
    launchers = [_TORCHRUN, _OPEN_MPI]
    if _MPICH.local_rank in os.environ:  # srun sets PMI_RANK and PMI_SIZE too
        launchers.append(_MPICH)
    launchers = [names for names in launchers if os.environ.get(names.rank) and os.environ.get(names.world_size)]
    # One rank without a rendezvous address is no distributed job, and may use every GPU.
    return [names for names in launchers if read_integer(names.world_size) > 1 or "MASTER_ADDR" in os.environ]


@dataclass(frozen=True)
class SlurmTask:
    """One of the tasks that srun started."""

    index: int
    local_index: int
    task_count: int
    node_count: int
    max_tasks_per_node: int

    @classmethod
    def from_environment(cls) -> "SlurmTask | None":
        """Return None unless srun started several tasks. With --pty only the first runs anything."""
        task_count = read_integer("SLURM_STEP_NUM_TASKS", 1)
        if task_count <= 1 or "SLURM_PTY_PORT" in os.environ:
            return None
        index, local_index, node_count = map(read_integer, ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES"))
        # "4(x2),3" is four tasks on each of two nodes, and three on a third.
        task_counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        max_tasks_per_node = max(map(int, task_counts), default=math.ceil(task_count / node_count))
        return cls(index, local_index, task_count, node_count, max_tasks_per_node)

    def has_exclusive_gpus(self, gpu_count: int) -> bool:
        """Whether the node's other tasks see other GPUs than the `gpu_count` that this task sees."""
        if self.max_tasks_per_node == 1:
            return True
        resources = f"gpu:{os.environ.get('SLURM_GPUS_PER_TASK', '')},{os.environ.get('SLURM_TRES_PER_TASK', '')}"
        if per_task_match := re.search(r"gpu(?::[^,:=]+)?[:=](\d+)(?:,|$)", resources):  # as in gres/gpu:a100=4
            return int(per_task_match[1]) == gpu_count
        node_gpu_count = max(
            read_integer("SLURM_GPUS_ON_NODE", 0), os.environ.get("SLURM_STEP_GPUS", "").count(",") + 1
        )
        if gpu_count > 1:
            return gpu_count * self.max_tasks_per_node == node_gpu_count
        # --gpu-bind, --ntasks-per-gpu, or a wrapper that sets CUDA_VISIBLE_DEVICES for each task
        is_bound = any(os.environ.get(name) for name in ("SLURM_GPU_BIND", "SLURM_TRES_BIND"))
        return is_bound or read_integer("SLURM_NTASKS_PER_GPU", 0) == 1 or node_gpu_count >= self.max_tasks_per_node

    def get_init_method(self, port: int | None) -> str:
        """Return the rendezvous URL: a file on one node, else `port` of MASTER_ADDR or of the step's first node."""
        job_id, step_id = read_integer("SLURM_JOB_ID"), read_integer("SLURM_STEP_ID", 0)
        if self.node_count == 1:
            attempt = read_integer("SLURM_RESTART_COUNT", 0)
            return f"file://{tempfile.gettempdir()}/fairseq-{job_id}-{attempt}-{step_id}"
        # The first host of "gpu[07-09,12],big1" is gpu07.
        first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
        if not (host := os.environ.get("MASTER_ADDR") or first_host):
            raise UserError("neither MASTER_ADDR nor SLURM_STEP_NODELIST is set; give --distributed-init-method")
        return format_tcp_url(host, port or 20000 + (job_id * 97 + step_id) % 10000)


def format_tcp_url(host: str, port: int) -> str:
    return f"tcp://[{host.strip('[]')}]:{port}" if ":" in host else f"tcp://{host}:{port}"
