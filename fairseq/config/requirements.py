"""Flags that have an effect only together with others. Without those they are refused, unless at their defaults."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fairseq.config.flags import format_flag

type Values = Mapping[str, Any]  # the explicit values, by field name


class Requirement(NamedTuple):
    names: str  # the field names of the dependent flags, separated by spaces
    message: str  # follows a dependent flag's name
    is_met: Callable[[Values], object]


def require_any(names: str, *required_names: str) -> Requirement:
    message = f"needs {' or '.join(map(format_flag, required_names))}"
    return Requirement(names, message, lambda values: any(map(values.get, required_names)))


def require_value(names: str, required_name: str, *choices: str) -> Requirement:
    message = f"needs {format_flag(required_name)} {' or '.join(choices)}"
    return Requirement(names, message, lambda values: values.get(required_name) in choices)


def require_none(names: str, *conflicting_names: str) -> Requirement:
    message = f"has no effect with {' or '.join(map(format_flag, conflicting_names))}; remove one of them"
    return Requirement(names, message, lambda values: not any(map(values.get, conflicting_names)))


def _require_scheduler(names: str, *schedulers: str) -> Requirement:
    def is_met(values: Values) -> bool:
        is_fixed = not values.get("finetune") or "force_anneal" in values or len(values.get("lr", ())) > 1
        return values.get("lr_scheduler", "fixed" if is_fixed else "inverse_sqrt") in schedulers

    return Requirement(names, f"needs --lr-scheduler {' or '.join(schedulers)}", is_met)


def _require_same_when_joined(name: str, source_name: str) -> Requirement:
    return Requirement(
        name,
        f"has no effect with --joined-dictionary; use {format_flag(source_name)}",
        lambda values: not values.get("joined_dictionary") or values.get(name) == values.get(source_name),
    )


REQUIREMENTS = (
    require_value("moses_no_dash_splits moses_no_escape", "tokenizer", "moses"),
    require_any("bpe_separator", "bpe_codes"),
    require_none("bpe_codes", "sentencepiece_model"),
    require_none("vocab_size", "sentencepiece_model", "bpe_codes"),
    require_none("thresholdsrc nwordssrc", "srcdict"),
    require_none("thresholdtgt nwordstgt", "tgtdict", "only_source"),
    _require_same_when_joined("thresholdtgt", "thresholdsrc"),
    _require_same_when_joined("nwordstgt", "nwordssrc"),
    require_none("source_dict target_dict", "fixed_dictionary"),
    require_value("sampling_temperature", "sampling_method", "temperature"),
    require_value("virtual_data_size", "sampling_method", "uniform", "temperature"),
    require_any("denoise_rate", "denoise"),
    require_any("backtranslate_via", "backtranslate"),
    require_any("distil_via distil_teacher", "distil"),
    require_none("distil_via", "distil_teacher"),
    require_value("base_model", "format", "peft"),
    _require_scheduler("warmup_init_lr", "inverse_sqrt", "cosine"),
    _require_scheduler("force_anneal", "fixed"),
    _require_scheduler("lr_shrink", "fixed", "cosine"),
    _require_scheduler("total_num_update end_learning_rate power", "polynomial_decay"),
    _require_scheduler("lr_period_updates t_mult", "cosine"),
    require_any(
        "eval_bleu_args eval_bleu_remove_bpe eval_bleu_detok eval_tokenized_bleu eval_bleu_print_samples", "eval_bleu"
    ),
    Requirement(
        "sacrebleu_tokenizer order",
        "is for BLEU, and has no effect with --scoring chrf",
        lambda values: values.get("scoring") != "chrf",
    ),
    Requirement(
        "maximize_best_checkpoint_metric",
        "would keep the checkpoint with the highest loss; remove it, or add --best-checkpoint-metric bleu",
        lambda values: values.get("best_checkpoint_metric", "loss").endswith("bleu"),
    ),
    require_any("checkpoint_upper_bound", "num_epoch_checkpoints", "num_update_checkpoints"),
)


def find_unmet_requirements(
    requirements: Sequence[Requirement], changed_names: Collection[str], values: Values, first_values: Values
) -> Iterator[str]:
    """Yield a message for each flag in `changed_names` whose requirement is not met.

    `first_values` has the first occurrence of each repeated flag. A requirement that it meets counts as met, so that
    overriding a script's --lr-scheduler does not refuse the script's --warmup-init-lr.
    """
    for names, message, is_met in requirements:
        for name in filter(changed_names.__contains__, names.split()):
            if not (is_met(values) or is_met({**first_values, name: values[name]})):
                yield f"{format_flag(name)} {message}"
