"""The tensor names of a BERT in transformers' format, and ours."""

import re

MODEL_PREFIX = "bert."  # absent from a model that was saved without a head
LAYER_PREFIX = "encoder.layer."  # followed by the layer's index; ours is "layers."

# transformers' name of a module or tensor, without the prefixes above, and our name for it.
TENSOR_NAMES = {
    "embeddings.word_embeddings": "embed_tokens",
    "embeddings.position_embeddings": "embed_positions",
    "embeddings.LayerNorm": "layernorm_embedding",
    # In each layer.
    "attention.self.query": "self_attn.q_proj",
    "attention.self.key": "self_attn.k_proj",
    "attention.self.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.out_proj",
    "attention.output.LayerNorm": "self_attn_layer_norm",
    "intermediate.dense": "fc1",
    "output.dense": "fc2",
    "output.LayerNorm": "final_layer_norm",
    # The masked-LM head.
    "cls.predictions.transform.dense": "head_dense",
    "cls.predictions.transform.LayerNorm": "head_layer_norm",
    "cls.predictions.bias": "output_projection.bias",
}
# Tensors that a file may repeat, each with our name of the tensor that it must equal.
TIED_NAMES = {
    "cls.predictions.decoder.weight": "embed_tokens.weight",
    "cls.predictions.decoder.bias": "output_projection.bias",
}
TOKEN_TYPE_NAME = "embeddings.token_type_embeddings.weight"
# Matched after renaming. Index buffers and the heads on the last layer cannot change a hidden state, and the token
# type embedding is added to the position embeddings.
REDUNDANT_NAMES = re.compile(
    r"embeddings\.(position_ids|token_type_ids|token_type_embeddings\.weight)"
    r"|(pooler|cls|classifier|qa_outputs|head_dense|head_layer_norm|output_projection)\..*"
)

_TENSORFLOW_SUFFIXES = {"gamma": "weight", "beta": "bias"}


def convert_tensor_name(name: str) -> str:
    """Return our name for the tensor that transformers calls `name`. An unknown module keeps its name."""
    name, layer_prefix = name.removeprefix(MODEL_PREFIX), ""
    module_name, _, suffix = name.rpartition(".")
    if suffix in _TENSORFLOW_SUFFIXES:
        name = f"{module_name}.{_TENSORFLOW_SUFFIXES[suffix]}"
    if name.startswith(LAYER_PREFIX):
        layer_index, _, name = name.removeprefix(LAYER_PREFIX).partition(".")
        layer_prefix = f"layers.{layer_index}."
    for transformers_name, our_name in TENSOR_NAMES.items():
        if name.startswith(transformers_name):
            return layer_prefix + our_name + name.removeprefix(transformers_name)
    return layer_prefix + name
