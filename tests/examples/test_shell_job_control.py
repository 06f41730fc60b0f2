"""The example shell scripts, with stubs for the commands that they start."""

import os

import pytest
from helpers import ROOT, run_process, split_arguments, write_lines
from process_helpers import is_running, wait_until


def run_script_with_stubs(script_name, flags, stubs, directory, env=None):
    """Run an example script in `directory`. `stubs` maps command names to the Bash code that replaces them."""
    for name, body in stubs.items():
        write_lines(directory / name, ["#!/bin/bash", body]).chmod(0o755)
    environment = {"PATH": f"{directory}:{os.environ['PATH']}"} | (env or {})
    arguments = ["bash", ROOT / "examples/adapters" / script_name, *split_arguments(flags)]
    return run_process(arguments, env=environment, cwd=directory, check=False)


def test_slurm_script_requeues_at_the_time_limit(tmp_path):
    stubs = {
        "srun": """
            trap 'sleep 0.2; exit 143' USR1
            echo $$ > step
            kill -USR1 $PPID
            for _ in $(seq 100); do sleep 0.05; done""",
        "scancel": "kill -USR1 $(cat step)",
        "scontrol": 'echo "$@"',
    }
    result = run_script_with_stubs("slurm.sh", "", stubs, tmp_path, {"SLURM_JOB_ID": "7"})
    assert result.status == 143
    assert result.stdout == "requeue 7\n"


def test_evaluation_script_terminates_its_jobs_when_one_fails(tmp_path):
    # The job for `slow` records its pid and sleeps. The job for `bad` then fails.
    generate_stub = """
        if [[ $* != *bad/* ]]; then
            echo $$ > pid
            exec sleep 300 2>&-
        fi
        until [[ -s pid ]]; do sleep 0.01; done
        exit 3"""
    stubs = {"fairseq-generate": generate_stub}
    result = run_script_with_stubs("evaluate.sh", "out de-en de-en bad slow", stubs, tmp_path)
    assert result.status == 3
    slow_job_pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not is_running(slow_job_pid))


@pytest.mark.parametrize(
    ("pairs", "flags", "expected_count"),
    [("de-en,en-de,en-fr,fr-en", "", 1), ("de-en,fa-en", "", 0), ("en-de,en-fr", "--encoder-langtok tgt", 0)],
)
def test_recipe_adds_a_language_token_for_several_targets(tmp_path, pairs, flags, expected_count):
    stubs = {"fairseq-preprocess": "mkdir out", "fairseq-train": 'echo "$@"; exit 1'}
    result = run_script_with_stubs("recipe.sh", f"raw out {flags}", stubs, tmp_path, {"PAIRS": pairs})
    assert "--max-epoch 45" in result.stdout
    assert result.stdout.count("--decoder-langtok") == expected_count
