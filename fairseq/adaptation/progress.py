"""Training progress with a time estimate: a bar on a terminal, and otherwise periodic log lines."""

import logging
import math
import time
from typing import Self

from tqdm import tqdm

from fairseq.adaptation.plan import TrainingPlan, get_final_update
from fairseq.adaptation.training_log import VALID, LossPoint

logger = logging.getLogger(__name__)

_LOG_PERIOD_SECONDS = 30.0
_FIRST_LOG_SECONDS = 10.0


class TrainingProgress:
    def __init__(self, plan: TrainingPlan, shows_bar: bool) -> None:
        self.plan = plan
        self.decay_start: int | None = None  # None during the first stage
        self._bar = tqdm(bar_format="{percentage:3.0f}%|{bar:20}| {desc}", total=1, leave=False, disable=not shows_bar)
        # The first point of this launch. The speed is measured from it, which excludes loading and compilation.
        self._first_update, self._first_time = 0, math.nan
        self._next_log_time = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, point: LossPoint) -> None:
        current_time = time.monotonic()
        if not self._first_update:
            self._first_update, self._first_time = point.num_updates, current_time
            self._next_log_time = current_time + _FIRST_LOG_SECONDS
        final_update, seconds_left = self._estimate_end(point.num_updates, current_time)
        status = f"update {point.num_updates:,}, epoch {point.num_updates / self.plan.epoch_length:.1f}"
        estimate = "" if seconds_left is None else f"; about {format_duration(seconds_left)} of training left"
        self._bar.n = min(point.num_updates / final_update, 1)
        self._bar.set_description_str(status + estimate)
        if point.split == VALID:
            logger.info(f"{status}: validation loss {point.loss:.3f}{estimate}")
        elif self._bar.disable and current_time >= self._next_log_time:
            logger.info(status + estimate)
        else:
            return
        self._next_log_time = current_time + _LOG_PERIOD_SECONDS

    def _estimate_end(self, num_updates: int, current_time: float) -> tuple[float, float | None]:
        """Return the predicted number of the last update, and the seconds until it: None until the speed is known."""
        final_update: float = get_final_update(self.decay_start or self.plan.estimate_decay_start(num_updates))
        if num_updates <= self._first_update:
            return final_update, None
        update_seconds = (current_time - self._first_time) / (num_updates - self._first_update)
        if self.plan.stop_time_hours and not self.decay_start:
            final_update = min(final_update, self.plan.stop_time_hours * 3600 / update_seconds)
        return final_update, max(final_update - num_updates, 0) * update_seconds


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
