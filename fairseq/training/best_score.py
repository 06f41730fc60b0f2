"""Validating during training, and tracking the best score."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fairseq.checkpoints.run_state import RunState
from fairseq.errors import UserError, format_list
from fairseq.training.checkpoint_directory import CheckpointDirectory
from fairseq.training.reporter import Reporter
from fairseq.training.validator import ValidSet

logger = logging.getLogger(__name__)


@dataclass
class BestScoreTracker:
    valid_sets: list[ValidSet]  # the first one selects the best checkpoint
    directory: CheckpointDirectory
    state: RunState
    min_improvement: float  # as a fraction of the best score

    def __post_init__(self) -> None:
        primary_set, state, save_config = self.valid_sets[0], self.state, self.directory.config
        self.metric, metric_names = save_config.best_checkpoint_metric, primary_set.list_metric_names()
        if self.metric not in metric_names:
            raise UserError(
                f"--best-checkpoint-metric {self.metric} is not computed; choose from {format_list(metric_names)}"
            )
        self._sign = self.directory.score_sign
        metric_key = f"{self.metric} {save_config.maximizes} {primary_set.compute_fingerprint(self.metric)}"
        self.has_new_metric = state.best_score is not None and state.best_metric_key not in ("", metric_key)
        if self.has_new_metric or (state.best_score is not None and not self.directory.best_path.exists()):
            logger.info("resetting the best score, which belongs to another metric, validation set or --save-dir")
            state.reset_best()
        state.best_metric_key = metric_key

    def update_baseline(self, valid_set: ValidSet, num_updates: int, should_stop: Callable[[], bool]) -> bool:
        """Score the weights of update `num_updates`. Returns whether they are the best so far, and so the baseline."""
        state, score = self.state, valid_set.evaluate(num_updates, should_stop)[self.metric]
        if not math.isfinite(score):
            raise UserError(f"the {valid_set.name} {self.metric} is not finite before training; check the checkpoint")
        if state.best_score is not None and self._sign * score < self._sign * state.best_score:
            return False
        state.best_score = state.baseline_score = score
        state.best_update = state.baseline_update = num_updates
        logger.info(f"baseline: {valid_set.name} {self.metric} {score:.3f} at update {num_updates}")
        return True

    def validate(self, epoch: int, reporter: Reporter, should_stop: Callable[[], bool]) -> float:
        """Log the metrics of every validation set, and return the first set's score."""
        state = self.state
        results = [valid_set.evaluate(state.num_updates, should_stop) for valid_set in self.valid_sets]
        if not math.isfinite(results[0]["loss"]):
            raise UserError(f"training diverged in update {state.num_updates}: the validation loss is not finite")
        score, previous_best = results[0][self.metric], state.best_score
        is_first = previous_best is None or (previous_best == state.baseline_score and not state.validations_since_best)
        state.validations_since_best += 1
        if previous_best is None or self._sign * (score - previous_best) > self.min_improvement * abs(previous_best):
            state.best_score, state.best_update, state.validations_since_best = score, state.num_updates, 0
        if not is_first and state.best_score is not None:  # as upstream logs it
            results[0][f"best_{self.metric}"] = state.best_score
        for valid_set, metrics in zip(self.valid_sets, results, strict=True):
            reporter.log_summary(valid_set.name, epoch, metrics)
        return score

    def claim_paths(self, score: float) -> list[Path]:
        """Return the best-checkpoint paths for the latest `score`, and record a ranked one in the state."""
        state, paths = self.state, []
        if ranked_path := self.directory.get_ranked_path(score, state.num_updates, state.ranked_checkpoints):
            state.ranked_checkpoints.append(ranked_path.name)
            paths.append(ranked_path)
        if not state.validations_since_best:
            paths.append(self.directory.best_path)
        return paths

    @property
    def has_no_gain(self) -> bool:
        """Whether there were validations after the baseline, and none of them beat it."""
        state = self.state
        return (
            state.baseline_score is not None
            and state.best_score == state.baseline_score
            and state.validations_since_best > 0
        )

    def format_result(self) -> str | None:
        """Describe the best checkpoint, its score, and its gain over the baseline. None before the first validation."""
        state = self.state
        if state.best_score is None:
            return None
        text = (
            "the best model (not saved)"
            if self.directory.config.no_save
            else f"best checkpoint {self.directory.best_path}"
        )
        text += f" has {self.valid_sets[0].name} {self.metric} {state.best_score:.3f}"
        if state.best_update is not None:
            text += f" at update {state.best_update}"
        if state.baseline_score is None:
            return text
        if state.best_score == state.baseline_score:
            return f"{text}, which is the baseline: no gain"
        gain = abs(state.best_score - state.baseline_score)
        return f"{text}, a gain of {gain:.3f} over {state.baseline_score:.3f} at update {state.baseline_update}"
