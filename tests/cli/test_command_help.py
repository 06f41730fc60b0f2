"""The --help output of `python -m fairseq.cli COMMAND`."""

import sys

import pytest
from helpers import run_process

COMMANDS = "preprocess train generate interactive translate score validate evaluate adapters".split()
RUN_WITHOUT_TORCH_OR_NUMPY = """
import runpy, sys
sys.modules["torch"] = sys.modules["numpy"] = None
runpy.run_module("fairseq.cli", run_name="__main__")"""


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_neither_torch_nor_numpy_and_is_under_120_lines(command):
    result = run_process([sys.executable, "-c", RUN_WITHOUT_TORCH_OR_NUMPY, command, "--help"])
    assert 10 < len(result.stdout.splitlines()) < 120
