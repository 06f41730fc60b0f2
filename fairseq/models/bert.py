"""BERT as an encoder and as a decoder, with AB-Net's adapters (Guo et al. 2020)."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from fairseq.config.model import ArchitectureConfig, DropoutConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError
from fairseq.models.batch import PackedTokens
from fairseq.models.stacks import Decoder, StackShape, TransformerEncoder
from fairseq.modules.embeddings import Embedding
from fairseq.modules.layer_shape import LayerShape
from fairseq.modules.linear import Linear
from fairseq.modules.multihead_attention import EncoderKV
from fairseq.modules.transformer_layer import AdapterLayer, CrossAttentionAdapter, TransformerEncoderLayer
from fairseq.ops.backend import Hidden
from fairseq.ops.packed_adapter import RowAdapters

type BertConfig = dict[str, Any]  # the content of a transformers config.json


def _create_stack_shape(config: BertConfig, dropout: DropoutConfig) -> StackShape:
    sizes = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    default_rates = config["hidden_dropout_prob"], config["attention_probs_dropout_prob"]
    hidden_rate, attention_rate = default_rates if dropout.bert_dropout is None else (dropout.bert_dropout,) * 2
    layer = LayerShape(
        *sizes, False, "gelu", hidden_rate, attention_rate, 0.0, dropout.adapter_dropout, config["layer_norm_eps"]
    )
    return StackShape(
        layer=layer,
        layer_count=config["num_hidden_layers"],
        max_positions=config["max_position_embeddings"],
        position_encoding="learned_without_offset",
        embed_scale=1.0,
        has_embedding_norm=True,
        has_final_norm=False,
    )


def build_bert_encoder(
    config: BertConfig, architecture: ArchitectureConfig, dropout: DropoutConfig, language: str
) -> TransformerEncoder:
    shape = _create_stack_shape(config, dropout)
    encoder = TransformerEncoder(shape, Embedding(config["vocab_size"], shape.layer.width))
    for layer in encoder.layers[max(architecture.enc_top_layer_adapter, 0) :]:
        layer.adapters[language] = AdapterLayer(
            shape.layer.width, architecture.adapter_dimension, bias=False, eps=shape.layer.eps
        )
    return encoder


class BertDecoder(Decoder):
    """Only the adapters attend to the source. The output layer is BERT's masked-LM head."""

    def __init__(
        self,
        config: BertConfig,
        architecture: ArchitectureConfig,
        dropout: DropoutConfig,
        encoder_width: int,
        language: str,
    ) -> None:
        shape = _create_stack_shape(config, dropout)
        width = shape.layer.width
        super().__init__(shape, Embedding(config["vocab_size"], width))
        self.layers.extend(TransformerEncoderLayer(self.shape) for _ in range(shape.layer_count))
        adapter_shape = replace(StackShape.from_architecture("decoder", architecture, dropout).layer, width=width)
        if width % adapter_shape.heads:
            raise UserError(
                f"--decoder-attention-heads {adapter_shape.heads} does not divide the target BERT's width, {width}"
            )
        if architecture.dec_top_layer_adapter >= shape.layer_count:
            raise UserError(
                f"--dec-top-layer-adapter must be below {shape.layer_count}, or nothing would read the source"
            )
        for layer in self.layers[max(architecture.dec_top_layer_adapter, 0) :]:
            layer.adapters[language] = CrossAttentionAdapter(adapter_shape, encoder_width)
        self.head_dense, self.head_layer_norm = Linear(width, width), nn.LayerNorm(width, self.shape.eps)
        self.output_projection = Linear(width, config["vocab_size"])
        self.output_projection.weight = self.embed_tokens.weight

    def project_source(self, encoded: Tensor, lang_pair: RoutedPair, row_adapters: RowAdapters | None) -> list[Tensor]:
        adapters = (layer.adapters[lang_pair.target] for layer in self.layers if len(layer.adapters))
        return [adapter.encoder_attn.project_source(encoded) for adapter in adapters]

    def forward(self, inputs: PackedTokens, encoder_kv: list[EncoderKV], *, lang_pair: RoutedPair) -> Tensor:
        def run_adapted_layer(layer: Any, x: Hidden, layer_kv: EncoderKV | None = None) -> Hidden:
            return layer.adapters(
                layer.apply_sublayers(x, inputs.layout), lang_pair.decoder_segments, inputs.layout, layer_kv
            )

        x = self.embed(inputs.tokens, inputs.layout.positions, lang_pair.target)
        padded_kv = [None] * (len(self.layers) - len(encoder_kv)) + encoder_kv  # the first layers may have no adapter
        for layer, layer_kv in zip(self.layers, padded_kv, strict=True):
            x = self.run_layer(partial(run_adapted_layer, layer), x, layer_kv)
        return self.apply_final_norm(x)

    def apply_head(self, x: Tensor) -> Tensor:
        return self.backend.norm(self.backend.activate(self.head_dense(x), "gelu").float(), self.head_layer_norm).inputs
