"""The generation settings of a model in transformers' format, as defaults for our search flags."""

from pathlib import Path
from typing import Any

from fairseq.errors import UserError, format_list
from fairseq.text.dictionary import Dictionary

# Settings that change the output and that we do not apply, each with the value that disables it.
_DISABLED_VALUES = {
    "do_sample": False,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "exponential_decay_length_penalty": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
}
_INTEGER_NAMES = "num_beams", "no_repeat_ngram_size", "min_length", "max_length", "min_new_tokens", "max_new_tokens"
_SETTING_TYPES: dict[str, Any] = dict.fromkeys(_INTEGER_NAMES, int) | {"length_penalty": int | float}


def refuse_unsupported_settings(generation: dict[str, Any], path: Path, dictionary: Dictionary, family: str) -> None:
    """Validate `generation`, the content of `path`. `dictionary` is the target dictionary."""
    for name, expected_type in _SETTING_TYPES.items():
        if not isinstance(generation.get(name), expected_type | None):
            kind = "an integer" if expected_type is int else "a number"
            raise UserError(f"{path}: {name} must be {kind}, not {generation[name]!r:.60}; correct it in a copy")
    unsupported_names = [
        name
        for name, disabled_value in _DISABLED_VALUES.items()
        if generation.get(name) and generation[name] != disabled_value
    ]
    if any(
        ids != [dictionary.specials.pad] for ids in generation.get("bad_words_ids") or []
    ):  # <pad> is never generated
        unsupported_names.append("bad_words_ids")
    # In the other families, this is a target language's token, which -t chooses.
    supported_first_ids = {"bart": (None, dictionary.specials.bos), **dict.fromkeys(("marian", "t5", "mt5"), (None,))}
    if family in supported_first_ids and generation.get("forced_bos_token_id") not in supported_first_ids[family]:
        unsupported_names.append("forced_bos_token_id")
    if unsupported_names:
        raise UserError(
            f"{path} sets {format_list(unsupported_names)}, which our search does not support; "
            "remove those settings from a copy of the model"
        )


def get_search_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Return the default values of search flags that `generation` sets, by flag name.

    Length limits apply only if there is a minimum, as in summarization models. A translation model's fixed maximum
    would truncate long sentences, whereas our default maximum grows with the source length.
    """
    setting_by_flag = {"beam": "num_beams", "no_repeat_ngram_size": "no_repeat_ngram_size"}
    defaults = {flag: generation[setting] for flag, setting in setting_by_flag.items() if generation.get(setting)}
    if generation.get("length_penalty") is not None:  # 0 is a valid value
        defaults["lenpen"] = generation["length_penalty"]
    # transformers' lengths include the decoder's start token, and its maximum also includes </s>.
    if min_length := _get_length_limit(generation, "min"):
        defaults["min_len"] = min_length - 1
        if max_length := _get_length_limit(generation, "max"):
            defaults["max_len_b"] = max_length - 2
    return defaults


def _get_length_limit(generation: dict[str, Any], bound: str) -> int | None:
    """Return the "min" or "max" length including the start token. `*_new_tokens` overrides `*_length`."""
    new_token_count = generation.get(f"{bound}_new_tokens")
    return new_token_count + 1 if new_token_count else generation.get(f"{bound}_length")
