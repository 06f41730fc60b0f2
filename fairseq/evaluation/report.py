"""An evaluation's results as Markdown tables."""

import re
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from fairseq.config.flags import format_flag
from fairseq.config.inference import SearchConfig
from fairseq.evaluation.comparison import METRIC_TITLES, RESAMPLE_COUNT, SIGNIFICANCE_LEVEL, Metrics

# Markdown's inline syntax. An underscore inside a word, as in deu_Latn, is literal.
_MARKDOWN_SYNTAX = re.compile(r"[\\|*`<\[&~$]|(?<![^\W_])_|_(?![^\W_])")
_MISSING_METRIC = "- "  # the space aligns it with values, which end in a significance marker or a space


def format_tables(report: dict[str, Any]) -> str:
    """Return `report`, the content of results.json, as Markdown."""
    has_several_systems = len(report["systems"]) > 1
    # False if Lingua is not installed, or supports none of the target languages.
    has_language_id = any(summary["references"]["wrong_language"] is not None for summary in report["summary"].values())
    sections = [
        _format_metric_table(report, key) for key in METRIC_TITLES if key != "wrong_language" or has_language_id
    ]
    if has_several_systems:
        sections.append(_format_gain_table(report))
    sections.append(_format_parameter_table(report["systems"]))
    sections.append(_format_search_settings({name: system["search"] for name, system in report["systems"].items()}))
    sections.append(_format_overlap(report["directions"]))
    if has_several_systems:
        sections.append(
            f"A star marks a difference from {_escape_markdown(report['baselines'][0])} with p < {SIGNIFICANCE_LEVEL}, "
            f"by a paired bootstrap of {RESAMPLE_COUNT:,} resamples. "
            "(better/worse) counts the directions with such a difference."
        )
    sections.append("\n".join(f"    {signature}" for signature in report["signatures"]))
    return "\n\n".join(sections) + "\n"


def _format_metric_table(report: dict[str, Any], metric_name: str) -> str:
    names, baseline = list(report["systems"]), report["baselines"][0]
    if metric_name == "wrong_language":
        names.append("references")

    def format_row(label: str, metrics_by_name: dict[str, Metrics]) -> list[str]:
        return [label, *(_format_metric(metrics_by_name.get(name), metric_name, baseline) for name in names)]

    rows = []
    for kind, summary in report["summary"].items():
        for pair, direction in report["directions"].items():
            if direction["kind"] == kind:
                rows.append(format_row(pair, direction["systems"] | {"references": direction["references"]}))
        rows.append(format_row(f"mean of {kind}", summary))
    return _format_table([METRIC_TITLES[metric_name], *names], rows)


def _format_gain_table(report: dict[str, Any]) -> str:
    names, rows = list(report["systems"]), []
    for kind, summary in report["summary"].items():
        for baseline in report["baselines"]:
            if baseline in summary:
                comparisons = [summary[name]["against"].get(baseline) if name in summary else None for name in names]
                rows.append([f"{kind}, over {baseline}", *map(_format_gain, comparisons)])
    return _format_table(["Median BLEU gain (better/worse)", *names], rows)


def _format_parameter_table(systems: dict[str, Any]) -> str:
    key_by_label = {"all": "parameters", "in adapters": "adapter_parameters"}
    rows = [[label, *(f"{system[key]:,}" for system in systems.values())] for label, key in key_by_label.items()]
    return _format_table(["Parameters", *systems], rows)


def _format_search_settings(settings: dict[str, dict[str, Any]]) -> str:
    """Return a table of the beam, the length penalty, and every setting that is not the default for some system."""
    rows = []
    for key, default in SearchConfig().get_values().items():
        values = [search[key] for search in settings.values()]
        if key in ("beam", "lenpen") or any(value != default for value in values):
            rows.append(
                [format_flag(key), *("-" if value is None else _escape_markdown(str(value)) for value in values)]
            )
    return _format_table(["Search", *settings], rows)


def _format_overlap(directions: dict[str, Any]) -> str:
    data_bins = list(dict.fromkeys(name for direction in directions.values() for name in direction["overlap"]))
    if not data_bins:
        return "Overlap with the training text was not checked: no data-bin with such text was found."
    rows = []
    for pair, direction in directions.items():
        counts = map(direction["overlap"].get, data_bins)
        rows.append([pair, *("-" if count is None else f"{count} of {direction['lines']}" for count in counts)])
    return _format_table(["Sources that overlap with the training text", *data_bins], rows)


def _format_metric(metrics: Metrics | None, metric_name: str, baseline: str) -> str:
    if not metrics or metrics.get(metric_name) is None:
        return _MISSING_METRIC
    p_value = metrics.get("p_values", {}).get(baseline, {}).get(metric_name, 1)
    precision = 3 if metric_name == "brevity_penalty" else 2
    marker = "*" if p_value < SIGNIFICANCE_LEVEL else " "
    return f"{metrics[metric_name]:.{precision}f}{marker}"


def _format_gain(comparison: Metrics | None) -> str:
    template = "{median_bleu_gain:+.2f} ({significantly_better}/{significantly_worse})"
    return template.format(**comparison) if comparison else _MISSING_METRIC


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table. `header` and the first cell of each row are escaped; other cells are Markdown."""
    return tabulate(
        [[_escape_markdown(label), *cells] for label, *cells in rows],
        headers=[_escape_markdown(title) for title in header],
        tablefmt="pipe",
        colalign=["left", *(["right"] * (len(header) - 1))],
        disable_numparse=True,
        preserve_whitespace=True,
    )


def _escape_markdown(text: str) -> str:
    """Return `text`, such as a system name or a path, on one line and escaped so that it renders literally."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))
