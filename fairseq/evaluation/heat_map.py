"""An evaluation's BLEU scores as a heat map of source by target language."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fairseq.errors import import_optional_library
from fairseq.utils.files import write_atomically

_MAX_LABELED_LANGUAGES = 12  # with more, the cells are too small for their values
_COLOR_RANGE_FACTOR = 1.6  # keeps the darkest cell light enough for its label


@dataclass(frozen=True)
class _PanelRow:
    title: str
    values: np.ndarray  # [system, source, target], NaN for a direction without a result
    colormap: str
    color_range: tuple[float, float]
    number_format: str


def draw_heat_map(report: dict[str, Any], path: Path) -> None:
    """Write a PNG file with a panel of BLEU for each system and, below it, the gain over the first baseline."""
    names, directions = list(report["systems"]), report["directions"].values()
    sources = sorted({direction["source"] for direction in directions})
    targets = sorted({direction["target"] for direction in directions})
    bleu = np.full((len(names), len(sources), len(targets)), np.nan)
    for direction in directions:
        source_index, target_index = sources.index(direction["source"]), targets.index(direction["target"])
        for name, metrics in direction["systems"].items():
            bleu[names.index(name), source_index, target_index] = metrics["bleu"]
    rows = [_PanelRow("BLEU", bleu, "Blues", (0, _COLOR_RANGE_FACTOR * np.nanmax(bleu) + 1), ".1f")]
    if len(names) > 1:
        baseline = report["baselines"][0]
        gains = bleu - bleu[names.index(baseline)]
        limit = _COLOR_RANGE_FACTOR * np.abs(np.nan_to_num(gains)).max(initial=1)
        rows.append(_PanelRow(f"over {baseline}", gains, "RdBu", (-limit, limit), "+.1f"))

    panel_inches = min(0.8 + 0.45 * max(len(sources), len(targets)), 8)
    figure_size = panel_inches * len(names) + 0.6, panel_inches * len(rows)
    figure = import_optional_library("matplotlib.figure", "evaluate").Figure(figure_size, layout="constrained")
    for row, row_axes in zip(rows, figure.subplots(len(rows), len(names), squeeze=False), strict=True):
        for axes, name, values in zip(row_axes, names, row.values, strict=True):
            axes.set_title(name, fontsize=9)
            image = _draw_panel(axes, values, row, sources, targets)
        figure.colorbar(image, ax=row_axes, label=row.title, shrink=0.8, pad=0.01)
    figure.supxlabel("target", fontsize=9)
    figure.supylabel("source", fontsize=9)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=100)


def _draw_panel(axes: Any, values: np.ndarray, row: _PanelRow, sources: list[str], targets: list[str]) -> Any:
    """Draw one system's `values` on `axes`, and return matplotlib's image."""
    image = axes.imshow(values, row.colormap, vmin=row.color_range[0], vmax=row.color_range[1])
    axes.set_xticks(range(len(targets)), targets, fontsize=8, rotation=90 if max(map(len, targets)) > 3 else 0)
    axes.set_yticks(range(len(sources)), sources, fontsize=8)
    if max(values.shape) <= _MAX_LABELED_LANGUAGES:
        for y, x in np.argwhere(np.isfinite(values)):
            axes.text(x, y, format(values[y, x], row.number_format), ha="center", va="center", fontsize=8)
    return image
