"""Training that is interrupted by a signal, a closed pipe or a full disk. FAIRSEQ_TEST_KILLS sets the SIGKILL count."""

import os
import random
import signal
import time

import pytest
from helpers import (
    BILINGUAL,
    MULTILINGUAL,
    assert_same_weights,
    get_installed_command,
    load_weights,
    read_directory,
    run_command,
    run_process,
)
from process_helpers import TWO_WORKERS, get_faulty_train_command, start_process, wait_for_output
from training_helpers import BEST_CHECKPOINT, LAST_CHECKPOINT, load_update_count

KILL_COUNT = int(os.environ.get("FAIRSEQ_TEST_KILLS", 3))
NO_PERIODIC_SAVES = "--log-interval 1 --save-interval 1000 --disable-validation"


def has_partial_file(directory):
    return any(directory.glob(".*.partial"))


def wait_for_checkpoint_write(process, directory):
    while not has_partial_file(directory) and process.poll() is None:
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("signal_number", "worker_flags"),
    [(signal.SIGTERM, TWO_WORKERS), (signal.SIGUSR1, ""), (signal.SIGINT, TWO_WORKERS)],
)
def test_signal_completes_the_update_and_saves(data, tmp_path, signal_number, worker_flags):
    flags = f"{data} {BILINGUAL} {worker_flags} {NO_PERIODIC_SAVES} --save-dir {tmp_path}"
    with start_process(get_installed_command("train", flags)) as process:
        wait_for_output(process, '"num_updates": "2"')
        if signal_number == signal.SIGINT:  # a terminal sends it to the whole process group
            os.killpg(process.pid, signal_number)
        else:
            os.kill(process.pid, signal_number)
        remaining_stdout = process.stdout.read()
        assert process.wait(60) == 128 + signal_number
        assert process.stderr.read() == ""
    saved_update_count = load_update_count(tmp_path / LAST_CHECKPOINT)
    assert saved_update_count >= 2
    assert "interrupted" in remaining_stdout
    assert f'"num_updates": "{saved_update_count + 1}"' not in remaining_stdout
    assert os.listdir(tmp_path) == [LAST_CHECKPOINT]


@pytest.mark.parametrize("mode", ["parent", "adapters on two workers"])
def test_resume_after_repeated_sigkill_reproduces_weights(data, parent, tmp_path, mode):
    flags = f"{data} {MULTILINGUAL} --dropout 0.2 --max-tokens 1200 --max-update {6 * KILL_COUNT + 6} --log-interval 1"
    flags += " --save-interval-updates 2 --keep-interval-updates 2"
    if mode != "parent":
        flags += f" {TWO_WORKERS} --finetune --finetune-from-model {parent}"
    expected_directory, actual_directory = tmp_path / "expected", tmp_path / "actual"
    run_process(get_installed_command("train", flags, "--save-dir", expected_directory))

    rng = random.Random(0)
    interrupted_write_count = 0
    for kill_index in range(KILL_COUNT):
        with start_process(get_faulty_train_command("slow_fsync", flags, "--save-dir", actual_directory)) as process:
            for _ in range(rng.randint(1, 5)):
                wait_for_output(process, "train_inner")
            if kill_index % 2 == 0:
                wait_for_checkpoint_write(process, actual_directory)
            else:
                time.sleep(rng.uniform(0, 0.2))
            os.killpg(process.pid, signal.SIGKILL)
        if has_partial_file(actual_directory):
            interrupted_write_count += 1
        for path in actual_directory.glob("*.pt"):
            assert load_weights(path)
    assert interrupted_write_count > 0

    run_process(get_installed_command("train", flags, "--save-dir", actual_directory))
    assert sorted(os.listdir(actual_directory)) == sorted(os.listdir(expected_directory))
    for name in os.listdir(actual_directory):
        assert_same_weights(actual_directory / name, expected_directory / name)


@pytest.mark.parametrize("worker_flags", ["", TWO_WORKERS])
def test_validation_aborted_by_sigterm_is_repeated_on_resume(data, tmp_path, worker_flags):
    flags = f"{data} {BILINGUAL} {worker_flags} --max-tokens 9000 --batch-size 200 --max-epoch 2 --eval-bleu"
    flags += " --eval-bleu-args '{\"max_len_b\": 3}' --save-dir"
    expected_directory, actual_directory = tmp_path / "expected", tmp_path / "actual"
    expected = run_process(get_installed_command("train", flags, expected_directory))

    interrupted = run_process(
        get_faulty_train_command("sigterm_during_validation", flags, actual_directory), check=False
    )
    assert interrupted.status == 128 + signal.SIGTERM
    assert not interrupted.get_records("valid_loss")
    assert os.listdir(actual_directory) == [LAST_CHECKPOINT]

    resumed = run_process(get_installed_command("train", flags, actual_directory))
    assert resumed.get_metrics("valid_loss") == expected.get_metrics("valid_loss")
    for name in os.listdir(expected_directory):
        assert_same_weights(actual_directory / name, expected_directory / name)


def test_closed_stdout_saves_and_exits_with_sigpipe_status(data, tmp_path):
    flags = f"{data} {BILINGUAL} {NO_PERIODIC_SAVES} --save-dir {tmp_path}"
    # With buffering, unwritten log lines remain when the pipe closes.
    with start_process(get_installed_command("train", flags), {"PYTHONUNBUFFERED": ""}) as process:
        wait_for_output(process, "train_inner")
        process.stdout.close()
        assert process.wait(60) == 128 + signal.SIGPIPE
        assert process.stderr.read() == ""
    assert load_weights(tmp_path / LAST_CHECKPOINT)


@pytest.mark.parametrize("fault", ["file_size_limit", "enospc_during_copy"])
def test_write_failure_preserves_existing_checkpoints(data, tmp_path, fault):
    flags = f"{data} {BILINGUAL} --no-epoch-checkpoints --save-dir {tmp_path}"
    run_command("train", flags, "--max-update 2")
    before = read_directory(tmp_path)

    result = run_process(get_faulty_train_command(fault, flags, "--max-update 6"), check=False)
    assert result.status == 1
    assert "error: cannot write" in result.stderr
    assert "Traceback" not in result.stderr

    after = read_directory(tmp_path)
    assert after.keys() == before.keys()
    assert after[LAST_CHECKPOINT] == before[LAST_CHECKPOINT]
    assert load_weights(tmp_path / BEST_CHECKPOINT)
