"""The processes of a training job terminate together, and a blocked rendezvous is reported."""

import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import BILINGUAL, get_error_message, get_installed_command, split_arguments
from process_helpers import TWO_WORKERS, get_child_pids, is_running, start_process, wait_for_output, wait_until

# Values as /proc/net/tcp encodes them.
LISTEN_STATE = "0A"
LOOPBACK_ADDRESS = "0100007F"


def get_worker_pids(process):
    return [pid for pid in get_child_pids(process) if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def get_listening_addresses(pids):
    """Return the local addresses of the listening TCP sockets that the processes in `pids` have open."""
    sockets = {os.readlink(path) for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_socket()}
    addresses = set()
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/net/{table}").read_text().splitlines()[1:]:
            fields = line.split()
            local_address, state, inode = fields[1], fields[3], fields[9]
            if state == LISTEN_STATE and f"socket:[{inode}]" in sockets:
                addresses.add(local_address.partition(":")[0])
    return addresses


@pytest.mark.parametrize("killed_process", ["worker", "launcher"])
def test_job_binds_loopback_locks_save_dir_and_exits_when_a_process_is_killed(data, tmp_path, killed_process):
    flags = f"{data} {BILINGUAL} --log-interval 1 --save-dir {tmp_path}"
    with start_process(get_installed_command("train", flags, TWO_WORKERS), {"GLOO_SOCKET_IFNAME": ""}) as process:
        wait_for_output(process, "train_inner")
        worker_pids = get_worker_pids(process)
        assert get_listening_addresses([process.pid, *worker_pids]) == {LOOPBACK_ADDRESS}
        assert "another run is writing" in get_error_message("train", flags)
        os.kill(worker_pids[1] if killed_process == "worker" else process.pid, signal.SIGKILL)
        _, stderr = process.communicate(timeout=30)
    assert not any(map(is_running, worker_pids))
    assert "Traceback" not in stderr
    if killed_process == "worker":
        assert process.returncode == 1
        assert "worker 1 was killed by SIGKILL" in stderr


def test_blocked_rendezvous_warns_and_exits_on_sigterm(tmp_path):
    program = """
import sys
from fairseq.distributed import launch
from fairseq.cli.main import run_program
launch._WAIT_WARNING_SECONDS = 0.5
sys.exit(run_program("train"))
"""
    flags = f"data {BILINGUAL} --cpu --distributed-init-method file://{tmp_path}/store"
    arguments = [sys.executable, "-c", program, *split_arguments(flags)]
    with start_process(arguments, {"RANK": "1", "WORLD_SIZE": "2"}) as process:
        assert any("rank 1 is still waiting for all 2 ranks" in line for line in process.stderr)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_rank_exits_when_torchrun_is_killed(tmp_path):
    # The shell is a stub for torchrun. The placement is mocked, so that the rendezvous uses a file instead of a port.
    program = f"""
from fairseq.distributed import launch
from fairseq.cli.main import run_program
launch.find_placement = lambda _: launch.Placement(launch.Workers(0, 2), 1, "file://{tmp_path}/store")
run_program("train")
"""
    flags = f"data {BILINGUAL} --cpu"
    arguments = ["bash", "-c", '"$@" & wait', "bash", sys.executable, "-c", program, *split_arguments(flags)]
    with start_process(arguments, {"TORCHELASTIC_RUN_ID": "run"}) as process:
        wait_for_output(process, "waiting for 2 workers")
        (rank_pid,) = get_child_pids(process)
        process.kill()
        wait_until(lambda: not is_running(rank_pid))
