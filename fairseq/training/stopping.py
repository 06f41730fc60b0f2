"""Stop conditions: the limits in the flags, and signals."""

import signal
from contextlib import AbstractContextManager
from types import FrameType

from fairseq.checkpoints.run_state import RunState
from fairseq.config.training import StoppingConfig
from fairseq.distributed.processes import STOP_SIGNALS
from fairseq.errors import UserError
from fairseq.optim.schedules import Schedule
from fairseq.utils.signals import handle_signals


def find_reached_limit(config: StoppingConfig, state: RunState, schedule: Schedule) -> str | None:
    is_after_warmup = state.num_updates - state.first_update > schedule.warmup_updates
    learning_rate = schedule.get_learning_rate(state.num_updates, state.epoch)
    conditions = {
        f"--max-epoch {config.max_epoch}": 0 < config.max_epoch < state.epoch,
        f"--max-update {config.max_update}": 0 < config.max_update <= state.num_updates,
        f"--stop-time-hours {config.stop_time_hours}": config.exceeds_time_limit(state.seconds),
        f"--patience {config.patience}": 0 < config.patience <= state.validations_since_best,
        f"--stop-min-lr {config.stop_min_lr}": is_after_warmup and learning_rate <= config.stop_min_lr,
    }
    return next((limit for limit, is_reached in conditions.items() if is_reached), None)


def require_remaining_updates(config: StoppingConfig, state: RunState, schedule: Schedule) -> None:
    if limit := find_reached_limit(config, state, schedule):
        raise UserError(
            f"{limit} is already reached: it includes the checkpoint's {state.epoch - 1} epochs and "
            f"{state.num_updates} updates. Raise the limit, or count from zero with "
            "--finetune-from-model in a new --save-dir"
        )


class StopSignals:
    """Within `intercept`, signals are only recorded. That includes repeated ones, since job launchers forward signals.

    SIGPIPE also stops the run: the log's reader has exited, as `tee` does on Ctrl-C.
    """

    def __init__(self) -> None:
        self.signal_number = 0  # the first signal received

    def has_received(self) -> bool:
        return self.signal_number > 0

    def intercept(self) -> AbstractContextManager[None]:
        return handle_signals([*STOP_SIGNALS, signal.SIGPIPE], self._record_signal)

    def _record_signal(self, number: int, _: FrameType | None) -> None:
        self.signal_number = self.signal_number or number
