"""The tensor names of upstream fairseq before 0.10, which many pretrained models use. Later names equal ours."""

import re

from torch import Tensor

# A substring of upstream's name, and our name for it. A tensor with several of ours is their concatenation.
TENSOR_NAMES = {
    "_attn.in_proj_weight": ("_attn.q_proj.weight", "_attn.k_proj.weight", "_attn.v_proj.weight"),
    "_attn.in_proj_bias": ("_attn.q_proj.bias", "_attn.k_proj.bias", "_attn.v_proj.bias"),
    "layer_norms.0": ("self_attn_layer_norm",),  # only encoder layers had numbered norms
    "layer_norms.1": ("final_layer_norm",),
    "decoder.embed_out": ("decoder.output_projection.weight",),
}
_LEGACY_NAME = re.compile("|".join(map(re.escape, TENSOR_NAMES)))


def convert_legacy_tensors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` under our names, with concatenated projections split."""
    renamed = {}
    for name, tensor in weights.items():
        if not (match := _LEGACY_NAME.search(name)):
            renamed[name] = tensor
            continue
        replacements = TENSOR_NAMES[match[0]]
        chunks = tensor.chunk(len(replacements)) if len(replacements) > 1 else (tensor,)
        for replacement, chunk in zip(replacements, chunks, strict=True):
            renamed[name.replace(match[0], replacement)] = chunk
    return renamed
