"""Measurements, their comparison with a peer's, and the table and chart that show them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from scripts.benchmark.commands import format_table


class Measurement(NamedTuple):
    value: float
    unit: str  # a rate if it contains a slash, and otherwise a duration
    gigabytes: float | None = None
    note: str = ""

    @property
    def speed(self) -> float:
        return self.value if "/" in self.unit else 1 / self.value

    def __str__(self) -> str:
        number = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        memory = "" if self.gigabytes is None else f"{self.gigabytes:.2f} GB"
        return ", ".join(filter(None, [f"{number} {self.unit}", memory, self.note]))


class Comparison(NamedTuple):
    title: str
    measurement: Measurement
    peer_name: str = ""
    peer_measurement: Measurement | None = None
    target_speedup: float | None = None

    @property
    def speedup(self) -> float | None:
        return self.measurement.speed / self.peer_measurement.speed if self.peer_measurement else None


def measure_best[Key](round_count: int, runs: Mapping[Key, Callable[[], Measurement]]) -> dict[Key, Measurement]:
    """The fastest result of every run. Runs are interleaved, so that temporary machine load affects all of them."""
    rounds = [{key: run() for key, run in runs.items()} for _ in range(round_count)]
    return {key: select_fastest(measurements[key] for measurements in rounds) for key in runs}


def select_fastest(measurements: Iterable[Measurement]) -> Measurement:
    return max(measurements, key=lambda measurement: measurement.speed)


def select_fastest_by_prefix(measurements: Mapping[str, Measurement], prefix: str) -> Measurement:
    return select_fastest(measurement for name, measurement in measurements.items() if name.startswith(prefix))


def format_comparisons(comparisons: Sequence[Comparison]) -> str:
    header = ["Work", "fairseq-adapters", "Peer", "Times as fast", "Target"]
    return format_table(header, [_build_row(comparison) for comparison in comparisons])


def _build_row(comparison: Comparison) -> list[object]:
    speedup = comparison.speedup
    if speedup is None:
        return [comparison.title, comparison.measurement, "", "", ""]
    return [
        comparison.title,
        comparison.measurement,
        f"{comparison.peer_name}: {comparison.peer_measurement}",
        f"{speedup:.1f}" if speedup > 1.1 else f"{speedup:.2f}",
        comparison.target_speedup or "",
    ]


def draw_chart(comparisons: Sequence[Comparison], path: Path) -> None:
    """Plot the comparisons that have a peer and a target. Does nothing if matplotlib is not installed."""
    labels, speedups, targets = [], [], []
    for comparison in reversed(comparisons):
        if comparison.speedup and comparison.target_speedup:
            labels.append(f"{comparison.title.replace('`', '')}\nvs. {comparison.peer_name}")
            speedups.append(comparison.speedup)
            targets.append(comparison.target_speedup)
    if not labels or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure((8, 0.45 * len(labels) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, speedups, 0.6, color="#7fb2d6")
    axes.bar_label(bars, fmt="%.1f", padding=4)
    axes.scatter(targets, labels, s=250, color="black", marker="|", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("times as fast as the peer")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
