"""CTranslate2 as a peer: converting a parent model, and building its vocabulary shortlist."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ctranslate2.specs import TransformerSpec

from fairseq.config.commands import EngineConfig
from fairseq.config.lang_pair import LangPair
from fairseq.inference.engine import Engine
from fairseq.tasks.splits import open_split

# A shortlist has the most frequent target tokens, plus the most associated ones per source token.
_FREQUENT_TOKEN_COUNT, _CANDIDATES_PER_TOKEN = 200, 20
_PAIR = LangPair("de", "en")


def convert_with_shortlist(checkpoint: Path, data: Path, output_directory: Path) -> None:
    """Write an int8 model with a shortlist."""
    engine = convert_model(checkpoint, data, output_directory, "int8")
    direction = engine.get_direction(_PAIR)
    bitext = open_split(engine.data_bin, "train", direction, False)[0].to_bitext()
    indices = np.arange(min(len(bitext.source), 30_000))
    sources, targets = [side.take(indices).to_arrays() for side in (bitext.source, bitext.target)]
    _write_shortlist(output_directory / "vmap.txt", sources, targets, direction.target_dictionary.symbols)


def convert_model(checkpoint: Path, data: Path, output_directory: Path, quantization: str) -> Engine:
    """Convert a post-norm ReLU Transformer without adapters, and return the Engine of `checkpoint`."""
    engine = Engine.load(EngineConfig.from_values({"path": str(checkpoint), "data": str(data), "cpu": True}))
    model, direction = engine.models[0], engine.get_direction(_PAIR)
    architecture = model.architecture
    spec = TransformerSpec.from_config(
        (architecture.encoder_layers, architecture.decoder_layers), architecture.encoder_attention_heads, pre_norm=False
    )
    encoder, decoder = model.get_encoder(direction.lang_pair), model.get_decoder(direction.lang_pair)
    spec.encoder.embeddings[0].weight = encoder.embed_tokens.weight.numpy()
    spec.decoder.embeddings.weight = decoder.embed_tokens.weight.numpy()
    _copy_linear(spec.decoder.projection, decoder.output_projection)
    for stack_spec, stack in ((spec.encoder, encoder), (spec.decoder, decoder)):
        stack_spec.position_encodings.encodings = stack.get_buffer("embed_positions.table").numpy()
        for layer_spec, layer in zip(stack_spec.layer, stack.layers, strict=True):
            _copy_layer(layer_spec, layer, has_cross_attention=stack is decoder)
    spec.register_source_vocabulary(direction.source_dictionary.symbols)
    spec.register_target_vocabulary(direction.target_dictionary.symbols)
    spec.config.add_source_eos, spec.config.decoder_start_token = True, "</s>"
    spec.validate()
    spec.optimize(quantization=quantization)
    output_directory.mkdir(parents=True, exist_ok=True)
    spec.save(str(output_directory))
    return engine


def _copy_layer(spec: Any, layer: Any, has_cross_attention: bool) -> None:
    attention = layer.self_attn
    _copy_linear(spec.self_attention.linear[0], attention.q_proj, attention.k_proj, attention.v_proj)
    _copy_linear(spec.self_attention.linear[1], attention.out_proj)
    _copy_layer_norm(spec.self_attention.layer_norm, layer.self_attn_layer_norm)
    _copy_linear(spec.ffn.linear_0, layer.fc1)
    _copy_linear(spec.ffn.linear_1, layer.fc2)
    _copy_layer_norm(spec.ffn.layer_norm, layer.final_layer_norm)
    if has_cross_attention:
        attention = layer.encoder_attn
        _copy_linear(spec.attention.linear[0], attention.q_proj)
        _copy_linear(spec.attention.linear[1], attention.k_proj, attention.v_proj)
        _copy_linear(spec.attention.linear[2], attention.out_proj)
        _copy_layer_norm(spec.attention.layer_norm, layer.encoder_attn_layer_norm)


def _copy_layer_norm(spec: Any, layer_norm: Any) -> None:
    spec.gamma, spec.beta = layer_norm.weight.numpy(), layer_norm.bias.numpy()


def _copy_linear(spec: Any, *layers: Any) -> None:
    """Concatenate `layers` along the output dimension into `spec`."""
    spec.weight = torch.cat([layer.weight for layer in layers]).numpy()
    if layers[0].bias is not None:
        spec.bias = torch.cat([layer.bias for layer in layers]).numpy()


def _write_shortlist(path: Path, sources: list[np.ndarray], targets: list[np.ndarray], symbols: list[str]) -> None:
    """Rank target tokens by Dice's coefficient over the sentence pairs. `symbols` is the joint dictionary."""
    cooccurrences: dict[int, Counter[int]] = defaultdict(Counter)
    source_counts, target_counts = Counter[int](), Counter[int]()
    for source, target in zip(sources, targets, strict=True):
        source_tokens, target_tokens = set(source.tolist()), set(target.tolist())
        source_counts.update(source_tokens)
        target_counts.update(target_tokens)
        for source_token in source_tokens:
            cooccurrences[source_token].update(target_tokens)
    shortlists = {"": [token for token, _ in target_counts.most_common(_FREQUENT_TOKEN_COUNT)]}
    for source_token, counts in cooccurrences.items():
        dice_scores = Counter[int]()
        for target_token, count in counts.items():
            dice_scores[target_token] = 10**6 * count // (source_counts[source_token] + target_counts[target_token])
        shortlists[symbols[source_token]] = [token for token, _ in dice_scores.most_common(_CANDIDATES_PER_TOKEN)]
    lines = (f"{key}\t{' '.join(symbols[token] for token in tokens)}\n" for key, tokens in shortlists.items())
    path.write_text("".join(lines), encoding="utf-8")
