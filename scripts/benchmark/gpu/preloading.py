"""Overlapping a process's imports, which take several seconds, with the measurement before it.

Run as a module, this imports the modules in its arguments, reads `[module, *arguments]` as JSON from standard input,
and continues as `python -m module arguments` would. It exits at the end of the input, and does not initialise CUDA.
"""

import importlib
import json
import runpy
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from scripts.benchmark.commands import Toolkit


@dataclass
class PreloadingToolkit(Toolkit):
    """Keeps one idle process that has imported `modules`. It is not thread-safe."""

    modules: Sequence[str] = ()
    _idle_process: subprocess.Popen[str] = field(init=False)

    def __post_init__(self) -> None:
        self._start_idle_process()

    def close(self) -> None:
        with self._idle_process as process:
            process.kill()

    def _start_idle_process(self) -> None:
        self._idle_process = super()._start_process([sys.executable, "-m", __name__, *self.modules], {})

    def _start_process(self, arguments: list[str], environment: dict[str, str]) -> subprocess.Popen[str]:
        if environment or arguments[:2] != [sys.executable, "-m"]:
            return super()._start_process(arguments, environment)
        process = self._idle_process
        assert process.stdin
        # If an import failed, the process has exited, and the caller reports its output.
        with suppress(BrokenPipeError), process.stdin as stream:
            json.dump(arguments[2:], stream)
        self._start_idle_process()
        return process


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    if request := sys.stdin.read():
        sys.argv = json.loads(request)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
