"""Writing a model for CTranslate2, by filling that library's model specification."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fairseq.checkpoints.exporters.routed_model import BANNED_SCORE, RoutedModel
from fairseq.checkpoints.exporters.tokenizer_definition import convert_symbols
from fairseq.errors import UserError, import_optional_library
from fairseq.models.stacks import LayerStack
from fairseq.modules.linear import Linear, Projection
from fairseq.ops.norms import RMSNorm

_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_accurate": "GELUTanh",
    "gelu_fast": "GELUTanh",
    "swish": "SWISH",
    "tanh": "Tanh",
}


def write_ctranslate2_model(routed: RoutedModel, directory: Path) -> None:
    specs = import_optional_library("ctranslate2", "ctranslate2").specs
    architecture, direction = routed.task.architecture, routed.direction
    if architecture.activation_fn not in _ACTIVATIONS:
        raise UserError(f"CTranslate2 lacks --activation-fn {architecture.activation_fn}; use --format transformers")
    routed.merge_adapters()
    encoder, decoder = routed.stacks.values()
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(**_get_stack_options(encoder, specs)),
        specs.TransformerDecoderSpec(**_get_stack_options(decoder, specs)),
    )
    spec.encoder.embeddings[0].weight = encoder.embed_tokens.weight
    spec.decoder.embeddings.weight = decoder.embed_tokens.weight
    for side in routed.stacks:
        _set_stack(getattr(spec, side), routed, side)
    _set_linear(spec.decoder.projection, routed.output_projection)
    if routed.output_projection.bias is not None:  # Marian's <pad> is untrained, and CTranslate2 would not ban it
        spec.decoder.projection.bias[direction.target_dictionary.specials.pad] = BANNED_SCORE

    spec.register_source_vocabulary(convert_symbols(direction.source_dictionary, direction.pipeline))
    spec.register_target_vocabulary(symbols := convert_symbols(direction.target_dictionary, direction.pipeline))
    specials, config = direction.search_specials, spec.config
    config.bos_token, config.eos_token = symbols[specials.bos], symbols[specials.eos]
    config.unk_token, config.decoder_start_token = symbols[specials.unk], symbols[direction.framing.decoder_start]
    config.layer_norm_epsilon = decoder.shape.eps
    if decoder.shape.has_wide_branches:
        config.add_attribute("requires_float32_activations", True)
    spec.validate()
    spec.optimize()
    spec.save(str(directory))


def _get_stack_options(stack: LayerStack, specs: Any) -> dict[str, Any]:
    return {
        "num_layers": len(stack.layers),
        "num_heads": stack.shape.heads,
        "pre_norm": stack.shape.normalize_before,
        "no_final_norm": stack.shape.normalize_before and stack.layer_norm is None,
        "activation": specs.Activation[_ACTIVATIONS[stack.shape.activation]],
        "layernorm_embedding": stack.layernorm_embedding is not None,
        "relative_attention_bias": stack.relative_bias is not None,
        "ffn_glu": stack.shape.is_gated,
        "rms_norm": not stack.shape.has_biases,
    }


def _set_stack(spec: Any, routed: RoutedModel, side: str) -> None:
    stack = routed.stacks[side]
    spec.scale_embeddings = stack.embed_scale != 1
    if stack.relative_bias is None:
        spec.position_encodings.encodings = routed.get_position_table(side)
    for name in ("layernorm_embedding", "layer_norm"):
        if (norm := getattr(stack, name)) is not None:
            _set_norm(getattr(spec, name), norm)
    for layer_spec, layer in zip(spec.layer, stack.layers, strict=True):
        attention = layer.self_attn
        _set_attention(
            layer_spec.self_attention, [attention.project, attention.out_proj], layer.self_attn_layer_norm, stack
        )
        if stack.relative_bias is not None:
            max_distance = np.int32(routed.task.architecture.relative_bias_distance)
            layer_spec.self_attention.relative_attention_bias = stack.relative_bias.weight
            layer_spec.self_attention.relative_attention_max_distance = max_distance
        if side == "decoder":
            attention = layer.encoder_attn
            projections = [attention.q_proj, attention.project_source, attention.out_proj]
            _set_attention(layer_spec.attention, projections, layer.encoder_attn_layer_norm, stack)
        _set_norm(layer_spec.ffn.layer_norm, layer.final_layer_norm)
        _set_linear(layer_spec.ffn.linear_0, layer.fc1)
        _set_linear(layer_spec.ffn.linear_1, layer.fc2)
        if stack.shape.is_gated:
            _set_linear(layer_spec.ffn.linear_0_noact, layer.fc_gate)


def _set_attention(spec: Any, projections: list[Linear | Projection], norm: nn.Module, stack: LayerStack) -> None:
    _set_norm(spec.layer_norm, norm)
    for linear_spec, projection in zip(spec.linear, projections, strict=True):
        _set_linear(linear_spec, projection)
    if stack.shape.attention_scale is not None:
        spec.queries_scale = stack.shape.attention_scale


def _set_linear(spec: Any, projection: Linear | Projection) -> None:
    layers = projection.layers if isinstance(projection, Projection) else [projection]
    spec.weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
    if biases := [layer.bias for layer in layers if layer.bias is not None]:
        spec.bias = torch.cat(list(biases))


def _set_norm(spec: Any, norm: Any) -> None:
    if isinstance(norm, RMSNorm):
        spec.gamma = norm.weight * norm.gain
    else:
        spec.gamma, spec.beta = norm.weight, norm.bias
