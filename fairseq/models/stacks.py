"""The Transformer encoder and decoder."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fairseq.config.model import ArchitectureConfig, DropoutConfig
from fairseq.config.presets import MARIAN, T5
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.batch import PackedTokens
from fairseq.modules.backend_module import BackendModule
from fairseq.modules.embeddings import (
    AddedVocabulary,
    Embedding,
    LearnedPositions,
    MarianPositions,
    RelativePositionBias,
    SinusoidalPositions,
)
from fairseq.modules.layer_shape import LayerShape
from fairseq.modules.linear import Linear
from fairseq.modules.multihead_attention import AnyLayout, EncoderKV, KVCache
from fairseq.modules.named_modules import NamedModules
from fairseq.modules.transformer_layer import TransformerDecoderLayer, TransformerEncoderLayer, TransformerLayer
from fairseq.ops.backend import Hidden
from fairseq.ops.layout import Layout
from fairseq.ops.norms import RMSNorm
from fairseq.ops.packed_adapter import NO_CAPACITY, AdapterCapacity, PackedAdapter, RowAdapters

type PositionEncoding = Literal["sinusoidal", "marian", "learned", "learned_without_offset"]

_POSITION_MODULES = {
    "sinusoidal": SinusoidalPositions,
    "marian": MarianPositions,
    "learned": LearnedPositions,
    "learned_without_offset": Embedding,
}


def _select_position_encoding(architecture: ArchitectureConfig, is_learned: bool) -> PositionEncoding | None:
    if architecture.no_token_positional_embeddings:
        return None
    if is_learned:
        return "learned"
    return "marian" if architecture.arch == MARIAN else "sinusoidal"


@dataclass(frozen=True)
class StackShape:
    layer: LayerShape
    layer_count: int
    max_positions: int
    position_encoding: PositionEncoding | None
    embed_scale: float
    has_embedding_norm: bool
    has_final_norm: bool
    relative_bias: tuple[int, int] | None = None  # its bucket count and its maximum distance

    @classmethod
    def from_architecture(cls, side: str, architecture: ArchitectureConfig, dropout: DropoutConfig) -> "StackShape":
        names = "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before", "learned_pos", "layers"
        width, ffn_width, heads, pre_norm, is_learned, layer_count = (
            getattr(architecture, f"{side}_{name}") for name in names
        )
        rates = dropout.dropout, dropout.attention_dropout, dropout.activation_dropout, dropout.adapter_dropout
        layer, relative_bias = LayerShape(width, ffn_width, heads, pre_norm, architecture.activation_fn, *rates), None
        if architecture.arch == T5:
            relative_bias = architecture.relative_bias_buckets, architecture.relative_bias_distance
            layer = replace(
                layer,
                eps=architecture.rms_norm_eps,
                head_dim=architecture.head_dim,
                attention_scale=1.0,
                has_biases=False,
                is_gated=architecture.gated_ffn,
                has_wide_branches=True,
            )
        return cls(
            layer,
            layer_count,
            architecture.max_source_positions if side == "encoder" else architecture.max_target_positions,
            _select_position_encoding(architecture, is_learned),
            1.0 if architecture.no_scale_embedding else width**0.5,
            architecture.layernorm_embedding,
            pre_norm and not (side == "decoder" and architecture.no_decoder_final_norm),
            relative_bias,
        )


class LayerStack(BackendModule):
    """The base class of encoders and decoders: embeddings, a list of layers, and an optional final norm."""

    layers: Any  # a ModuleList, whose items torch cannot type

    def __init__(self, shape: StackShape, embedding: Embedding, causal: bool = False) -> None:
        super().__init__()
        self.shape, self.embed_scale, width = shape.layer, shape.embed_scale, shape.layer.width
        self.embed_tokens = embedding
        self.embed_positions: nn.Module | None = None
        if shape.position_encoding:
            self.embed_positions = _POSITION_MODULES[shape.position_encoding](shape.max_positions, width)
        self.relative_bias = None
        if shape.relative_bias:
            self.relative_bias = RelativePositionBias(self.shape.heads, *shape.relative_bias, causal)
        self.layernorm_embedding = self.shape.create_norm() if shape.has_embedding_norm else None
        self.layers = nn.ModuleList()
        self.layer_norm = self.shape.create_norm() if shape.has_final_norm else None
        self.adapters = NamedModules()  # the vocabularies of added languages
        self.checkpoints_activations = False  # whether training keeps only each layer's input
        self.site_count = 0  # the length of a packed adapter's table

    def add_layers(self, layers: Iterable[TransformerLayer]) -> None:
        for layer in layers:
            self.layers.append(layer)
            self.site_count = layer.assign_sites(self.site_count)

    def create_row_adapters(
        self,
        sentences: Sequence[Sequence[PackedAdapter]],
        row_counts: np.ndarray | int,
        row_capacity: int = 0,
        min_capacity: AdapterCapacity = NO_CAPACITY,
    ) -> RowAdapters | None:
        """Sentence i has `row_counts[i]` rows and the packed adapters `sentences[i]`. See `RowAdapters`."""
        adapters = RowAdapters.from_rows(sentences, self.backend.device, self.backend.activation_dtype, min_capacity)
        return adapters and adapters.repeat_rows(row_counts, row_capacity)

    def get_vocabulary(self, language: str) -> Any:
        """Return the module that has the `embed_tokens` of `language` and, in a decoder, its `output_projection`."""
        return self.adapters[language] if language in self.adapters else self  # noqa: SIM401 (it has no `get`)

    def add_vocabulary(self, language: str, size: int) -> None:
        projection = getattr(self, "output_projection", None)
        is_tied = projection is not None and projection.weight is self.embed_tokens.weight
        self.adapters[language] = AddedVocabulary(size, self.shape.width, projection is not None, is_tied)

    def embed(
        self, tokens: Tensor, positions: Tensor, language: str, external_language_token: tuple[str, int] | None = None
    ) -> Hidden:
        """The id after the last row of the table of `language` selects `external_language_token`."""
        table = self.get_vocabulary(language).embed_tokens
        if external_language_token is None:
            x = table(tokens)
        else:
            external_language, external_row = external_language_token
            external_table = self.get_vocabulary(external_language).embed_tokens
            external_embedding, external_id = external_table(tokens.new_full((1,), external_row)), len(table.weight)
            x = torch.where(
                tokens[:, None] == external_id, external_embedding, table(tokens.clamp(max=external_id - 1))
            )
        x = x * self.embed_scale
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions)
        if self.layernorm_embedding is not None:
            x = self.backend.add_norm(x, None, self.layernorm_embedding).residual
        return self.backend.add(None, x, self.shape.dropout if self.training else 0.0)

    def run_layer(self, layer: Callable[..., Hidden], x: Hidden, layer_kv: EncoderKV | None = None) -> Hidden:
        """Return `layer(x)` or `layer(x, layer_kv)`, with activation checkpointing if it is enabled."""
        kv_arguments = [layer_kv] if layer_kv else []
        if not (self.checkpoints_activations and torch.is_grad_enabled()):
            return layer(x, *kv_arguments)

        def run_on_tensors(residual: Tensor, *keys: Tensor) -> Tensor:
            detached = (replace(kv, keys=tensor) for kv, tensor in zip(kv_arguments, keys, strict=True))
            return layer(Hidden(residual, residual), *detached).residual

        residual = self.backend.recompute(
            run_on_tensors, x.residual.requires_grad_(), *(kv.keys for kv in kv_arguments)
        )
        return Hidden(residual, residual)

    def apply_final_norm(self, x: Hidden) -> Tensor:
        """Return the stack's output, as the input of linear layers."""
        return (x if self.layer_norm is None else self.backend.norm(x.residual, self.layer_norm)).inputs


class TransformerEncoder(LayerStack):
    def __init__(self, shape: StackShape, embedding: Embedding) -> None:
        super().__init__(shape, embedding)
        self.add_layers(TransformerEncoderLayer(self.shape, self.relative_bias) for _ in range(shape.layer_count))

    def forward(
        self, source: PackedTokens, *, lang_pair: RoutedPair, row_adapters: RowAdapters | None = None
    ) -> Tensor:
        """Return the encoder states, [source tokens, width]. `row_adapters` replace `lang_pair.packed_adapters`."""
        x = self.embed(source.tokens, source.layout.positions, lang_pair.source, lang_pair.external_language_token)
        return self.run_layers(x, source.layout, lang_pair=lang_pair, row_adapters=row_adapters)

    def run_layers(
        self, x: Hidden, layout: Layout, *, lang_pair: RoutedPair, row_adapters: RowAdapters | None = None
    ) -> Tensor:
        row_adapters = row_adapters or self.create_row_adapters([lang_pair.packed_adapters[0]], len(x.residual))
        for layer in self.layers:
            x = self.run_layer(partial(layer, layout=layout, lang_pair=lang_pair, row_adapters=row_adapters), x)
        return self.apply_final_norm(x)


class Decoder(LayerStack):
    """A stack that attends to the source. `forward(inputs, encoder_kv)` returns [target tokens, width]."""

    output_projection: Linear

    def project_source(self, encoded: Tensor, lang_pair: RoutedPair, row_adapters: RowAdapters | None) -> list[Tensor]:
        """Return the keys and values of each layer that has cross-attention."""
        raise NotImplementedError

    def compute_encoder_kv(
        self, encoded: Tensor, source: Layout, *, lang_pair: RoutedPair, row_adapters: RowAdapters | None = None
    ) -> list[EncoderKV]:
        row_adapters = row_adapters or self.create_row_adapters([lang_pair.packed_adapters[1]], len(encoded))
        encoded = encoded.to(self.backend.activation_dtype)  # once for all layers
        return [EncoderKV(keys, source) for keys in self.project_source(encoded, lang_pair, row_adapters)]

    def get_output_projection(self, lang_pair: RoutedPair) -> Linear:
        return self.get_vocabulary(lang_pair.target).output_projection

    def apply_head(self, x: Tensor) -> Tensor:
        """Transform the decoder states into the input of the output projection."""
        return x


class TransformerDecoder(Decoder):
    def __init__(
        self, architecture: ArchitectureConfig, dropout: DropoutConfig, embedding: Embedding, encoder_width: int
    ) -> None:
        causal = not architecture.decodes_in_parallel
        super().__init__(StackShape.from_architecture("decoder", architecture, dropout), embedding, causal)
        self.add_layers(
            TransformerDecoderLayer(self.shape, encoder_width, causal, self.relative_bias)
            for _ in range(architecture.decoder_layers)
        )
        self.output_projection = Linear(self.shape.width, len(embedding.weight), bias=False)
        if architecture.share_decoder_input_output_embed:
            self.output_projection.weight = embedding.weight
            if isinstance(self.layer_norm, RMSNorm):  # T5 scales the input of a tied output layer
                self.layer_norm.gain = self.shape.width**-0.5

    def reset_parameters(self) -> None:
        nn.init.normal_(self.output_projection.weight, std=self.shape.width**-0.5)

    def project_source(self, encoded: Tensor, lang_pair: RoutedPair, row_adapters: RowAdapters | None) -> list[Tensor]:
        segments = lang_pair.decoder_segments
        return [
            layer.encoder_attn.project_source(encoded, layer.select_lora(segments, row_adapters))
            for layer in self.layers
        ]

    def forward(self, inputs: PackedTokens, encoder_kv: list[EncoderKV], *, lang_pair: RoutedPair) -> Tensor:
        """Return the decoder states, [target tokens, width], before the output projection."""
        x = self.embed(inputs.tokens, inputs.layout.positions, lang_pair.target)
        row_adapters = self.create_row_adapters([lang_pair.packed_adapters[1]], len(x.residual))
        for layer, layer_kv in zip(self.layers, encoder_kv, strict=True):
            run = partial(layer, layout=inputs.layout, lang_pair=lang_pair, row_adapters=row_adapters)
            x = self.run_layer(run, x, layer_kv)
        return self.apply_final_norm(x)

    def compute_step_logits(
        self,
        x: Hidden,
        encoder_kv: Sequence[EncoderKV],
        layout: AnyLayout,
        caches: Sequence[KVCache],
        projection: Linear,
        *,
        lang_pair: RoutedPair,
        route_index: Tensor | None = None,
        row_adapters: RowAdapters | None = None,
    ) -> Tensor:
        """Return the next-token logits. `x` has the embedding of each hypothesis's last token."""
        for layer, layer_kv, cache in zip(self.layers, encoder_kv, caches, strict=True):
            x = layer(
                x, layer_kv, layout, cache, lang_pair=lang_pair, route_index=route_index, row_adapters=row_adapters
            )
        return projection(self.apply_final_norm(x))
