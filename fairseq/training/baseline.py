"""The baseline of a run: the score that a checkpoint must beat to become checkpoint_best.pt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.loading import load_model
from fairseq.checkpoints.run_state import RunState
from fairseq.checkpoints.task_schema import encode_task
from fairseq.config.device import DeviceConfig
from fairseq.config.model import ModelConfig
from fairseq.modules.backend_module import set_backend
from fairseq.ops.selection import create_backend
from fairseq.training.best_score import BestScoreTracker
from fairseq.training.resume import load_if_intact
from fairseq.training.setup import TrainingSetup
from fairseq.training.validator import ValidSet


@dataclass(frozen=True)
class Baseline:
    model_config: ModelConfig
    device_config: DeviceConfig
    setup: TrainingSetup
    best_tracker: BestScoreTracker
    create_valid_sets: Callable[[TrainingSetup], list[ValidSet]]
    is_resumed: bool
    has_new_data: bool

    def measure(self, should_stop: Callable[[], bool]) -> list[Path]:
        """Set the run's best score if it needs one. Returns the paths under which to save the current weights.

        A run from random weights needs none, unless its data or metric has changed.
        """
        state, directory = self.best_tracker.state, self.best_tracker.directory
        needs_baseline = state.parent_fingerprint or self.has_new_data or self.best_tracker.has_new_metric
        if state.best_score is not None or not needs_baseline:
            return []
        previous_best = self._load_previous_best()
        if previous_best:
            valid_set = self.create_valid_sets(self._load_for_validation(previous_best))[0]
            self.best_tracker.update_baseline(
                valid_set, RunState.from_checkpoint(previous_best).num_updates, should_stop
            )
            if not self.has_new_data:
                return []
        if not self.best_tracker.update_baseline(self.best_tracker.valid_sets[0], state.num_updates, should_stop):
            return []
        # An existing last checkpoint would otherwise keep the score of the best one that is replaced.
        return [directory.best_path, directory.last_path] if directory.last_path.exists() else [directory.best_path]

    def _load_previous_best(self) -> Checkpoint | None:
        """Return a resumed run's checkpoint_best.pt, unless it lacks a direction or an adapter that new data needs."""
        checkpoint = load_if_intact(self.best_tracker.directory.best_path) if self.is_resumed else None
        if not (checkpoint and self.has_new_data):
            return checkpoint
        stored, current = checkpoint.metadata, encode_task(self.setup.loaded.task)
        stored_stacks, current_stacks = (
            {name: entry["stacks"] for name, entry in metadata.get("adapters", {}).items()}
            for metadata in (stored, current)
        )
        return checkpoint if stored.get("trained") == current["trained"] and stored_stacks == current_stacks else None

    def _load_for_validation(self, checkpoint: Checkpoint) -> TrainingSetup:
        loaded, is_frozen_parent = self.setup.loaded, self.best_tracker.state.finetune
        model = load_model(checkpoint, self.model_config, is_frozen_parent=is_frozen_parent).model
        model.requires_grad_(False)
        backend = loaded.model.backend
        set_backend(
            model, create_backend(self.device_config.backend, backend.device, backend.precision, model.head_dim)
        )
        return replace(self.setup, loaded=replace(loaded, model=model))
