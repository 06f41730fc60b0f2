"""A command that reads from a terminal prints a prompt."""

import os
import sys

from helpers import run_command, write_lines


def test_reading_from_a_terminal_prints_a_prompt(tmp_path, monkeypatch):
    reference_path = write_lines(tmp_path / "reference", ["a dog"])
    controller_fd, terminal_fd = os.openpty()
    with open(controller_fd, "wb", buffering=0) as controller, open(terminal_fd) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        controller.write(b"a dog\n\x04")
        result = run_command("score", "--ref", reference_path)
    assert "Ctrl-D ends the input" in result.stderr
