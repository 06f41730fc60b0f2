"""The result of a training run, for the log and for the Python API."""

import logging
from pathlib import Path

from fairseq.checkpoints.run_state import RunState
from fairseq.results import TrainResult
from fairseq.training.best_score import BestScoreTracker
from fairseq.training.checkpoint_directory import CheckpointDirectory

logger = logging.getLogger(__name__)


def log_train_summary(best_tracker: BestScoreTracker | None, seconds: float, stop_reason: str) -> None:
    if best_tracker and best_tracker.has_no_gain:
        logger.warning("no validation beat the baseline; if that is unexpected, try a lower --lr or more updates")
    result = best_tracker.format_result() if best_tracker else None
    result = result or "nothing was validated, so there is no best checkpoint"
    logger.info(f"done training in {seconds:.1f} seconds: {result}; stop reason: {stop_reason}")


def create_train_result(state: RunState, directory: CheckpointDirectory, stop_reason: str) -> TrainResult:
    def get_if_saved(path: Path) -> Path | None:
        return path if path.exists() and not directory.config.no_save else None

    return TrainResult(
        best_checkpoint=None if state.best_score is None else get_if_saved(directory.best_path),
        last_checkpoint=get_if_saved(directory.last_path),
        metric=directory.config.best_checkpoint_metric,
        best_score=state.best_score,
        baseline_score=state.baseline_score,
        num_updates=state.num_updates,
        completed_epochs=state.epoch - 1,
        stop_reason=stop_reason,
    )
