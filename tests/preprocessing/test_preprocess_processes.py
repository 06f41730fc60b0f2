"""The worker processes and the directory lock of fairseq-preprocess."""

import os
import signal
import sys
from contextlib import ExitStack

import pytest
from helpers import get_installed_command, run_command, split_arguments, write_lines
from process_helpers import get_child_pids, is_running, start_process, wait_for_output, wait_until

from fairseq.utils.files import lock_directory

# fairseq-preprocess, with the function that argv[1] names replaced by one that prints "blocked" and sleeps.
BLOCKING_PREPROCESS = """
import os, pydoc, sys, time
from fairseq.cli.main import run_program
def block_worker(*arguments, **keywords):
    os.write(1, b"blocked\\n")
    time.sleep(300)
class_path, _, method_name = sys.argv[1].rpartition(".")
setattr(pydoc.locate(class_path), method_name, block_worker)
os.sched_getaffinity = lambda _: {0, 1}
sys.exit(run_program("preprocess", sys.argv[2:]))
"""
BLOCKED_FUNCTIONS = {
    "binarization": "fairseq.text.dictionary.Dictionary.encode",
    "vocabulary training": "sentencepiece.SentencePieceTrainer.train",
}
EXPECTED_RETURN_CODES = {"parent killed": -9, "worker killed": 1, "ctrl-c": 130, "sigterm": 143}


def send_signal(event, parent_pid, worker_pid):
    match event:
        case "parent killed":
            os.kill(parent_pid, signal.SIGKILL)
        case "worker killed":
            os.kill(worker_pid, signal.SIGKILL)
        case "ctrl-c":
            os.killpg(parent_pid, signal.SIGINT)
        case "sigterm":
            os.kill(parent_pid, signal.SIGTERM)


@pytest.mark.parametrize("stage", BLOCKED_FUNCTIONS)
@pytest.mark.parametrize("event", EXPECTED_RETURN_CODES)
def test_interrupted_preprocessing_leaves_no_process_or_lock(tmp_path, stage, event):
    if stage == "binarization":
        line_count, flags = 1100, "-s de -t en"
    else:
        line_count, flags = 9, "--lang-pairs de-en --vocab-size 300"
    for language in ("de", "en"):
        write_lines(tmp_path / f"train.{language}", ["word " * 200] * line_count)
    flags += f" --workers 2 --trainpref {tmp_path}/train --destdir {tmp_path}/bin"

    arguments = [sys.executable, "-c", BLOCKING_PREPROCESS, BLOCKED_FUNCTIONS[stage], *split_arguments(flags)]
    with start_process(arguments) as process:
        wait_for_output(process, "blocked")
        worker_pids = get_child_pids(process)
        send_signal(event, process.pid, worker_pids[-1])
        _, stderr = process.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, worker_pids)))

    assert process.returncode == EXPECTED_RETURN_CODES[event]
    if event == "worker killed":
        assert "error: a worker process was killed by SIGKILL" in stderr
    else:
        assert stderr == ""
    if event == "parent killed":
        assert run_command("preprocess", flags).stderr == ""
        assert list((tmp_path / "bin").glob(".*")) == []
    else:
        assert not (tmp_path / "bin").exists()


def test_waiting_for_the_destdir_lock_is_reported(tmp_path):
    write_lines(tmp_path / "train.de", ["ein Hund"])
    flags = f"-s de --only-source --trainpref {tmp_path}/train --destdir {tmp_path}/bin"
    with ExitStack() as lock:
        lock.enter_context(lock_directory(tmp_path / "bin", wait=False))
        with start_process(get_installed_command("preprocess", flags)) as process:
            assert "waiting for another run" in process.stderr.readline()
            lock.close()
            assert process.wait(60) == 0
