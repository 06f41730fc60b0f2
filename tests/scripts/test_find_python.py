"""Interpreter selection in scripts/find_python.sh."""

import sys

import pytest
from helpers import ROOT, run_process, write_lines


@pytest.fixture
def find_python(tmp_path):
    interpreters = {
        "working": f'exec "{sys.executable}" "$@"',
        "broken": "exit 127",
        # Like a pyenv shim, this fails in a directory with a .python-version that names a missing release.
        "shim": f'[ ! -f .python-version ] && exec "{sys.executable}" "$@"',
        "old": f'exec "{sys.executable}" -c "import sys; sys.version_info = (3, 11, 9); $2"',
    }
    for name, script in interpreters.items():
        write_lines(tmp_path / name, ["#!/bin/sh", script]).chmod(0o755)
    write_lines(tmp_path / ".python-version", ["3.14"])

    def call_find_python(*names):
        script = 'set -euo pipefail; source "$0"; find_python "$@"'
        arguments = ["bash", "-c", script, ROOT / "scripts/find_python.sh", *(tmp_path / name for name in names)]
        return run_process(arguments, cwd=tmp_path, check=False)

    return call_find_python


@pytest.mark.parametrize("names", [["missing", "broken", "old", "working"], ["missing", "shim"]])
def test_first_usable_interpreter_is_selected(find_python, names):
    result = find_python(*names)
    assert result.status == 0
    assert result.stdout == f"{sys.executable}\n"
    assert result.stderr == ""


def test_no_usable_interpreter_fails_with_a_one_line_error(find_python):
    result = find_python("missing", "broken", "old")
    assert result.status == 1
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert "Python 3.12 or later" in result.stderr
