"""Computing and formatting the metrics that are logged, under upstream's keys."""

from collections.abc import Mapping
from typing import Any

from fairseq.checkpoints.run_state import Meters, RunState
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, LossSums
from fairseq.tasks.task import Task
from fairseq.training.trainer import Trainer

type Metrics = dict[str, float]

_DECIMAL_COUNTS = {
    "ppl": 2,
    "wps": 1,
    "ups": 2,
    "wpb": 1,
    "bsz": 1,
    "clip": 1,
    "train_wall": 0,
    "wall": 0,
    "bleu": 2,
    "lr": 30,
}
_DEFAULT_DECIMAL_COUNT = 3
_LEADING_NAMES = ["loss", "nll_loss", "sample_size", "nsentences", "ntokens", "ppl"]


def compute_train_metrics(
    meters: Meters, state: RunState, trainer: Trainer, task: Task, learning_rate: float, wall_seconds: float
) -> tuple[Metrics, Metrics]:
    """Return the metrics over all pairs, and the losses of each pair."""
    criterion, total = trainer.criterion, sum(meters.sums_by_pair.values(), LossSums())
    metrics = criterion.compute_metrics(total)
    metrics |= {"wps": total.token_count / meters.seconds, "ups": meters.update_count / meters.seconds}
    metrics |= compute_size_metrics(task, criterion, total, meters.update_count)
    metrics |= {"num_updates": state.num_updates, "lr": learning_rate}
    metrics["gnorm"] = meters.gradient_norm_sum / meters.update_count
    if trainer.optimizer.config.clip_norm:
        metrics["clip"] = 100 * meters.clipped_count / meters.update_count
    if state.loss_scale:
        metrics["loss_scale"] = state.loss_scale.value
    metrics |= {"train_wall": meters.seconds, "wall": wall_seconds}
    metrics_by_pair = {pair: criterion.compute_metrics(sums) for pair, sums in meters.sums_by_pair.items()}
    return metrics, flatten_pair_metrics(metrics_by_pair)


def compute_size_metrics(task: Task, criterion: CrossEntropyCriterion, sums: LossSums, step_count: int) -> Metrics:
    """Return the mean size of a step. Upstream logs three of the keys only for round-robin tasks."""
    token_count, sentence_count = sums.token_count / step_count, sums.sentence_count / step_count
    metrics = {}
    if task.is_round_robin:
        sample_size = criterion.get_sample_size(sums) / step_count
        metrics = {"sample_size": sample_size, "nsentences": sentence_count, "ntokens": token_count}
    return metrics | {"wpb": token_count, "bsz": sentence_count}


def flatten_pair_metrics(metrics_by_pair: Mapping[Any, Metrics]) -> Metrics:
    """Return the metrics under names such as `de-en:loss`."""
    return {f"{pair}:{name}": value for pair, metrics in metrics_by_pair.items() for name, value in metrics.items()}


def format_metrics(metrics: Metrics) -> dict[str, str]:
    """Return the values with upstream's rounding and in upstream's order."""
    return {name: _format_value(name, metrics[name]) for name in sorted(metrics, key=_get_sort_key)}


def _get_sort_key(name: str) -> tuple[int, bool]:
    """`_LEADING_NAMES` come first, and per-pair metrics last."""
    return _LEADING_NAMES.index(name) if name in _LEADING_NAMES else len(_LEADING_NAMES), ":" in name


def _format_value(name: str, value: float) -> str:
    if name == "num_updates":
        return str(value)
    base_name = name.rpartition(":")[2].removeprefix("best_")
    return f"{round(value, _DECIMAL_COUNTS.get(base_name, _DEFAULT_DECIMAL_COUNT)):g}"
