"""The ranks and GPUs of a training command under each launcher, with the environment and the GPU count mocked."""

import os

import pytest
from helpers import get_error_message, split_arguments

from fairseq.cli.parsing import parse_arguments
from fairseq.config.command_table import TRAIN
from fairseq.distributed import launch
from fairseq.distributed.workers import Workers
from fairseq.errors import UserError

MASTER = {"MASTER_ADDR": "head", "MASTER_PORT": 1234}
URL = "tcp://head:1234"
INIT_METHOD = f"--distributed-init-method {URL}"


def compute_placement(flags):
    return launch.find_placement(parse_arguments(TRAIN, ["data", *split_arguments(flags)]))


def create_srun_environment(index, task_count, node_count, **variables):
    defaults = {"PROCID": index, "LOCALID": index % (task_count // node_count), "JOB_ID": 1, "STEP_ID": 0}
    defaults |= {"STEP_NUM_TASKS": task_count, "STEP_NUM_NODES": node_count, "STEP_NODELIST": "gpu[07-09,12],big1"}
    return {f"SLURM_{name}": value for name, value in (defaults | variables).items()}


def create_open_mpi_environment(rank, size, local_rank):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_RANK": local_rank}


@pytest.fixture
def mock_node(monkeypatch):
    def configure_node(gpu_count, environment):
        monkeypatch.setattr(launch, "count_usable_gpus", lambda _: gpu_count)
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})

    return configure_node


@pytest.mark.parametrize(
    ("gpu_count", "flags", "expected"),
    [
        (4, "", (Workers(0, 4, 0), 4, None)),
        (4, "--distributed-world-size 1 --device-id 2", (Workers(0, 1, 2), 1, None)),
        (4, "--distributed-world-size 4 --distributed-init-method tcp://a:1", (Workers(0, 4, 0), 4, None)),
        (
            8,
            "--distributed-world-size 16 --distributed-rank 8 --distributed-init-method tcp://a:1",
            (Workers(8, 16, 0), 8, "tcp://a:1", True),
        ),
        (
            8,
            "--distributed-world-size 8 --distributed-rank 4 --distributed-init-method tcp://a:1",
            (Workers(4, 8, 0), 4, "tcp://a:1", True),
        ),
        (0, "", (Workers(0, 1, 0), 1, None)),
    ],
)
def test_every_visible_gpu_gets_a_worker(monkeypatch, gpu_count, flags, expected):
    monkeypatch.setattr(launch, "count_usable_gpus", lambda _: gpu_count)
    assert compute_placement(flags) == launch.Placement(*expected)


def test_world_size_above_gpu_count_is_rejected(monkeypatch):
    monkeypatch.setattr(launch, "count_usable_gpus", lambda _: 2)
    message = get_error_message("train", "data --distributed-world-size 3")
    assert "3 GPUs are needed on this node, but 2 are visible" in message


RANK_5 = {"RANK": 5, "WORLD_SIZE": 8}
# GPU count, environment, flags, then the expected first rank, world size, first GPU and process count.
PLACEMENTS = {
    "no local rank": (4, RANK_5 | MASTER, "", (5, 8, 1, 1)),
    "local rank": (4, RANK_5 | MASTER | {"LOCAL_RANK": 3}, "", (5, 8, 3, 1)),
    "device id": (4, RANK_5 | MASTER, "--device-id 2", (5, 8, 2, 1)),
    "slurm local id": (4, RANK_5 | MASTER | {"SLURM_LOCALID": 2}, "", (5, 8, 2, 1)),
    "batch script's local id": (4, RANK_5 | MASTER | {"SLURM_LOCALID": 0, "SLURM_PROCID": 0}, "", (5, 8, 1, 1)),
    "rank variables and init method": (4, RANK_5, INIT_METHOD, (5, 8, 1, 1)),
    "srun wrapper": (8, RANK_5 | MASTER | create_srun_environment(5, 8, 2, LOCALID=2), "", (5, 8, 2, 1)),
    "srun wrapper, bound": (1, RANK_5 | {"LOCAL_RANK": 1} | create_srun_environment(5, 8, 2, GPUS_PER_TASK=1), "", (5, 8, 0, 1)),
    "torchrun under srun": (4, RANK_5 | MASTER | {"LOCAL_RANK": 1} | create_srun_environment(1, 2, 2), "", (5, 8, 1, 1)),
    "explicitly shared GPU": (1, MASTER | {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 0}, "--distributed-backend gloo", (1, 2, 0, 1)),
    "one rank, no address": (4, {"RANK": 0, "WORLD_SIZE": 1}, "", (0, 4, 0, 4)),
    "open mpi": (4, create_open_mpi_environment(6, 8, 3), INIT_METHOD, (6, 8, 3, 1)),
    "open mpi, isolated": (1, create_open_mpi_environment(6, 8, 3) | {"CUDA_VISIBLE_DEVICES": 3}, INIT_METHOD, (6, 8, 0, 1)),
    "open mpi, one command per node": (4, create_open_mpi_environment(1, 2, 0), f"{INIT_METHOD} --distributed-world-size 8 --distributed-rank 4", (4, 8, 0, 4)),
    "mpich": (4, MASTER | {"PMI_RANK": 6, "PMI_SIZE": 8, "MPI_LOCALRANKID": 2}, "", (6, 8, 2, 1)),
    "srun and init method": (8, create_srun_environment(5, 16, 2), f"{INIT_METHOD} --distributed-world-size 16", (5, 16, 5, 1)),
    "srun and rank flag": (8, create_srun_environment(13, 16, 2), f"{INIT_METHOD} --distributed-world-size 16 --distributed-rank 13", (13, 16, 5, 1)),
    "task per node": (8, create_srun_environment(1, 2, 2), f"{INIT_METHOD} --distributed-world-size 16", (8, 16, 0, 8)),
    "4 GPUs per task": (4, create_srun_environment(1, 2, 1, GPUS_PER_TASK=4), "", (4, 8, 0, 4)),
    "typed GPUs per task": (4, create_srun_environment(1, 2, 1, TRES_PER_TASK="cpu=2,gres/gpu:a100=4"), "", (4, 8, 0, 4)),
    "half of the node's GPUs": (4, create_srun_environment(1, 2, 1, GPUS_ON_NODE=8), "", (4, 8, 0, 4)),
    "8 GPUs visible to 2 tasks": (8, create_srun_environment(1, 2, 1, GPUS_PER_TASK=4), "", (4, 8, 4, 4)),
    "1 GPU per task": (1, create_srun_environment(3, 4, 1, GPUS_PER_TASK=1), "", (3, 4, 0, 1)),
    "gpu-bind": (1, create_srun_environment(3, 4, 1, GPU_BIND="single:1"), "", (3, 4, 0, 1)),
    "isolated by a wrapper": (1, create_srun_environment(3, 4, 1), "--device-id 0", (3, 4, 0, 1)),
    "uneven tasks": (4, create_srun_environment(3, 4, 2, LOCALID=0, STEP_TASKS_PER_NODE="3,1"), "", (3, 4, 0, 1)),
    "independent runs": (4, create_srun_environment(2, 4, 1), "--distributed-world-size 1", (0, 1, 2, 1)),
    "srun on CPUs": (0, create_srun_environment(3, 4, 1), "", (3, 4, 0, 1)),
    "no spawn": (4, {}, f"{INIT_METHOD} --distributed-no-spawn --distributed-world-size 8 --distributed-rank 6", (6, 8, 2, 1)),
    "rank flag and address variables": (4, MASTER, "--distributed-world-size 8 --distributed-rank 4", (4, 8, 0, 4)),
    "rank 0 and address variables": (4, MASTER, "--distributed-world-size 8 --distributed-rank 0", (0, 8, 0, 4)),
}  # fmt: skip


@pytest.mark.parametrize("case", PLACEMENTS)
def test_launcher_environment_determines_ranks_and_gpus(mock_node, case):
    gpu_count, environment, flags, expected = PLACEMENTS[case]
    first_rank, world_size, first_gpu, process_count = expected
    mock_node(gpu_count, environment)
    placement = compute_placement(flags)
    assert placement.first_worker == Workers(first_rank, world_size, first_gpu)
    assert placement.process_count == process_count


@pytest.mark.parametrize(
    ("environment", "flags", "expected"),
    [
        ({}, "", "tcp://gpu07:20097"),
        ({"SLURM_STEP_NODELIST": "a1,b[2-3]"}, "--distributed-port 7", "tcp://a1:7"),
        ({"SLURM_STEP_NODELIST": "r[1-2]n[03,05]"}, "", "tcp://r1n03:20097"),
        ({"MASTER_ADDR": "head"}, "", "tcp://head:20097"),
        (MASTER | {"MASTER_ADDR": "fd00::1"}, "", "tcp://[fd00::1]:1234"),
        ({"MASTER_ADDR": "other"}, INIT_METHOD, URL),
    ],
)
def test_rendezvous_address_is_derived_without_scontrol(mock_node, environment, flags, expected):
    mock_node(4, create_srun_environment(1, 2, 2) | environment)
    assert compute_placement(flags).init_method == expected


@pytest.mark.parametrize(
    ("gpu_count", "environment", "flags", "expected_error"),
    [
        (1, create_srun_environment(0, 2, 1), "", "2 tasks on a node with 1 visible GPU"),
        (1, create_srun_environment(1, 2, 1, GPUS_ON_NODE=1), "", "2 tasks on a node with 1 visible GPU"),
        (2, create_srun_environment(0, 8, 2), "", "4 tasks on a node with 2 visible GPU"),
        (4, create_srun_environment(0, 2, 2), "--distributed-world-size 16", "would start 8 processes, but has 4"),
        (4, create_srun_environment(0, 4, 2), "--distributed-world-size 6", "no multiple of srun's 4 tasks"),
        (4, create_srun_environment(1, 4, 1), "--distributed-rank 2", "the launcher assigns 1"),
        (1, MASTER | {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}, "", "2 GPUs are needed"),
        (4, RANK_5, "", "set MASTER_ADDR and MASTER_PORT"),
        (4, create_open_mpi_environment(1, 2, 1), "", "set MASTER_ADDR and MASTER_PORT"),
        (4, {}, "--distributed-world-size 4 --distributed-rank 2", "set MASTER_ADDR and MASTER_PORT"),
        (4, MASTER | {"RANK": 8, "WORLD_SIZE": 8}, "", "rank 8 must be less than the world size"),
        (4, MASTER | {"RANK": "$ID", "WORLD_SIZE": 8}, "", "RANK must be a non-negative integer, not '$ID'"),
        (4, RANK_5, "--distributed-init-method head:1234", "must be tcp://HOST:PORT"),
    ],
)
def test_inconsistent_launch_is_rejected(mock_node, gpu_count, environment, flags, expected_error):
    mock_node(gpu_count, environment)
    with pytest.raises(UserError):  # checked before the command runs, so that a regression cannot start a job
        compute_placement(flags)
    assert expected_error in get_error_message("train", "data", flags)


@pytest.mark.parametrize("message", ["Duplicate GPU detected : rank 1", "Multiple Ranks are using the same GPU"])
def test_nccl_duplicate_gpu_error_becomes_user_error(message):
    with pytest.raises(UserError, match="rank 1 shares a GPU"), Workers(1, 2).convert_errors():
        raise RuntimeError(message)
