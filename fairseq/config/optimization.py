"""Flags for the optimizer and the learning rate schedule."""

from dataclasses import dataclass

from fairseq.config.flags import ConfigSection, flag, parse_floats, parse_integers
from fairseq.errors import UserError


@dataclass(frozen=True)
class OptimizerConfig(ConfigSection):
    """Optimizer"""

    optimizer: str = flag("adam", "Adam, with decoupled weight decay", choices=["adam"])
    adam_betas: tuple[float, ...] = flag((0.9, 0.999), "decay rates", parse=parse_floats, at_least=0, at_most=1 - 1e-9)
    adam_eps: float = flag(1e-8, "added to the denominator", at_least=1e-30)
    weight_decay: float = flag(0.0, "decay, as a multiple of the learning rate", at_least=0)
    clip_norm: float = flag(0.0, "the maximum gradient norm; 0 does not clip", at_least=0)
    lora_up_lr_scale: float = flag(
        1.0, "multiply the learning rate of LoRA's second matrix by this, as in LoRA+", at_least=1e-9
    )
    update_freq: tuple[int, ...] = flag(
        (1,), "batches for each update; a list is by epoch", parse=parse_integers, at_least=1
    )
    fp16_init_scale: float = flag(128.0, "with --fp16: the first loss scale", at_least=1e-9)
    fp16_scale_window: int = flag(2000, "with --fp16: updates without overflow that double the scale", at_least=1)
    min_loss_scale: float = flag(1e-4, "with --fp16: below this scale, training has diverged", at_least=0)

    def validate(self) -> None:
        if len(self.adam_betas) != 2:
            raise UserError("--adam-betas takes two numbers, as in '(0.9, 0.98)'")


@dataclass(frozen=True)
class ScheduleConfig(ConfigSection):
    """Learning rate"""

    lr: tuple[float, ...] = flag(
        (5e-4,),
        "the peak rate; with `fixed`, a list is by epoch",
        parse=parse_floats,
        at_least=0,
    )
    lr_scheduler: str = flag("fixed", "the schedule", choices=["fixed", "inverse_sqrt", "polynomial_decay", "cosine"])
    warmup_updates: int | None = flag(
        None, "length of the warm-up (default: 4000 for inverse_sqrt, else 0)", at_least=0
    )
    warmup_init_lr: float = flag(-1.0, "inverse_sqrt, cosine: the first rate; if negative, 0 or --min-lr")
    force_anneal: int | None = flag(None, "fixed: shrink the rate in every epoch from this one")
    lr_shrink: float = flag(0.1, "fixed, cosine: the factor for each epoch or period", at_least=0)
    total_num_update: float | None = flag(
        None, "polynomial_decay: its length (default: up to --max-update)", at_least=1
    )
    end_learning_rate: float = flag(0.0, "polynomial_decay: the last rate", at_least=0)
    power: float = flag(1.0, "polynomial_decay: the exponent", at_least=0)
    min_lr: float = flag(0.0, "cosine: the rate at a period's end", at_least=0)
    lr_period_updates: float = flag(-1.0, "cosine: the first period; if negative, up to --max-update")
    t_mult: float = flag(1.0, "cosine: how much longer each period is than the last", at_least=1)
