"""Reading the config of M2M-100, NLLB, mBART-50, Marian, BART or T5 in transformers' format, as one of our checkpoints.

Such a checkpoint has no tensors. Its weights are external, like those of a frozen pretrained parent.
"""

import re
from pathlib import Path
from typing import Any

from fairseq.checkpoints.formats.t5_config import convert_t5_architecture, read_t5_prompts
from fairseq.checkpoints.formats.transformers_generation import get_search_defaults, refuse_unsupported_settings
from fairseq.checkpoints.formats.transformers_names import T5_FAMILIES
from fairseq.config.lang_pair import SIDES
from fairseq.config.presets import MARIAN
from fairseq.errors import UserError
from fairseq.tasks.pretrained import PretrainedSpec
from fairseq.text.dictionary import Dictionary
from fairseq.text.pretrained_tokenizer import read_pretrained_tokenizer
from fairseq.text.tokenizer_config import read_tokenizer_settings
from fairseq.utils.pretrained_files import PretrainedFiles, read_json, require_positive_integers
from fairseq.utils.serialization import to_record

ANY_PAIR = ("src", "tgt")  # for a model whose files name no languages

_PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
_LEARNED_POSITIONS = {"encoder_learned_pos": True, "decoder_learned_pos": True, "layernorm_embedding": True}
# The architecture flags that each model_type implies.
_FLAGS_BY_FAMILY: dict[str, dict[str, Any]] = {
    "m2m_100": _PRE_NORM,
    "mbart": _PRE_NORM | _LEARNED_POSITIONS,
    "bart": _LEARNED_POSITIONS,
    "marian": {"arch": MARIAN},
}
SIZE_SETTING_BY_FLAG = {"encoder_embed_dim": "d_model", "max_source_positions": "max_position_embeddings"}
SIZE_SETTING_BY_FLAG |= {f"{side}_{name}": f"{side}_{name}" for side in SIDES for name in ("layers", "attention_heads")}
SIZE_SETTING_BY_FLAG |= {f"{side}_ffn_embed_dim": f"{side}_ffn_dim" for side in SIDES}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_accurate", "swish": "swish", "silu": "swish"}
# The forms of a family's language tokens, as a pattern and as a template. NLLB has M2M-100's model_type.
_LANGUAGE_TOKEN_FORMATS: dict[str, dict[str, str]] = {
    "m2m_100": {r"([a-z]{3}_[A-Z][a-z]{3})": "{}", r"__([a-z]{2,3})__": "__{}__"},
    "mbart": {r"([a-z]{2}_[A-Z]{2})": "{}"},
    "marian": {r">>(\w+)<<": ">>{}<<"},
}


def is_transformers_model(path: Path) -> bool:
    """Return whether `path` is a directory in transformers' format, or can only be a hub name."""
    if path.exists():
        return (path / "config.json").is_file() or (path / "adapter_config.json").is_file()
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.+-]*(?<!\.pt)(@\S+)?", str(path))
    return bool(is_hub_name) and not any(path.parent.glob("*.pt"))


def read_transformers_config(path: Path, applies_adapter: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings and the metadata of a checkpoint that describes the model at `path`.

    `applies_adapter` says that the caller loads the peft adapter in `path`.
    """
    source = PretrainedFiles.locate(str(path.resolve() if path.exists() else path))
    if not applies_adapter:
        source.refuse_adapter_files()
    config = read_json(config_path := source.get_file("config.json"))
    settings, tokenizer_settings = _convert_architecture(config, config_path), read_tokenizer_settings(source, config)
    family = config["model_type"]
    is_t5 = family in T5_FAMILIES
    row_counts = config["vocab_size"], config.get("decoder_vocab_size") or config["vocab_size"]
    pipeline, (source_dictionary, target_dictionary) = read_pretrained_tokenizer(
        source, tokenizer_settings, row_counts, is_t5
    )
    generation = read_json(generation_path := source.find_file("generation_config.json") or config_path)
    prompts, task_settings = read_t5_prompts(config, source_dictionary) if is_t5 else ({}, {})
    generation = task_settings | generation
    refuse_unsupported_settings(generation, generation_path, target_dictionary, family)

    token_template, token_languages = _find_language_tokens(family, source_dictionary)
    source_languages = target_languages = token_languages
    if family == "marian":
        source_languages = _parse_marian_languages(tokenizer_settings, "source_lang")
        target_languages = token_languages or _parse_marian_languages(tokenizer_settings, "target_lang")
        settings["encoder_langtok"] = "tgt" if token_languages else None
    elif is_t5:
        source_languages = list(dict.fromkeys(pair.partition("-")[0] for pair in prompts if pair[0] != "*"))
        target_languages = list(dict.fromkeys(pair.partition("-")[2] for pair in prompts))
    elif family != "bart":
        _require_prefix_tokens(path, config, tokenizer_settings, token_languages)
        settings |= {"encoder_langtok": "src", "decoder_langtok": True}
    trained_pairs: list[tuple[str, ...]] = []
    if is_t5 and source_languages:
        trained_pairs = [tuple(pair.split("-")) for pair in prompts]
    elif len(source_languages) <= 1 and len(target_languages) <= 1:
        trained_pairs.append((*(source_languages or ANY_PAIR[:1]), *(target_languages or ANY_PAIR[1:])))
    if family == "marian" and len(source_languages) == 1 and len(source_languages[0]) != 2:
        source_languages = []  # the code may name a group of languages, as mul does

    decoder_start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    spec = PretrainedSpec(
        source.name,
        source.revision,
        source_languages,
        target_languages,
        token_template,
        source_starts_with_bos=family == "bart",
        target_starts_with_bos=family == "bart" and generation.get("forced_bos_token_id") is not None,
        decoder_start=target_dictionary.specials.eos if decoder_start is None else decoder_start,
        search_defaults=get_search_defaults(generation),
        is_sentence_level=family != "bart",
        prompts=prompts,
    )
    dictionary_texts = {("encoder", ANY_PAIR[0]): source_dictionary.serialized_symbols}
    if not (settings["share_all_embeddings"] or is_t5):
        dictionary_texts["decoder", ANY_PAIR[1]] = target_dictionary.serialized_symbols
    return settings, {
        "pairs": [ANY_PAIR],
        "trained": trained_pairs,
        "adapters": {},
        "pipeline": to_record(pipeline),
        "dictionaries": dictionary_texts,
        "published": to_record(spec),
    }


def _parse_marian_languages(tokenizer_settings: dict[str, Any], key: str) -> list[str]:
    return re.findall(r"[\w-]+", str(tokenizer_settings.get(key, "")))


def _require_prefix_tokens(
    path: Path, config: dict[str, Any], tokenizer_settings: dict[str, Any], token_languages: list[str]
) -> None:
    """Reject a multilingual model whose language tokens are missing or follow the sentence."""
    if not token_languages:
        raise UserError(f"the tokenizer of {path} lists no language tokens")
    is_mbart_50 = "MBart50" in f"{config} {tokenizer_settings}" or len(token_languages) > 50
    if tokenizer_settings.get("legacy_behaviour") or (config["model_type"] == "mbart" and not is_mbart_50):
        raise UserError(f"{path} puts its language token last, as mBART-25 does, which is not supported")


def _convert_architecture(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Validate `config`, the content of `path`, and return the equivalent architecture flags."""
    if (family := config.get("model_type")) not in (*_FLAGS_BY_FAMILY, *T5_FAMILIES):
        raise UserError(
            f"{path}: model_type is {family}, but only M2M-100, dense NLLB, mBART-50, Marian, BART, T5 and mT5 load"
        )
    for name in ("auto_map", "quantization_config"):
        if config.get(name):
            raise UserError(f"{path} has {name}, but models with custom code or quantized weights are not supported")
    for name in ("scale_embedding", "tie_word_embeddings", "share_encoder_decoder_embeddings"):
        if isinstance(config.get(name), str):
            raise UserError(f"{path}: {name} must be true or false, not the string {config[name]!r:.60}")
    flags, activation = (convert_t5_architecture if family in T5_FAMILIES else _convert_bart_architecture)(config, path)
    if activation not in _ACTIVATIONS:
        raise UserError(f"{path}: the activation {activation} is not supported")
    return flags | {"task": "translation_multi_simple_epoch", "activation_fn": _ACTIVATIONS[activation]}


def _convert_bart_architecture(config: dict[str, Any], path: Path) -> tuple[dict[str, Any], str]:
    """Return the flags of a family that has BART's settings, and transformers' name of its activation."""
    require_positive_integers(config, ("vocab_size", *SIZE_SETTING_BY_FLAG.values()), path)
    family = config["model_type"]
    is_tied = config.get("tie_word_embeddings", True)
    flags = {
        "arch": "transformer",
        **{flag: config[setting] for flag, setting in SIZE_SETTING_BY_FLAG.items()},
        "max_target_positions": config["max_position_embeddings"],
        "no_scale_embedding": not config.get("scale_embedding", family == "m2m_100"),
        "share_decoder_input_output_embed": is_tied,
        "share_all_embeddings": is_tied and config.get("share_encoder_decoder_embeddings", True),
        **_FLAGS_BY_FAMILY[family],
    }
    return flags, config.get("activation_function", "relu" if family == "m2m_100" else "gelu")


def _find_language_tokens(family: str, dictionary: Dictionary) -> tuple[str, list[str]]:
    """Return the template of the language tokens in `dictionary`, and their language codes."""
    for pattern, template in _LANGUAGE_TOKEN_FORMATS.get(family, {}).items():
        if codes := re.findall(f"^{pattern}$", dictionary.serialized_symbols, re.MULTILINE):
            return template, codes
    return "__{}__", []
