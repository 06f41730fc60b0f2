"""Reading the config of T5, T5 v1.1, Flan-T5, mT5 or MADLAD-400."""

import re
from pathlib import Path
from typing import Any

from fairseq.config.lang_pair import SIDES
from fairseq.config.presets import PRESETS, T5
from fairseq.errors import UserError
from fairseq.text.dictionary import Dictionary
from fairseq.utils.pretrained_files import require_positive_integers

SIZE_SETTING_BY_FLAG = {
    "encoder_embed_dim": "d_model",
    "encoder_ffn_embed_dim": "d_ff",
    "head_dim": "d_kv",
    "encoder_layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "relative_bias_buckets": "relative_attention_num_buckets",
    "relative_bias_distance": "relative_attention_max_distance",
    **{f"{side}_attention_heads": "num_heads" for side in SIDES},
}
_DEFAULTS = {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6}
_TRANSLATION_TASK = re.compile(r"translation_(\w+?)_to_(\w+)")
_MADLAD_TOKEN = re.compile(r"^<2([a-z]{2,3}(?:[_-][\w-]+)?)>$", re.MULTILINE)


def convert_t5_architecture(config: dict[str, Any], path: Path) -> tuple[dict[str, Any], str]:
    """Return the architecture flags of `config`, the content of `path`, and transformers' name of its activation."""
    config = _DEFAULTS | {"num_decoder_layers": config.get("num_layers")} | _drop_nulls(config)
    require_positive_integers(config, ("vocab_size", *SIZE_SETTING_BY_FLAG.values()), path)
    if not isinstance(eps := config["layer_norm_epsilon"], int | float):
        raise UserError(f"{path}: layer_norm_epsilon must be a number, not {eps!r:.60}")
    is_mt5 = config["model_type"] == "mt5"
    projection = str(config.get("feed_forward_proj", "gated-gelu" if is_mt5 else "relu"))
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    # transformers 5 saves every T5 as tied. Only a model that scales its decoder's output really is.
    is_tied = not is_mt5 and config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    flags = {
        "arch": T5,
        **PRESETS[T5],
        **{flag: config[setting] for flag, setting in SIZE_SETTING_BY_FLAG.items()},
        "gated_ffn": bool(config.get("is_gated_act", projection.startswith("gated-"))),
        "rms_norm_eps": eps,
        "share_all_embeddings": bool(is_tied),
    }
    return flags, config.get("dense_act_fn", activation)


def read_t5_prompts(config: dict[str, Any], dictionary: Dictionary) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the value of `PretrainedSpec.prompts`, and the generation settings of the first translation task."""
    if codes := _MADLAD_TOKEN.findall(dictionary.serialized_symbols):
        return {f"*-{code}": f"<2{code}>" for code in codes}, {}
    tasks = {
        f"{match[1]}-{match[2]}": settings
        for name, settings in (config.get("task_specific_params") or {}).items()
        if (match := _TRANSLATION_TASK.fullmatch(name)) and isinstance(settings, dict) and settings.get("prefix")
    }
    return {pair: str(settings["prefix"]).strip() for pair, settings in tasks.items()}, next(iter(tasks.values()), {})


def _drop_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None}
