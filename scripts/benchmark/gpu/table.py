"""Measuring the rows of the table one after another, so that a failure loses only its own cell."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scripts.benchmark.commands import CommandError, format_row, format_table
from scripts.benchmark.comparisons import Measurement

_HEADER = ("Work", "fairseq-adapters", "Peer", "Times as fast", "Target")


class Peer(NamedTuple):
    name: str
    measure: Callable[[], Measurement]
    skip_reason: str = ""  # if it is not empty, `measure` is not called


class Row(NamedTuple):
    title: str
    measure: Callable[[], Measurement]
    peer: Peer | None = None
    target: float | None = None  # our speed divided by the peer's


def measure_rows(rows: Sequence[Row]) -> tuple[str, bool]:
    """Print each row once it is measured. Return the Markdown table, and whether a measurement failed."""
    errors: list[Exception] = []

    def measure_cell(title: str, measure: Callable[[], Measurement]) -> Measurement | str:
        try:
            return measure()
        except Exception as error:
            if error in errors:  # raised again by a step that several rows depend on
                return "FAILED in a prerequisite"
            errors.append(error)
            details = str(error) if isinstance(error, CommandError) else traceback.format_exc()
            print(f"FAILED: {title}\n{details}", file=sys.stderr, flush=True)
            return "FAILED"

    measured_rows = []
    for row in rows:
        start, peer_cell, ratio = time.perf_counter(), "", ""
        measurement = measure_cell(row.title, row.measure)
        if peer := row.peer:
            peer_measurement = peer.skip_reason or measure_cell(f"{row.title}, {peer.name}", peer.measure)
            peer_cell = f"{peer.name}: {peer_measurement}"
            if isinstance(measurement, Measurement) and isinstance(peer_measurement, Measurement):
                ratio = f"{measurement.speed / peer_measurement.speed:.2f}"
        measured_rows.append([row.title, measurement, peer_cell, ratio, row.target or ""])
        print(format_row(measured_rows[-1]).rstrip(), f"({time.perf_counter() - start:.0f} s)", flush=True)
    return format_table(_HEADER, measured_rows), bool(errors)
