"""Starting, observing and waiting for subprocesses."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from helpers import ROOT, split_arguments

TWO_WORKERS = "--cpu --distributed-world-size 2"


def get_faulty_train_command(fault, *parts):
    """Return the arguments that run fairseq-train with `fault`, a key of `faulty_train.FAULTS`."""
    return [sys.executable, ROOT / "tests/faulty_train.py", fault, *split_arguments(*parts)]


@contextmanager
def start_process(arguments, env=None):
    """Start a process in a new session. On exit, kill its process group if the process is still running."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_output(process, text):
    """Consume the stdout of `process` up to and including the next line that contains `text`."""
    assert any(text in line for line in process.stdout), process.stderr.read()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} seconds"
        time.sleep(0.01)


def get_child_pids(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return [int(pid) for pid in children.split()]


def is_running(pid):
    """Return whether the process exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
