"""The tensor names of models in transformers' format, and ours. Import and export read the same tables."""

import re
from functools import cache

MODEL_PREFIX = "model."  # removed before any name below applies; T5 has none
SHARED_EMBEDDING_NAME = "shared.weight"
OUTPUT_BIAS_NAME = "final_logits_bias"  # of shape [1, vocabulary]; ours is flat
T5_FAMILIES = "t5", "mt5"

# A file may store any one of these tied tensors. They are in order of preference.
TIED_NAMES = SHARED_EMBEDDING_NAME, "decoder.embed_tokens.weight", "lm_head.weight", "encoder.embed_tokens.weight"
# Version markers, buffers that transformers recomputes when it loads a model, and a bias that T5 never reads.
REDUNDANT_NAMES = re.compile(
    r"(en|de)coder\.(version|embed_positions\.(weights|_float_tensor))"
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
)

# transformers' name, and ours, for a module or a tensor. `{}` is a layer's index. Other names are the same in both.
_COMMON_NAMES = {"lm_head": "decoder.output_projection", OUTPUT_BIAS_NAME: "decoder.output_projection.bias"}


def _list_t5_names(is_gated: bool) -> dict[str, str]:
    def list_attention_names(module: str, our_module: str) -> dict[str, str]:
        projections = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": "out_proj"}
        names = {f"{module}.{name}": f"{our_module}.{our_name}" for name, our_name in projections.items()}
        return names | {"layer_norm": f"{our_module}_layer_norm"}

    linears = ({"wi_0": "fc1", "wi_1": "fc_gate"} if is_gated else {"wi": "fc1"}) | {"wo": "fc2"}
    feed_forward = {f"DenseReluDense.{name}": our_name for name, our_name in linears.items()}
    feed_forward["layer_norm"] = "final_layer_norm"
    self_attention = list_attention_names("SelfAttention", "self_attn")
    sublayers_by_side = {
        "encoder": [self_attention, feed_forward],
        "decoder": [self_attention, list_attention_names("EncDecAttention", "encoder_attn"), feed_forward],
    }
    names = {}
    for side, sublayers in sublayers_by_side.items():
        names[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"] = f"{side}.relative_bias"
        names[f"{side}.final_layer_norm"] = f"{side}.layer_norm"
        for index, sublayer in enumerate(sublayers):
            for name, our_name in sublayer.items():
                names[f"{side}.block.{{}}.layer.{index}.{name}"] = f"{side}.layers.{{}}.{our_name}"
    return names


@cache
def _get_table(family: str, is_gated: bool, is_export: bool) -> dict[str, str]:
    if family == "fsmt":  # a port of fairseq's classes, which only an export writes
        return {}
    names = _COMMON_NAMES | (_list_t5_names(is_gated) if family in T5_FAMILIES else {})
    return {our_name: name for name, our_name in names.items()} if is_export else names


def to_our_name(family: str, name: str) -> str:
    """Convert the name of a tensor or a module. `family` is the model_type, and `name` has no `MODEL_PREFIX`."""
    return _rename(name, _get_table(family, is_gated=".wi_" in name, is_export=False))


def to_transformers_name(family: str, our_name: str, is_gated: bool = False) -> str:
    """The inverse of `to_our_name`. `is_gated` is the architecture's --gated-ffn."""
    return _rename(our_name, _get_table(family, is_gated, is_export=True))


def _rename(name: str, table: dict[str, str]) -> str:
    module = name.removesuffix(".weight")
    suffix = name[len(module) :]
    if module in table:
        return table[module] + suffix
    if (index := re.search(r"\d+", module)) and (pattern := module.replace(index[0], "{}", 1)) in table:
        return table[pattern].format(index[0]) + suffix
    return name
