"""What each --arch changes from the defaults of `ArchitectureConfig` and `DropoutConfig`."""

from typing import Any


def _set_both_sides(**settings: Any) -> dict[str, Any]:
    return {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in settings.items()}


_IWSLT = _set_both_sides(embed_dim=512, ffn_embed_dim=1024, attention_heads=4)
_BIG = _set_both_sides(embed_dim=1024, ffn_embed_dim=4096, attention_heads=16) | {"dropout": 0.3}
_MBART = _set_both_sides(learned_pos=True) | {
    "share_all_embeddings": True,
    "layernorm_embedding": True,
    "activation_fn": "gelu",
}
_MBART_BASE = _MBART | _set_both_sides(attention_heads=12) | {"encoder_embed_dim": 768, "encoder_ffn_embed_dim": 3072}


def _create_abnet_preset(heads: int, ffn_width: int) -> dict[str, Any]:
    """These sizes are those of the decoder's adapters."""
    return _set_both_sides(learned_pos=True) | {"decoder_attention_heads": heads, "decoder_ffn_embed_dim": ffn_width}


# A preset's name starts with its family's.
ABNET, BERT_ENCODER, MASK_PREDICT = (
    "transformer_nat_ymask_bert_two_adapter",
    "bert_encoder_transformer",
    "mask_predict_transformer",
)

MARIAN = "marian"  # its sinusoidal positions differ from fairseq's
T5 = "t5"  # RMS norm, no biases, unscaled attention with a relative position bias, and one embedding table

PRESETS: dict[str, dict[str, Any]] = {
    "transformer": {},
    "transformer_tiny": _set_both_sides(layers=2, attention_heads=2)
    | {"encoder_embed_dim": 64, "encoder_ffn_embed_dim": 64},
    "transformer_iwslt_de_en": _IWSLT,
    "transformer_wmt_en_de": {},
    "transformer_vaswani_wmt_en_de_big": _BIG,
    "transformer_vaswani_wmt_en_fr_big": _BIG | {"dropout": 0.1},
    "transformer_wmt_en_de_big": _BIG | {"attention_dropout": 0.1},
    "transformer_wmt_en_de_big_t2t": (
        _BIG | _set_both_sides(normalize_before=True) | {"attention_dropout": 0.1, "activation_dropout": 0.1}
    ),
    "multilingual_transformer": {},
    "multilingual_transformer_iwslt_de_en": _IWSLT,
    ABNET: _create_abnet_preset(8, 2048),
    f"{ABNET}_deep_small": _create_abnet_preset(4, 512),
    f"{ABNET}_iwslt_de_en": _create_abnet_preset(4, 1024),
    f"{ABNET}_wmt_en_de_bert_base": _create_abnet_preset(8, 2048),
    BERT_ENCODER: {"encoder_learned_pos": True},
    f"{BERT_ENCODER}_iwslt_de_en": _IWSLT | {"encoder_learned_pos": True},
    MASK_PREDICT: {"max_target_positions": 1023},
    f"{MASK_PREDICT}_iwslt_de_en": _IWSLT | {"max_target_positions": 1023},
    MARIAN: {"activation_fn": "swish", "max_source_positions": 512, "max_target_positions": 512},
    T5: _set_both_sides(normalize_before=True) | {"no_token_positional_embeddings": True, "no_scale_embedding": True},
    "mbart_base": _MBART_BASE,
    "mbart_base_wmt20": _MBART_BASE | {"layernorm_embedding": False},
    "mbart_large": (
        _MBART
        | _set_both_sides(layers=12, attention_heads=16)
        | {"encoder_embed_dim": 1024, "encoder_ffn_embed_dim": 4096}
    ),
}
