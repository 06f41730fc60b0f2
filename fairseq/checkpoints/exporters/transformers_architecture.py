"""Choosing the transformers class that computes exactly what a model trained here computes, and writing its config."""

from typing import Any

from fairseq.checkpoints.exporters.routed_model import RoutedModel
from fairseq.checkpoints.formats import t5_config, transformers_config
from fairseq.config.model import ArchitectureConfig
from fairseq.config.presets import T5
from fairseq.errors import UserError
from fairseq.modules.embeddings import SinusoidalPositions
from fairseq.text.dictionary import PAD

_CLASS_PREFIXES = {
    "fsmt": "FSMT",
    "m2m_100": "M2M100",
    "blenderbot": "Blenderbot",
    "bart": "Bart",
    "mbart": "MBart",
    "t5": "T5",
}
_ACTIVATIONS = {"gelu_accurate": "gelu_new", "gelu_fast": "gelu_new"}  # the others have the same names


def create_config(routed: RoutedModel, symbol_count: int) -> dict[str, Any]:
    """Return the content of config.json. `symbol_count` is the size of the tokenizer's vocabulary."""
    architecture, direction = routed.task.architecture, routed.direction
    target_count = len(direction.target_dictionary)
    family = _select_family(routed, has_source_only_symbols=symbol_count > target_count)
    activation = _ACTIVATIONS.get(architecture.activation_fn, architecture.activation_fn)
    is_tied = architecture.share_all_embeddings and symbol_count == target_count
    config = {
        "model_type": family,
        "architectures": [f"{_CLASS_PREFIXES[family]}ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "tie_word_embeddings": is_tied,
        "pad_token_id": direction.target_dictionary.specials.pad,
        "eos_token_id": direction.search_specials.eos,
        "decoder_start_token_id": direction.framing.decoder_start,
    }
    sizes = (t5_config if family == T5 else transformers_config).SIZE_SETTING_BY_FLAG
    config |= {setting: getattr(architecture, flag) for flag, setting in sizes.items()}
    if family == T5:
        return config | {
            "vocab_size": symbol_count,
            "d_kv": routed.model.head_dim,
            "feed_forward_proj": f"gated-{activation}" if architecture.gated_ffn else activation,
            "dense_act_fn": activation,
            "layer_norm_epsilon": architecture.rms_norm_eps,
        }
    config |= {
        "max_position_embeddings": min(architecture.max_source_positions, architecture.max_target_positions),
        "activation_function": activation,
        "scale_embedding": not architecture.no_scale_embedding,
    }
    if family == "fsmt":
        languages = list(direction.lang_pair.languages)
        return config | {"src_vocab_size": symbol_count, "tgt_vocab_size": target_count, "langs": languages}
    return config | {"vocab_size": symbol_count}


def _select_family(routed: RoutedModel, has_source_only_symbols: bool) -> str:
    """Return a model_type. All except M2M-100 read their position table from the weights, so any table fits them."""
    architecture = routed.task.architecture
    if feature := _find_unsupported_feature(architecture, has_source_only_symbols):
        raise UserError(f"no class in transformers has {feature}; use --format ctranslate2")
    if architecture.arch == T5:
        return T5
    if architecture.layernorm_embedding:
        return "mbart" if architecture.encoder_normalize_before else "bart"
    if not architecture.encoder_normalize_before:
        return "fsmt"
    is_sinusoidal = all(type(stack.embed_positions) is SinusoidalPositions for stack in routed.stacks.values())
    # M2M-100 has no output bias with which to ban source-only symbols, and its positions start after <pad>'s id.
    fits_m2m = is_sinusoidal and not has_source_only_symbols and routed.direction.target_dictionary.specials.pad == PAD
    return "m2m_100" if fits_m2m else "blenderbot"


def _find_unsupported_feature(architecture: ArchitectureConfig, has_source_only_symbols: bool) -> str | None:
    def differs_by_side(name: str) -> bool:
        return getattr(architecture, f"encoder_{name}") != getattr(architecture, f"decoder_{name}")

    is_t5 = architecture.arch == T5
    features = {
        "a decoder whose width differs from the encoder's": differs_by_side("embed_dim"),
        "only one of --encoder-normalize-before and --decoder-normalize-before": differs_by_side("normalize_before"),
        "--no-decoder-final-norm": architecture.no_decoder_final_norm and architecture.decoder_normalize_before,
        "a T5 whose dictionary lacks some subwords of its subword model": is_t5 and has_source_only_symbols,
        "a T5 whose stacks differ in their heads or feed-forward width": is_t5
        and (differs_by_side("attention_heads") or differs_by_side("ffn_embed_dim")),
    }
    return next((feature for feature, is_present in features.items() if is_present), None)
