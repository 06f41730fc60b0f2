"""Running one timed process, and reading its result."""

import json
import sys
from typing import Any, NamedTuple

from scripts.benchmark.commands import CommandError, ProcessResult, Toolkit
from scripts.benchmark.comparisons import Measurement
from scripts.benchmark.rates import read_training_rate


class TrainingWindow(NamedTuple):
    """Which updates are timed. Both counts are multiples of `log_interval`."""

    warmup_updates: int
    timed_updates: int
    log_interval: int

    @property
    def total_updates(self) -> int:
        return self.warmup_updates + self.timed_updates

    def read_rate(self, run: ProcessResult) -> Measurement:
        return read_training_rate(run, self.warmup_updates, self.log_interval)._replace(gigabytes=None)


SMOKE_TEST_WINDOW = TrainingWindow(4, 4, 2)


def run_job(toolkit: Toolkit, name: str, **settings: Any) -> ProcessResult:
    """Run a function of `scripts.benchmark.gpu.jobs`."""
    return toolkit.run_module("scripts.benchmark.gpu.jobs", name, json.dumps(settings))


def measure_training(toolkit: Toolkit, flags: str, window: TrainingWindow) -> Measurement:
    # The save interval exceeds the epoch count, so the only checkpoint is written after the last log record.
    limits = f"--max-update {window.total_updates} --save-interval {window.total_updates + 1}"
    run = toolkit.run("train", f"{flags} {limits} --log-interval {window.log_interval} --no-save-optimizer-state")
    return window.read_rate(run)._replace(note=f"loss {run.parse_updates()[-1][1]['loss']}")


def measure_translation(toolkit: Toolkit, job: str, **settings: Any) -> Measurement:
    """The fastest pass of a translation job. A peer that fails at a larger batch size keeps its earlier passes."""
    try:
        passes, notes = _read_passes(run_job(toolkit, job, **settings)), []
    except CommandError as error:
        passes, batch_sizes = _read_passes(error.run), settings.get("batch_sizes", [])
        if not passes or len(batch_sizes) < 2:
            raise
        print(error, file=sys.stderr, flush=True)
        notes = [f"failed after batch size {passes[-1]['batch_size']}"]
    best = min(passes, key=lambda record: record["seconds_per_sentence"])
    if settings.get("one_at_a_time"):
        return Measurement(1000 * best["seconds_per_sentence"], "ms")
    notes += [f"batch size {best['batch_size']}"] if "batch_size" in best else []
    notes += [f"BLEU {best['bleu']:.2f}"] if "bleu" in best else []
    return Measurement(1 / best["seconds_per_sentence"], "sentences/s", note=", ".join(notes))


def _read_passes(run: ProcessResult) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in run.lines if line.startswith('{"seconds_per_sentence"')]
