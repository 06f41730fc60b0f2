"""Running a toolkit's command, and recording its timestamped output and peak memory."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_ERROR_LINE_COUNT = 30


@dataclass(frozen=True)
class ProcessResult:
    lines: list[tuple[float, str]]  # (seconds since the process started, line)
    seconds: float
    gigabytes: float  # peak resident memory

    def parse_report(self) -> dict[str, Any]:
        """The last JSON line, which is the return value of a job."""
        return json.loads(next(line for _, line in reversed(self.lines) if line.startswith("{")))

    def parse_updates(self) -> list[tuple[float, dict[str, Any]]]:
        """The train_inner log records, with their timestamps."""
        lines = [(seconds, line) for seconds, line in self.lines if "train_inner | {" in line]
        return [(seconds, json.loads(line[line.index("{") :])) for seconds, line in lines]


class CommandError(Exception):
    """A process failed or timed out. The message ends with the last lines of its output."""

    def __init__(self, summary: str, run: ProcessResult) -> None:
        super().__init__("\n".join([summary, *(line for _, line in run.lines[-_ERROR_LINE_COUNT:])]))
        self.run = run


@dataclass
class Toolkit:
    work_directory: Path
    upstream: Path | None = None  # None for a checkout of this project
    checkout: Path = ROOT  # the directory that contains the package fairseq
    environment: dict[str, str] = field(default_factory=dict)  # extra environment variables for every process
    timeout: float | None = None  # in seconds, per process
    log_path: Path | None = None  # the output of every process is appended to this file

    def run(self, command: str, flags: str, **environment: str) -> ProcessResult:
        """Paths in `flags` are relative to `work_directory`."""
        if self.upstream:
            program = [str(self.upstream / f"bin/fairseq-{command}")]
        else:
            program = [sys.executable, "-m", "fairseq.cli", command]
        return self._run_process([*program, *shlex.split(flags)], environment)

    def run_job(self, job: Callable[..., object], **settings: Any) -> ProcessResult:
        """Call `job`, a function of `scripts.benchmark.jobs`, in a new process. `settings` are passed as JSON."""
        return self.run_module(job.__module__, job.__name__, json.dumps(settings))

    def run_module(self, module: str, *arguments: str) -> ProcessResult:
        return self._run_process([sys.executable, "-m", module, *arguments], {})

    @contextmanager
    def run_server(self, module: str, *arguments: str) -> Iterator[int]:
        """Yield the port of the URL that the process prints when it is ready. On exit, kill the process."""
        summary = _log_command([module, *arguments])
        with self._start_process([sys.executable, "-m", module, *arguments], {}) as process:
            lines, output = [], iter(process.stdout or [])
            try:
                for line in output:
                    lines.append((0.0, line.rstrip("\n")))
                    if match := re.search(r" at http://127\.0\.0\.1:(\d+)", line):
                        break
                else:
                    raise CommandError(f"the server did not start: {summary}", ProcessResult(lines, 0, 0))
                # A full pipe would block the server.
                errors = (line for line in output if " | INFO | " not in line)
                reader = threading.Thread(target=sys.stderr.writelines, args=(errors,))
                reader.start()
                yield int(match[1])
            finally:
                process.kill()
                process.wait()
            reader.join()

    def _start_process(self, arguments: list[str], environment: dict[str, str]) -> subprocess.Popen[str]:
        if self.upstream:
            defaults = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
        else:
            search_path = [str(self.checkout), str(ROOT), os.environ.get("PYTHONPATH")]
            defaults = {"PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, search_path)))}
        return subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            cwd=self.work_directory,
            env=os.environ | defaults | self.environment | environment | {"PYTHONUNBUFFERED": "1"},
        )

    def _run_process(self, arguments: list[str], environment: dict[str, str]) -> ProcessResult:
        summary = _log_command(arguments)
        start = time.perf_counter()
        with self._start_process(arguments, environment) as process:
            watchdog = threading.Timer(self.timeout or threading.TIMEOUT_MAX, os.kill, (process.pid, signal.SIGKILL))
            watchdog.start()
            try:
                lines = [(time.perf_counter() - start, line.rstrip("\n")) for line in process.stdout or []]
            finally:
                watchdog.cancel()
            _, status, usage = os.wait4(process.pid, 0)
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        run = ProcessResult(lines, time.perf_counter() - start, usage.ru_maxrss * bytes_per_unit / 1e9)
        if self.log_path:
            output = "".join(f"{seconds:7.2f} {line}\n" for seconds, line in lines)
            with self.log_path.open("a", encoding="utf-8") as log:
                log.write(f"$ {shlex.join(arguments)}\n{output}")
        if status and self.timeout and run.seconds >= self.timeout:
            raise CommandError(f"timeout after {self.timeout:g} s: {summary}", run)
        if status:
            raise CommandError(f"exit status {os.waitstatus_to_exitcode(status)}: {summary}", run)
        return run


def _log_command(arguments: list[str]) -> str:
    """Print a summary of the command line, and return it."""
    summary = textwrap.shorten(" ".join([Path(arguments[0]).name, *arguments[1:]]), 120)
    sys.stderr.write(f"{time.strftime('%X')} {summary}\n")
    return summary


def format_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join(map(format_row, [header, ["---"] * len(header), *rows]))
