"""Encoder and decoder layers, and their adapters. Each layer ends in an `AdapterDict`, keyed by language."""

from collections.abc import Callable

from torch import Tensor, nn

from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.modules.backend_module import BackendModule
from fairseq.modules.layer_shape import LayerShape
from fairseq.modules.linear import ActiveLoRA, Linear, LoRA, Projection
from fairseq.modules.multihead_attention import AnyLayout, CrossAttention, EncoderKV, KVCache, SelfAttention
from fairseq.modules.named_modules import NamedModules
from fairseq.modules.plugins import PluginAdapter
from fairseq.ops.backend import Bottleneck, Hidden, RelativeBias
from fairseq.ops.beam_state import MAX_BOTTLENECK_SIZE
from fairseq.ops.layout import Layout
from fairseq.ops.norms import Norm
from fairseq.ops.packed_adapter import RowAdapters


class AdapterLayer(BackendModule):
    """The bottleneck adapter, x + up(relu(down(norm(x)))) (Bapna and Firat 2019; Philip et al. 2020).

    The original adapter fork's adapters have no norm, and AB-Net's have no biases.
    """

    def __init__(
        self, width: int, latent_size: int, has_norm: bool = True, bias: bool = True, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.layer_norm = nn.LayerNorm(width, eps) if has_norm else None
        self.down_proj = Linear(width, latent_size, bias)
        self.up_proj = Linear(latent_size, width, bias)

    def reset_parameters(self) -> None:
        """Initialize to the identity. The random down projection gives the zero up projection a gradient."""
        self.down_proj.reset_parameters()
        for parameter in self.up_proj.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Hidden) -> Hidden:
        if self.layer_norm is not None:
            x = self.backend.norm(x.residual, self.layer_norm)
        return self.backend.add(x.residual, self.up_proj(self.down_proj(x.inputs, relu=True)))

    def get_weights(self) -> Bottleneck:
        return Bottleneck(
            self.layer_norm, self.down_proj.projection.get_weights(), self.up_proj.projection.get_weights()
        )


class AdapterDict(NamedModules, BackendModule):
    """A layer's adapters by name. An absent name is skipped: an adapter may be on only some layers of a stack."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(
        self,
        x: Hidden,
        segments: tuple[AdapterSegment, ...],
        *adapter_inputs: object,
        route_index: Tensor | None = None,
    ) -> Hidden:
        """`segments` are consecutive rows or, with `route_index`, the alternatives that it selects by sentence.

        `adapter_inputs` are further arguments for the adapters of a single segment.
        """
        if len(segments) == 1 or not len(self):
            return self._apply_adapters(x, segments[0].adapters, *adapter_inputs)
        if route_index is not None:
            routes = [
                [adapter.get_weights() for adapter in self._get_bottlenecks(segment.adapters)] for segment in segments
            ]
            return self.backend.apply_bottlenecks(x, routes, route_index)
        stream = self.backend.map_segments(self._apply_to_stream, x.residual, segments)
        return Hidden(stream, stream)

    def is_indexable(self, names: tuple[str, ...]) -> bool:
        """Whether a `route_index` can select these adapters. Its kernel computes only small bottlenecks."""
        if any(isinstance(self[name], PluginAdapter) for name in names if name in self):
            return False
        return all(len(adapter.down_proj.weight) <= MAX_BOTTLENECK_SIZE for adapter in self._get_bottlenecks(names))

    def _get_bottlenecks(self, names: tuple[str, ...]) -> list[AdapterLayer]:
        return [adapter for name in names if name in self and isinstance(adapter := self[name], AdapterLayer)]

    def get_lora_adapters(self, segments: tuple[AdapterSegment, ...]) -> list[LoRA]:
        """LoRA applies inside the layer's matmuls, so all segments of a batch have the same LoRA adapters."""
        return [lora for name in segments[0].adapters if name in self and isinstance(lora := self[name], LoRA)]

    def _apply_to_stream(self, stream: Tensor, names: tuple[str, ...]) -> Tensor:
        return self._apply_adapters(Hidden(stream, stream), names).residual

    def _apply_adapters(self, x: Hidden, names: tuple[str, ...], *adapter_inputs: object) -> Hidden:
        for name in names:
            if name in self:
                x = self._apply_adapter(self[name], x, *adapter_inputs)
        return x

    def _apply_adapter(self, adapter: nn.Module, x: Hidden, *adapter_inputs: object) -> Hidden:
        if self.training and self.dropout:
            return self.backend.drop_layer(lambda hidden: adapter(hidden, *adapter_inputs), x, self.dropout)
        return adapter(x, *adapter_inputs)


class Block(BackendModule):
    """Attention and feed-forward sublayers, each with a residual connection and a norm."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape

    def add_feed_forward(self) -> None:
        shape = self.shape
        self.fc1 = Linear(shape.width, shape.ffn_width, shape.has_biases)
        self.project_hidden = self.fc1.projection
        if shape.is_gated:
            self.fc_gate = Linear(shape.width, shape.ffn_width, shape.has_biases)
            self.project_hidden = Projection(self.fc1, self.fc_gate)
        self.fc2 = Linear(shape.ffn_width, shape.width, shape.has_biases, shape.has_wide_branches)
        self.final_layer_norm = self.shape.create_norm()

    def add_cross_attention(self, encoder_width: int) -> None:
        self.encoder_attn = CrossAttention(self.shape, encoder_width)
        self.encoder_attn_layer_norm = self.shape.create_norm()

    def apply_sublayer(self, x: Hidden, norm: Norm, sublayer: Callable[..., Tensor], *inputs: object) -> Hidden:
        dropout = self.shape.dropout if self.training else 0.0
        if self.shape.normalize_before:
            x = self.backend.norm(x.residual, norm)
            return self.backend.add(x.residual, sublayer(x.inputs, *inputs), dropout)
        return self.backend.add_norm(x.residual, sublayer(x.inputs, *inputs), norm, dropout)

    def apply_feed_forward(self, x: Tensor, lora: ActiveLoRA = ()) -> Tensor:
        fuses_relu = self.shape.activation == "relu" and not self.shape.is_gated
        hidden = self.project_hidden(x, lora, relu=fuses_relu)
        if self.shape.is_gated:
            hidden = self.backend.activate_gated(hidden, self.shape.activation)
        elif not fuses_relu:
            hidden = self.backend.activate(hidden, self.shape.activation)
        dropout = self.shape.activation_dropout if self.training else 0.0
        return self.fc2(self.backend.dropout(hidden, dropout), lora)


class TransformerLayer(Block):
    """The base of encoder and decoder layers: self-attention, a feed-forward sublayer and adapters."""

    def __init__(self, shape: LayerShape, causal: bool, bias: RelativeBias | None) -> None:
        super().__init__(shape)
        self.self_attn = SelfAttention(shape, causal, bias)
        self.self_attn_layer_norm = self.shape.create_norm()
        self.add_feed_forward()
        self.adapters = AdapterDict(shape.adapter_dropout)
        self.bottleneck_site = 0

    def assign_sites(self, first_site: int) -> int:
        """Number the linear layers and the bottleneck for packed adapters, and return the next unused site."""
        site = first_site
        for projection in self.get_projections().values():
            projection.sites = range(site, site + len(projection.layers))
            site = projection.sites.stop
        self.bottleneck_site = site
        return site + 1

    def select_lora(self, segments: tuple[AdapterSegment, ...], row_adapters: RowAdapters | None) -> ActiveLoRA:
        lora = self.adapters.get_lora_adapters(segments)
        return [*lora, row_adapters] if row_adapters and row_adapters.capacity.rank else lora

    def apply_row_bottlenecks(self, x: Hidden, row_adapters: RowAdapters | None) -> Hidden:
        if not (row_adapters and row_adapters.capacity.bottleneck_size):
            return x
        stream = self.backend.apply_row_bottlenecks(x.residual, row_adapters, self.bottleneck_site)
        return Hidden(stream, stream)

    def get_projections(self) -> dict[str, Projection]:
        """Return the layer's matmuls by their names in LoRA's tensors."""
        return {
            "self_qkv": self.self_attn.project,
            "self_out": self.self_attn.out_proj.projection,
            "fc1": self.project_hidden,
            "fc2": self.fc2.projection,
        }


class TransformerEncoderLayer(TransformerLayer):
    def __init__(self, shape: LayerShape, bias: RelativeBias | None = None) -> None:
        super().__init__(shape, causal=False, bias=bias)

    def forward(
        self, x: Hidden, layout: Layout, *, lang_pair: RoutedPair, row_adapters: RowAdapters | None = None
    ) -> Hidden:
        x = self.apply_sublayers(x, layout, self.select_lora(lang_pair.encoder_segments, row_adapters))
        return self.apply_row_bottlenecks(self.adapters(x, lang_pair.encoder_segments), row_adapters)

    def apply_sublayers(self, x: Hidden, layout: Layout, lora: ActiveLoRA = ()) -> Hidden:
        x = self.apply_sublayer(x, self.self_attn_layer_norm, self.self_attn, layout, None, lora)
        return self.apply_sublayer(x, self.final_layer_norm, self.apply_feed_forward, lora)


class TransformerDecoderLayer(TransformerLayer):
    def __init__(self, shape: LayerShape, encoder_width: int, causal: bool, bias: RelativeBias | None = None) -> None:
        super().__init__(shape, causal, bias)
        self.add_cross_attention(encoder_width)

    def get_projections(self) -> dict[str, Projection]:
        cross = self.encoder_attn
        cross_projections = {
            "cross_q": cross.q_proj.projection,
            "cross_kv": cross.project_source,
            "cross_out": cross.out_proj.projection,
        }
        return super().get_projections() | cross_projections

    def forward(
        self,
        x: Hidden,
        encoder_kv: EncoderKV,
        layout: AnyLayout,
        cache: KVCache | None = None,
        *,
        lang_pair: RoutedPair,
        route_index: Tensor | None = None,
        row_adapters: RowAdapters | None = None,
    ) -> Hidden:
        """With `route_index`, each sentence takes the entry of `lang_pair.decoder_segments` at its index."""
        lora = self.select_lora(lang_pair.decoder_segments, row_adapters)
        x = self.apply_sublayer(x, self.self_attn_layer_norm, self.self_attn, layout, cache, lora)
        x = self.apply_sublayer(x, self.encoder_attn_layer_norm, self.encoder_attn, layout, encoder_kv, lora)
        x = self.apply_sublayer(x, self.final_layer_norm, self.apply_feed_forward, lora)
        x = self.adapters(x, lang_pair.decoder_segments, route_index=route_index)
        return self.apply_row_bottlenecks(x, row_adapters)


class CrossAttentionAdapter(Block):
    """AB-Net's adapter for a decoder: a decoder layer without self-attention."""

    def __init__(self, shape: LayerShape, encoder_width: int) -> None:
        super().__init__(shape)
        self.add_cross_attention(encoder_width)
        self.add_feed_forward()

    def reset_parameters(self) -> None:
        """Both branches start at zero, so that BERT's hidden states are unchanged, apart from normalization."""
        for parameter in (*self.encoder_attn.out_proj.parameters(), *self.fc2.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Hidden, layout: Layout, encoder_kv: EncoderKV) -> Hidden:
        x = self.apply_sublayer(x, self.encoder_attn_layer_norm, self.encoder_attn, layout, encoder_kv)
        return self.apply_sublayer(x, self.final_layer_norm, self.apply_feed_forward)
