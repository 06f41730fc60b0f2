"""Data-parallel training with real processes on the gloo back end."""

import math
import socket
import sys

import pytest
from helpers import (
    BILINGUAL,
    MULTILINGUAL,
    get_installed_command,
    load_weights,
    run_command,
    run_process,
    split_arguments,
)
from process_helpers import TWO_WORKERS, get_faulty_train_command, start_process
from training_helpers import LAST_CHECKPOINT, find_changed_weights

# The gradient of an attention key bias is only rounding error, which a small --adam-eps would amplify.
REPRODUCIBLE = "--fp32 --dropout 0 --adam-eps 1e-4 --weight-decay 0.1"


def assert_close_weights(expected_directory, actual_directory):
    expected = load_weights(expected_directory / LAST_CHECKPOINT)
    actual = load_weights(actual_directory / LAST_CHECKPOINT)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert (actual[name] - expected[name]).abs().max() < 1e-4, name


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_node(launcher, rank, port, flags):
    """Start one of the two ranks of a training job, as `launcher` would."""
    if launcher == "torchrun":
        agent_flags = f"--nnodes 2 --nproc-per-node 1 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        arguments = split_arguments("-m torch.distributed.run", agent_flags, "-m fairseq.cli train", flags)
        return start_process([sys.executable, *arguments])
    if launcher == "flags":
        rank_flags = f"--distributed-rank {rank} --distributed-init-method tcp://127.0.0.1:{port}"
        return start_process(get_installed_command("train", flags, TWO_WORKERS, rank_flags))
    environment = {
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1" if launcher == "srun on one node" else "2",
        "SLURM_JOB_ID": str(port),
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    return start_process(get_installed_command("train", flags, f"--distributed-port {port}"), environment)


@pytest.mark.parametrize("mode", ["parent", "adapters"])
def test_two_workers_match_one_worker_with_update_freq(data, parent, tmp_path, mode):
    # An epoch has 5 batches, so one worker has no batch in its last update.
    flags = f"{data} {MULTILINGUAL} {REPRODUCIBLE} --max-tokens 9000 --batch-size 80 --max-epoch 2 --log-interval 1"
    if mode == "adapters":
        flags += f" --finetune --finetune-from-model {parent}"
    else:
        flags += " --eval-bleu --eval-bleu-args '{\"max_len_b\": 9}'"
    expected = run_command("train", flags, "--update-freq 2 --save-dir", tmp_path / "expected")
    actual = run_process(get_installed_command("train", flags, TWO_WORKERS, "--save-dir", tmp_path / "actual"))
    assert_close_weights(tmp_path / "expected", tmp_path / "actual")
    assert sum(actual.get_metrics("bsz")) == 2 * 4 * 400  # epochs * pairs * sentences
    for key in ("loss", "gnorm", "wpb", "valid_loss", "valid_bleu"):
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=0.002), key


@pytest.mark.parametrize("precision", ["--fp32", "--bf16", "--fp16"])
def test_inactive_adapters_are_neither_updated_nor_all_reduced(data, parent, tmp_path, precision):
    flags = (
        f"{MULTILINGUAL} {TWO_WORKERS} {precision} --finetune --weight-decay 0.1 --warmup-init-lr 0.01 --max-update 4"
    )
    flags += f" --save-interval-updates 1 --disable-validation --finetune-from-model {parent} --save-dir {tmp_path}"
    result = run_process(get_faulty_train_command("log_all_reduce_sizes", data, flags))

    before = load_weights(tmp_path / "checkpoint_1_3.pt")
    after = load_weights(tmp_path / "checkpoint_1_4.pt")
    changed_names = find_changed_weights(after, before)
    active_names = [
        name for name in after if "encoder.layers.0.adapters.en." in name or "decoder.layers.0.adapters.fa." in name
    ]
    assert len(changed_names) >= 10
    assert set(changed_names) <= set(active_names)

    # A message has the active adapters' tensors, padded to multiples of 64 elements, plus four sums and two flags.
    message_size = sum(math.ceil(after[name].numel() / 64) * 64 for name in active_names) + 6
    message_count = 2 * 4  # workers * updates
    assert sum(map(int, result.stderr.split())) == message_count * message_size


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "srun on one node", "flags"])
def test_two_nodes_match_one_worker_with_update_freq(data, tmp_path, launcher):
    flags = f"{data} {BILINGUAL} {REPRODUCIBLE} --cpu --max-update 3"
    run_command("train", flags, "--update-freq 2 --save-dir", tmp_path / "expected")

    flags += f" --save-dir {tmp_path}/actual"
    port = find_free_port()
    with start_node(launcher, 0, port, flags) as rank_0, start_node(launcher, 1, port, flags) as rank_1:
        rank_0_stdout, rank_0_stderr = rank_0.communicate(timeout=200)
        rank_1_stdout, rank_1_stderr = rank_1.communicate(timeout=200)
    assert rank_0.returncode == 0, rank_0_stderr + rank_1_stderr
    assert rank_1.returncode == 0, rank_1_stderr
    assert "training with 2 worker(s)" in rank_0_stdout
    assert rank_1_stdout == ""
    assert_close_weights(tmp_path / "expected", tmp_path / "actual")


def test_worker_splits_its_batch_when_out_of_memory(data, tmp_path):
    flags = f"{data} {BILINGUAL} {REPRODUCIBLE} --max-update 3"
    run_command("train", flags, "--update-freq 2 --save-dir", tmp_path / "expected")
    command = get_faulty_train_command(
        "out_of_memory_on_large_batches", flags, TWO_WORKERS, "--save-dir", tmp_path / "actual"
    )
    assert "worker 1 ran out of memory in update 1" in run_process(command).stderr
    assert_close_weights(tmp_path / "expected", tmp_path / "actual")


def test_out_of_memory_on_one_sentence_stops_all_workers(data):
    command = get_faulty_train_command("out_of_memory_on_all_batches", data, BILINGUAL, TWO_WORKERS, "--no-save")
    result = run_process(command, check=False)
    assert result.status == 1
    assert "Traceback" not in result.stderr
    assert "error: worker 1: out of memory in update 1, even for one sentence" in result.stderr.splitlines()[-1]
