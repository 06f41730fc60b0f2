"""Assembling the content of a training checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fairseq.checkpoints.checkpoint import create_envelope
from fairseq.checkpoints.run_state import RunState
from fairseq.checkpoints.task_schema import encode_task, encode_upstream_settings
from fairseq.checkpoints.weights import encode_moments, get_model_weights
from fairseq.tasks.task import Task
from fairseq.training.checkpoint_directory import CheckpointDirectory
from fairseq.training.trainer import Trainer
from fairseq.utils.serialization import to_record


@dataclass(frozen=True)
class CheckpointSaver:
    directory: CheckpointDirectory
    task: Task
    trainer: Trainer
    data_path: Path
    preserved_tensors: dict[str, Tensor]  # a frozen parent's tensors that the model does not hold bit for bit

    def save(self, paths: list[Path], state: RunState, update_freq: int, score: float | None) -> None:
        model, criterion_config = self.trainer.model, self.trainer.criterion.config
        weights = get_model_weights(model) | self.preserved_tensors
        settings = encode_upstream_settings(self.task) | self.trainer.criterion.get_settings()
        settings["data"] = str(self.data_path)
        content = create_envelope(settings, weights, encode_task(self.task) | {"run": to_record(state)})
        content |= state.encode_upstream_entries(criterion_config.criterion, update_freq, score)
        if not self.directory.config.no_save_optimizer_state:
            content["last_optimizer_state"] = encode_moments(model, weights, self.trainer.optimizer.get_moments())
        self.directory.save(content, paths, state.ranked_checkpoints)
