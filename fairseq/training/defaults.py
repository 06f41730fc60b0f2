"""The defaults of --finetune. Each one applies unless its flag is explicit."""

from fairseq.checkpoints.run_state import RunState
from fairseq.config.commands import TrainConfig

_OPTIMIZATION_DEFAULTS = {
    "lr": (1e-3,),
    "lr_scheduler": "inverse_sqrt",
    "warmup_updates": 100,
    "adam_betas": (0.9, 0.98),
    "clip_norm": 1.0,
}
_MAX_TOKENS = 2000
_DEFAULT_PATIENCE = 3  # for --patience
_VALIDATION_INTERVAL = 1000  # in updates; once per epoch is too infrequent on a large corpus
_EPOCHS_WITHOUT_VALIDATION = 10


def with_finetune_defaults(config: TrainConfig, state: RunState) -> TrainConfig:
    if not state.finetune:
        return config
    return config.with_defaults(_get_optimization_defaults(config, state) | _get_stop_defaults(config, state))


def _get_optimization_defaults(config: TrainConfig, state: RunState) -> dict[str, object]:
    if state.has_grouped_defaults and config.schedule.explicit_names:
        return {}
    defaults = _OPTIMIZATION_DEFAULTS | ({} if config.batch.batch_size else {"max_tokens": _MAX_TOKENS})
    if (
        len(config.schedule.lr) > 1 or config.schedule.force_anneal is not None
    ):  # only `fixed` has per-epoch learning rates
        defaults["lr_scheduler"] = "fixed"
    return defaults


def _get_stop_defaults(config: TrainConfig, state: RunState) -> dict[str, object]:
    """--stop-min-lr does not count as a limit, because a schedule may never reach it."""
    stopping = config.stopping
    if stopping.max_epoch or stopping.max_update or stopping.stop_time_hours:
        return {} if state.has_grouped_defaults else {"validate_interval_updates": _VALIDATION_INTERVAL}
    if config.validation_schedule.disable_validation:
        return {"max_epoch": state.first_epoch - 1 + _EPOCHS_WITHOUT_VALIDATION}
    return {"patience": _DEFAULT_PATIENCE, "validate_interval_updates": _VALIDATION_INTERVAL}
