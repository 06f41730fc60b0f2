"""--wandb-project, against the real library in offline mode."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import pytest
from helpers import MULTILINGUAL, get_error_message, invoke_command, run_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import LAST_CHECKPOINT, SHORT_EPOCHS, load_update_count

from fairseq.training.trainer import Trainer

FLAGS = f"{SHORT_EPOCHS} --log-interval 1 --wandb-project tests"

# A .wandb file is a LevelDB log with a file header. Records are split into fragments, which do not cross blocks.
FILE_HEADER_SIZE, BLOCK_SIZE = 7, 32768
FRAGMENT_HEADER = struct.Struct("<IHB")  # checksum, length, type
FINAL_FRAGMENT_TYPES = (1, 4)


@dataclass
class StoredRun:
    id: str
    project: str
    name: str
    config: dict
    history: dict  # {step: {key: value}}
    exit_code: int


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The library, offline and without telemetry, with all of its files under `tmp_path`."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    library = pytest.importorskip("wandb")
    yield library
    library.teardown()  # the library caches the environment variables


def read_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), FILE_HEADER_SIZE, b""
    while offset + FRAGMENT_HEADER.size <= len(content):
        if (remaining_size := BLOCK_SIZE - offset % BLOCK_SIZE) < FRAGMENT_HEADER.size:
            offset += remaining_size
            continue
        _, length, fragment_type = FRAGMENT_HEADER.unpack_from(content, offset)
        offset += FRAGMENT_HEADER.size + length
        payload += content[offset - length : offset]
        if fragment_type in FINAL_FRAGMENT_TYPES:
            yield Record.FromString(payload)
            payload = b""


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_runs(wandb, directory):
    """Return the runs stored in `directory`, oldest first."""
    wandb.teardown()  # flushes the files
    runs = []
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        records = list(read_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        rows = [record.history for record in records if record.HasField("history")]
        history = {row.step.num: decode_items(row.item) for row in rows}
        (exit_code,) = [record.exit.exit_code for record in records if record.HasField("exit")]
        runs.append(
            StoredRun(run.run_id, run.project, run.display_name, decode_items(run.config.update), history, exit_code)
        )
    return runs


def test_wandb_receives_the_tensorboard_scalars_and_the_explicit_flags(data, tmp_path, wandb):
    flags = f"--max-update 2 --log-interval 1 --save-dir {tmp_path}/my-run --tensorboard-logdir {tmp_path}/events"
    run_command("train", data, MULTILINGUAL, flags, "--wandb-project tests")
    (run,) = read_runs(wandb, tmp_path)
    assert (run.project, run.name, run.exit_code) == ("tests", "my-run", 0)
    assert run.config["max_update"] == 2
    assert run.config["save_dir"] == f"{tmp_path}/my-run"
    assert "de-en" in run.config["lang_pairs"]
    assert "max_epoch" not in run.config

    expected = {}
    for split in ("train_inner", "train", "valid"):
        events = EventAccumulator(str(tmp_path / "events" / split)).Reload()
        for tag in events.Tags()["scalars"]:
            expected |= {(event.step, f"{split}/{tag.replace('/', ':')}"): event.value for event in events.Scalars(tag)}
    actual = {(step, key): value for step, row in run.history.items() for key, value in row.items() if key[0] != "_"}
    assert {(1, "train_inner/loss"), (2, "train/loss"), (2, "valid/loss"), (2, "valid/de-en:loss")} <= actual.keys()
    assert actual == pytest.approx(expected, rel=1e-5)


def test_validate_logs_at_the_checkpoint_update_under_wandb_name(data, parent, tmp_path, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_NAME", "custom-name")
    result = run_command("validate", data, "--log-format json --wandb-project tests --path", parent)
    (run,) = read_runs(wandb, tmp_path)
    assert (run.name, run.exit_code) == ("custom-name", 0)
    actual_loss = run.history[load_update_count(parent)]["valid/loss"]
    assert actual_loss == pytest.approx(result.get_metrics("valid_loss")[0], abs=0.001)


def test_resume_continues_the_wandb_run_and_rollback_starts_another(data, tmp_path, wandb):
    flags = f"{data} {FLAGS} --save-interval-updates 1 --save-dir {tmp_path}/run"
    run_command("train", flags, "--max-update 1")
    run_command("train", flags, "--max-update 2")
    run_command("train", flags, "--max-update 2 --restore-file checkpoint_1_1.pt")
    first, resumed, rolled_back = read_runs(wandb, tmp_path)
    assert first.id == resumed.id != rolled_back.id
    assert [list(run.history) for run in (first, resumed, rolled_back)] == [[1], [2], [2]]


def test_run_is_finished_as_failed_after_an_error(data, tmp_path, wandb):
    flags = "--lr-scheduler fixed --warmup-updates 0 --lr 1e30 --max-update 9 --no-save"
    assert "diverged" in get_error_message("train", data, FLAGS, flags)
    (run,) = read_runs(wandb, tmp_path)
    assert run.exit_code == 1
    assert "train_inner/loss" in run.history[1]


def test_run_is_finished_after_sigterm(data, tmp_path, wandb, monkeypatch):
    original_update = Trainer.update

    def update_after_sigterm(*arguments, **keywords):
        signal.raise_signal(signal.SIGTERM)
        return original_update(*arguments, **keywords)

    monkeypatch.setattr(Trainer, "update", update_after_sigterm)
    assert invoke_command("train", data, FLAGS, "--max-update 9 --no-save").status == 128 + signal.SIGTERM
    (run,) = read_runs(wandb, tmp_path)
    assert (list(run.history), run.exit_code) == ([1], 0)


def test_init_error_fails_before_the_first_update(data, tmp_path, wandb):
    result = invoke_command("train", data, FLAGS, "--wandb-project a/b --max-update 1 --save-dir", tmp_path / "run")
    assert result.status == 1
    assert "error: --wandb-project a/b: wandb.init failed: " in result.stderr.splitlines()[-1]
    assert not result.get_records("loss")
    assert not (tmp_path / "run").exists()


def test_errors_in_log_and_finish_do_not_stop_training(data, tmp_path, wandb, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionResetError("connection lost")

    monkeypatch.setattr(wandb.Run, "log", raise_connection_error)
    monkeypatch.setattr(wandb.Run, "finish", raise_connection_error)
    result = run_command("train", data, FLAGS, "--max-update 3 --save-dir", tmp_path / "run")
    assert result.stderr.count("connection lost; continuing without W&B output") == 1
    assert result.stderr.count("cannot finish the run in --wandb-project tests") == 1
    assert load_update_count(tmp_path / "run" / LAST_CHECKPOINT) == 3


def test_crash_of_the_service_process_does_not_stop_training(data, tmp_path, wandb, monkeypatch):
    service_processes, original_update = [], Trainer.update

    class RecordingPopen(subprocess.Popen):
        def __init__(self, arguments, *positional, **keywords):
            super().__init__(arguments, *positional, **keywords)
            if str(arguments[0]).endswith("wandb-core"):
                service_processes.append(self)

    def update_after_crash(*arguments, **keywords):
        (process,) = service_processes
        if process.poll() is None:
            time.sleep(1)  # with unread requests in the socket, the next write would not raise SIGPIPE
            process.kill()
            process.wait()
        return original_update(*arguments, **keywords)

    monkeypatch.setattr(subprocess, "Popen", RecordingPopen)
    monkeypatch.setattr(Trainer, "update", update_after_crash)
    result = invoke_command("train", data, FLAGS, "--max-update 4 --save-dir", tmp_path / "run")
    with suppress(ConnectionError):
        wandb.teardown()
    assert result.status == 0
    assert result.stderr.count("continuing without W&B output") == 1
    assert load_update_count(tmp_path / "run" / LAST_CHECKPOINT) == 4


def test_library_is_required_only_with_the_flag(data, parent, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)  # makes the import fail
    assert "pip install '.[wandb]'" in get_error_message("train", data, FLAGS, "--save-dir", tmp_path / "run")
    assert "pip install '.[wandb]'" in get_error_message("validate", data, "--wandb-project tests --path", parent)
    assert os.listdir(tmp_path) == []
    assert run_command("train", data, SHORT_EPOCHS, "--max-update 1 --no-save").get_metrics("train_num_updates") == [1]
