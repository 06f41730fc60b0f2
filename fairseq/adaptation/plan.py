"""The hyperparameters of an adaptation, and the flags of its two training stages.

The first stage has a constant learning rate, and ends when the validation loss stops improving. The second decays the
rate linearly to zero. The length of the run therefore need not be known in advance.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from fairseq.config.adaptation import AdaptTrainingConfig

_LORA_UP_LR_SCALE = 4.0
_DECAY_FRACTION = 1 / 3  # of the first stage's updates
_VALIDATIONS_PER_EPOCH = 3
_MIN_VALIDATION_INTERVAL, _MAX_VALIDATION_INTERVAL = 10, 1000  # in updates
_PLATEAU_VALIDATION_COUNT = 2  # at a constant rate, the loss is too noisy to stop after one
_TYPICAL_VALIDATION_COUNT = 6  # in the first stage; only for the time estimate
_MAX_WARMUP_UPDATES = 100
_LOG_INTERVAL = 2  # in updates
_NEVER = 2**31  # an interval in epochs


@dataclass(frozen=True)
class TrainingPlan:
    pair_count: int
    lora_rank: int
    lr: float
    batch_size: int
    dropout: float
    min_improvement: float  # per epoch, as a fraction of the validation loss
    max_epoch: int | None = None
    stop_time_hours: float | None = None

    @classmethod
    def create(cls, config: AdaptTrainingConfig, pair_count: int, architecture: str) -> Self:
        """Return the defaults for `pair_count` training pairs, overridden by the flags in `config`."""
        defaults = cls(
            pair_count,
            lora_rank=_round_to_power_of_two(math.sqrt(pair_count) / 10, 16, 64),
            # Adam's steps are absolute, and T5's weights are several times larger than those of other models.
            lr=1.5e-3 if "t5" in architecture else 5e-4,
            batch_size=_round_to_power_of_two(math.sqrt(pair_count) / 4, 8, 256),
            dropout=0.0,
            min_improvement=0.06,
        )
        return replace(defaults, **config.get_non_default_values())

    @property
    def epoch_length(self) -> int:
        return math.ceil(self.pair_count / self.batch_size)

    @property
    def validation_interval(self) -> int:
        interval = math.ceil(self.epoch_length / _VALIDATIONS_PER_EPOCH)
        return min(max(interval, _MIN_VALIDATION_INTERVAL), _MAX_VALIDATION_INTERVAL)

    @property
    def max_decay_start(self) -> int | None:
        """The last update of the first stage after which the second still ends within `max_epoch`."""
        return self.max_epoch and max(int(self.max_epoch * self.epoch_length / (1 + _DECAY_FRACTION)), 1)

    def get_constant_stage_flags(self) -> dict[str, Any]:
        """Return the keywords of `api.train` for the first stage."""
        interval = self.validation_interval
        return self._get_common_flags() | {
            "lr": self.lr,
            "lr_scheduler": "fixed",
            "warmup_updates": min(interval // 4, _MAX_WARMUP_UPDATES),
            "patience": _PLATEAU_VALIDATION_COUNT,
            "min_improvement": self.min_improvement * min(_PLATEAU_VALIDATION_COUNT * interval / self.epoch_length, 1),
            "max_update": self.max_decay_start,
            "stop_time_hours": self.stop_time_hours and self.stop_time_hours / (1 + _DECAY_FRACTION),
        }

    def get_decay_stage_flags(self, decay_start: int) -> dict[str, Any]:
        """Return the keywords of `api.train` for the second stage, which follows update `decay_start`."""
        final_update = get_final_update(decay_start)
        return self._get_common_flags() | {
            # The schedule counts from update 0, and has to pass through `lr` at `decay_start`.
            "lr": self.lr * final_update / (final_update - decay_start),
            "lr_scheduler": "polynomial_decay",
            "warmup_updates": 0,
            "max_update": final_update,
        }

    def estimate_decay_start(self, num_updates: int) -> int:
        """Predict the last update of the first stage, which is still running after `num_updates`."""
        validation_count = max(num_updates // self.validation_interval + 1, _TYPICAL_VALIDATION_COUNT)
        estimate = validation_count * self.validation_interval
        return min(estimate, self.max_decay_start or estimate)

    def _get_common_flags(self) -> dict[str, Any]:
        return {
            "finetune": True,
            "lora_rank": self.lora_rank,
            "lora_up_lr_scale": _LORA_UP_LR_SCALE,
            "dropout": self.dropout,
            "batch_size": self.batch_size,
            "required_batch_size_multiple": 1,
            "batch_size_valid": max(self.batch_size, 32),
            "skip_invalid_size_inputs_valid_test": True,
            # Saving also validates. The ends of epochs trigger neither.
            "save_interval_updates": self.validation_interval,
            "keep_interval_updates": 1,
            "save_interval": _NEVER,
            "validate_interval": _NEVER,
            "validate_interval_updates": 0,
            "distributed_world_size": 1,
            "log_format": "json",
            "log_interval": _LOG_INTERVAL,
        }


def get_final_update(decay_start: int) -> int:
    return decay_start + max(int(decay_start * _DECAY_FRACTION), 1)


def _round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return min(max(2 ** round(math.log2(value)), minimum), maximum)
