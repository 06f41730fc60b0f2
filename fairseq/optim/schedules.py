"""Learning-rate schedules. They are stateless: the rate is a function of the update count and the epoch."""

import math

from fairseq.config.optimization import ScheduleConfig
from fairseq.errors import UserError


class Schedule:
    """Counts from `first_update` and `first_epoch`, so that adapters get a separate warm-up."""

    def __init__(self, config: ScheduleConfig, max_update: int, first_update: int, first_epoch: int) -> None:
        self.config, self.first_update, self.first_epoch = config, first_update, first_epoch
        scheduler_name = config.lr_scheduler
        default_warmup_updates = 4000 if scheduler_name == "inverse_sqrt" else 0
        self.warmup_updates = default_warmup_updates if config.warmup_updates is None else config.warmup_updates
        self.peak_rate = config.lr[0]
        if len(config.lr) > 1 and scheduler_name != "fixed":
            raise UserError("a list for --lr needs --lr-scheduler fixed")
        if config.min_lr and scheduler_name != "cosine":
            raise UserError("--min-lr belongs to --lr-scheduler cosine; the rate at which to stop is --stop-min-lr")
        # `decay_updates` is the length of the decay or, for `cosine`, of the first period.
        total_updates = config.total_num_update if scheduler_name == "polynomial_decay" else None
        self.decay_updates = (total_updates or max_update - first_update) - self.warmup_updates
        if scheduler_name == "cosine" and config.lr_period_updates > 0:
            self.decay_updates = config.lr_period_updates
        elif scheduler_name in ("cosine", "polynomial_decay") and not (total_updates or max_update):
            alternative_flag = "--lr-period-updates" if scheduler_name == "cosine" else "--total-num-update"
            raise UserError(f"--lr-scheduler {scheduler_name} needs --max-update or {alternative_flag}")

    def get_learning_rate(self, num_updates: int, epoch: int) -> float:
        """Return the learning rate of update `num_updates` + 1."""
        config, elapsed_updates = self.config, num_updates - self.first_update
        if config.lr_scheduler == "fixed":
            return self._get_fixed_rate(epoch) * min(1, (elapsed_updates + 1) / max(self.warmup_updates, 1))
        if elapsed_updates < self.warmup_updates:
            initial_rate = config.min_lr if config.warmup_init_lr < 0 else config.warmup_init_lr
            if config.lr_scheduler == "polynomial_decay":
                initial_rate = 0.0
            return initial_rate + (self.peak_rate - initial_rate) * elapsed_updates / self.warmup_updates
        if config.lr_scheduler == "inverse_sqrt":
            return self.peak_rate * math.sqrt(max(self.warmup_updates, 1) / max(elapsed_updates, 1))
        progress = (elapsed_updates - self.warmup_updates) / max(self.decay_updates, 1)
        if config.lr_scheduler == "cosine":
            return self._get_cosine_rate(progress)
        remaining = (1 - progress) ** config.power if progress < 1 else 0
        return config.end_learning_rate + (self.peak_rate - config.end_learning_rate) * remaining

    def _get_fixed_rate(self, epoch: int) -> float:
        rates, anneal_epoch, epoch = self.config.lr, self.config.force_anneal, epoch - self.first_epoch + 1
        if anneal_epoch is not None and epoch >= anneal_epoch:
            return rates[-1] * self.config.lr_shrink ** (epoch + 1 - anneal_epoch)
        return rates[min(epoch, len(rates)) - 1]

    def _get_cosine_rate(self, progress: float) -> float:
        """`progress` is in units of the first period."""
        period_factor, min_rate = self.config.t_mult, self.config.min_lr
        if period_factor == 1:
            restart_count, phase = divmod(progress, 1)
        else:
            restart_count = math.floor(math.log(1 + progress * (period_factor - 1), period_factor))
            phase = (progress - (period_factor**restart_count - 1) / (period_factor - 1)) / period_factor**restart_count
        rate = min_rate + (self.peak_rate - min_rate) * (1 + math.cos(math.pi * phase)) / 2
        return rate * self.config.lr_shrink**restart_count
