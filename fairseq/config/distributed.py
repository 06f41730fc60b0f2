"""Flags for several devices and nodes."""

from dataclasses import dataclass

from fairseq.config.flags import ConfigSection, flag


@dataclass(frozen=True)
class WorkerConfig(ConfigSection):
    """Several devices"""

    distributed_world_size: int | None = flag(
        None,
        "the total process count (default: in training, one for each visible GPU; else 1)",
        at_least=1,
        at_most=65536,
    )
    device_id: int = flag(0, "the first GPU to use", aliases=["--local_rank", "--local-rank"], at_least=0)


@dataclass(frozen=True)
class ClusterConfig(ConfigSection):
    """Several nodes (torchrun and srun need none of these)"""

    distributed_init_method: str | None = flag(None, "the rendezvous address, as in tcp://node0:29500")
    distributed_rank: int = flag(0, "the rank of this node's first process", at_least=0)
    distributed_port: int = flag(-1, "rank 0's port (default: MASTER_PORT, or from Slurm's job id)", at_most=65535)
    distributed_backend: str | None = flag(None, "default: nccl on GPUs, gloo on CPUs", choices=["nccl", "gloo"])
    distributed_no_spawn: bool = flag(False, "be one process of the job, instead of starting one for each GPU")
    nprocs_per_node: int | None = flag(None, "processes on this node", aliases=["--distributed-num-procs"], at_least=1)
    heartbeat_timeout: int = flag(-1, "the timeout for an unresponsive worker, in seconds (default: 3600)")
