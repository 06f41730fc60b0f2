"""Rendering report.html, which needs no script and no other file."""

import shlex
import unicodedata
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from fairseq.adaptation.loss_chart import LossChart
from fairseq.adaptation.plan import TrainingPlan
from fairseq.adaptation.record import BEFORE, AdaptationRecord
from fairseq.adaptation.sentence_changes import list_sentence_changes
from fairseq.adaptation.verdict import compute_verdict
from fairseq.evaluation.comparison import METRIC_TITLES, RESAMPLE_COUNT, SIGNIFICANCE_LEVEL

_EXAMPLE_COUNT = 8  # of gains, and of losses


def render_report(record: AdaptationRecord, translate_command: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["thousands"] = "{:,}".format
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    changes = list_sentence_changes(record)
    return template.render(
        record=record,
        verdict=compute_verdict(record),
        plan=TrainingPlan(**record.hyperparameters),
        metric_titles=METRIC_TITLES,
        p_values=record.after.p_values[BEFORE],
        significance_level=SIGNIFICANCE_LEVEL,
        resample_count=RESAMPLE_COUNT,
        chart=LossChart(record.train_losses, record.valid_losses),
        gains=[change for change in changes if change.gain > 0],
        losses=[change for change in reversed(changes) if change.gain < 0],
        example_count=_EXAMPLE_COUNT,
        source_direction=_get_text_direction(record.sources),
        target_direction=_get_text_direction(record.references),
        translate_command=translate_command,
    )


def format_translate_command(model: str, adapter: Path, source_lang: str, target_lang: str) -> str:
    flags = ["--path", model, "--adapters", str(adapter), "-s", source_lang, "-t", target_lang]
    return f"fairseq-translate {shlex.join(flags)} < input.txt > output.txt"


def _get_text_direction(lines: Sequence[str]) -> str:
    """dir="auto" would lay out a Persian sentence from left to right if its first word is a Latin name."""
    counts = Counter(map(unicodedata.bidirectional, "".join(lines)))
    return "rtl" if counts["R"] + counts["AL"] > counts["L"] else "ltr"
