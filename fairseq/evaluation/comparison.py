"""Each system's metrics on one direction, and their summary over several."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, median
from typing import Any

from sacrebleu.significance import PairedTest

from fairseq.evaluation.metrics import Scorer
from fairseq.utils.logs import silence_logging

Metrics = dict[str, Any]

METRIC_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "brevity_penalty": "Brevity penalty",
    "wrong_language": "Lines in the wrong language, %",
}
SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 1000


def score_systems(
    translations: Mapping[str, list[str]],
    references: list[str],
    scorers: Mapping[str, Scorer],
    baselines: Sequence[str],
) -> dict[str, Metrics]:
    """Return each system's metrics, with `p_values` by baseline. `scorers` has the keys "bleu" and "chrf"."""
    metrics: dict[str, Metrics] = {name: {} for name in translations}
    for name, lines in translations.items():
        for metric_name, scorer in scorers.items():
            scorer.clear()
            scorer.add(lines, references)
            metrics[name][metric_name] = scorer.compute_score().score
        metrics[name] |= {"brevity_penalty": scorers["bleu"].compute_score().bp, "p_values": {}}
    for baseline in baselines:
        if baseline in translations:
            for name, p_values in _compute_p_values(translations, references, scorers, baseline).items():
                metrics[name]["p_values"][baseline] = p_values
    return metrics


def _compute_p_values(
    translations: Mapping[str, list[str]], references: list[str], scorers: Mapping[str, Scorer], baseline: str
) -> dict[str, dict[str, float]]:
    """Return the p-values of sacrebleu's paired bootstrap against `baseline`, by system and metric."""
    p_values = {name: dict.fromkeys(scorers, 1.0) for name in translations if name != baseline}
    # The test would report identical translations as significantly different.
    tested_names = [name for name in p_values if translations[name] != translations[baseline]]
    if not tested_names:
        return p_values
    systems: Any = [(name, translations[name]) for name in (baseline, *tested_names)]
    sacrebleu_metrics = {metric_name: scorer.metric for metric_name, scorer in scorers.items()}
    with silence_logging():
        columns: Any = PairedTest(systems, sacrebleu_metrics, [references], "bs", RESAMPLE_COUNT)()[1]
    _, *metric_columns = columns.values()  # the first column has the system names
    for metric_name, results in zip(scorers, metric_columns, strict=True):
        for name, result in zip(tested_names, results[1:], strict=True):
            p_values[name][metric_name] = float(result.p_value)
    return p_values


def summarize_directions(directions: Sequence[Mapping[str, Metrics]], baselines: Sequence[str]) -> dict[str, Metrics]:
    """Return the mean metrics of each system that has all `directions`, so that the means are comparable."""
    names = [name for name in directions[0] if all(name in direction for direction in directions)]
    summary: dict[str, Metrics] = {}
    for name in names:
        summary[name] = {key: compute_mean(direction[name][key] for direction in directions) for key in METRIC_TITLES}
        summary[name]["against"] = {
            baseline: _compare_with_baseline(directions, name, baseline)
            for baseline in baselines
            if baseline in names and baseline != name
        }
    return summary


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    present_values = [value for value in values if value is not None]
    return mean(present_values) if present_values else None


def _compare_with_baseline(directions: Sequence[Mapping[str, Metrics]], name: str, baseline: str) -> Metrics:
    gains = [direction[name]["bleu"] - direction[baseline]["bleu"] for direction in directions]
    p_values = [direction[name]["p_values"][baseline]["bleu"] for direction in directions]
    significant_gains = [gain for gain, p_value in zip(gains, p_values, strict=True) if p_value < SIGNIFICANCE_LEVEL]
    return {
        "median_bleu_gain": median(gains),
        "significantly_better": sum(gain > 0 for gain in significant_gains),
        "significantly_worse": sum(gain < 0 for gain in significant_gains),
    }
