"""Running, or continuing, the two training stages of a `TrainingPlan`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq import api
from fairseq.adaptation.plan import TrainingPlan, get_final_update
from fairseq.adaptation.progress import TrainingProgress
from fairseq.adaptation.training_log import TRAIN, VALID, LossPoint, append_loss, capture_api_log, read_losses
from fairseq.config.device import DeviceConfig
from fairseq.ops.cpu.matmul import has_fast_int8
from fairseq.ops.device import choose_device, has_native_bf16
from fairseq.utils.files import open_text_output

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingOutcome:
    checkpoint: Path
    checkpoint_update: int  # 0 if no validation beat the parent
    decay_start: int
    train_losses: dict[int, float]  # by update number
    valid_losses: dict[int, float]


def train_adapter(
    plan: TrainingPlan, data_bin: Path, run_directory: Path, flags: Mapping[str, Any], shows_bar: bool
) -> TrainingOutcome:
    """`flags` are the keywords of `api.train` for the parent, the direction and the device."""
    loss_path, decay_start_path = run_directory / "losses.jsonl", run_directory / "decay_start.txt"
    flags = {**flags, "save_dir": run_directory / "checkpoints"}

    def record_loss(point: LossPoint) -> None:
        append_loss(loss_path, point)
        progress.update(point)

    with TrainingProgress(plan, shows_bar) as progress, capture_api_log(record_loss):
        if not decay_start_path.exists():
            result = api.train(data_bin, **flags, **plan.get_constant_stage_flags())
            has_converged = result.stop_reason.startswith("--patience")
            reason = "the validation loss has stopped improving" if has_converged else "the training limit is near"
            final_update = get_final_update(result.num_updates)
            logger.info(f"{reason}; decaying the learning rate until update {final_update:,}")
            with open_text_output(decay_start_path) as stream:
                stream.write(str(result.num_updates))
        progress.decay_start = decay_start = int(decay_start_path.read_text(encoding="utf-8"))
        result = api.train(data_bin, **flags, **plan.get_decay_stage_flags(decay_start))

    best_score = result.best_score
    assert result.best_checkpoint and best_score is not None and result.baseline_score is not None
    valid_losses = {0: result.baseline_score} | read_losses(loss_path, VALID)
    checkpoint_update = min(valid_losses, key=lambda num_updates: abs(valid_losses[num_updates] - best_score))
    train_losses = read_losses(loss_path, TRAIN)
    return TrainingOutcome(result.best_checkpoint, checkpoint_update, decay_start, train_losses, valid_losses)


def should_train_in_int8(config: DeviceConfig) -> bool:
    """Whether int8 is the fastest precision for the frozen parent, and no flag selects another."""
    if config.has_explicit_precision or config.backend not in (None, "cpu"):
        return False
    device = choose_device(config)
    return device.type == "cpu" and has_fast_int8() and not has_native_bf16(device)
