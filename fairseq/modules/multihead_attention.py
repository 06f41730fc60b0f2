"""Self-attention and cross-attention."""

from dataclasses import dataclass

from torch import Tensor, nn

from fairseq.modules.backend_module import BackendModule
from fairseq.modules.layer_shape import LayerShape
from fairseq.modules.linear import ActiveLoRA, Linear, Projection
from fairseq.ops.backend import AttentionPattern, RelativeBias, Scoring
from fairseq.ops.layout import KVCacheView, Layout, PagedKVCache, PagedLayout
from fairseq.ops.reference.attention import compute_mean_weights

type KVCache = KVCacheView | PagedKVCache
type AnyLayout = Layout | PagedLayout


@dataclass
class EncoderKV:
    """The source's keys and values for one decoder layer."""

    keys: Tensor  # [source tokens, 2 * width]: keys and values
    layout: AnyLayout
    query_layout: Layout | None = None  # if several target sentences share a source: their query rows, by source
    keeps_weights: bool = False
    weights: Tensor | None = None  # with `keeps_weights`: [sentences, longest target, longest source]


class MultiheadAttention(BackendModule):
    def __init__(self, shape: LayerShape, key_width: int, bias: RelativeBias | None = None) -> None:
        """`bias` belongs to the stack, whose layers share it."""
        super().__init__()
        self.width, self.heads, self.dropout = shape.attention_width, shape.heads, shape.attention_dropout
        self.scoring = Scoring(shape.attention_scale, bias)
        self.k_proj = Linear(key_width, self.width, shape.has_biases)
        self.v_proj = Linear(key_width, self.width, shape.has_biases)
        self.q_proj = Linear(shape.width, self.width, shape.has_biases)
        self.out_proj = Linear(self.width, shape.width, shape.has_biases, shape.has_wide_branches)

    def reset_parameters(self) -> None:
        # The smaller gain is Xavier's for the three projections taken as one matrix.
        gain = 2**-0.5 if self.k_proj.weight.shape == self.q_proj.weight.shape else 1.0
        for layer in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(layer.weight, gain)
        nn.init.xavier_uniform_(self.out_proj.weight)
        if self.out_proj.bias is not None:
            nn.init.zeros_(self.out_proj.bias)
        if self.scoring.scale is not None:  # the scores start with the variance of scaled attention
            self.q_proj.weight.data *= (self.width // self.heads) ** -0.5 / self.scoring.scale

    def build_pattern(self, queries: AnyLayout, keys: AnyLayout, causal: bool = False) -> AttentionPattern:
        assert isinstance(queries, Layout) and isinstance(keys, Layout)
        dropout = float(self.dropout) if self.training else 0.0
        return AttentionPattern(queries, keys, self.heads, self.width, causal, dropout, self.scoring)


class SelfAttention(MultiheadAttention):
    def __init__(self, shape: LayerShape, causal: bool, bias: RelativeBias | None) -> None:
        super().__init__(shape, shape.width, bias)
        self.causal = causal
        self.project = Projection(self.q_proj, self.k_proj, self.v_proj)

    def forward(self, x: Tensor, layout: AnyLayout, cache: KVCache | None, lora: ActiveLoRA) -> Tensor:
        projected = self.project(x, lora)  # [tokens, 3 * width]
        if cache is None:
            attended = self.backend.attend(projected, None, self.build_pattern(layout, layout, self.causal))
        elif isinstance(cache, PagedKVCache):
            attended = self.backend.attend_paged_cache(projected, cache, self.heads, self.scoring)
        else:
            attended = self.backend.attend_cached(projected, cache, self.heads, self.scoring)
        return self.out_proj(attended, lora)


class CrossAttention(MultiheadAttention):
    def __init__(self, shape: LayerShape, key_width: int) -> None:
        super().__init__(shape, key_width)
        self.project_source = Projection(self.k_proj, self.v_proj)

    def forward(self, x: Tensor, layout: AnyLayout, encoder_kv: EncoderKV, lora: ActiveLoRA = ()) -> Tensor:
        queries = self.q_proj(x, lora)
        if isinstance(encoder_kv.layout, PagedLayout):
            attended = self.backend.attend_paged(queries, encoder_kv.keys, encoder_kv.layout, self.heads, self.scoring)
            return self.out_proj(attended, lora)
        pattern = self.build_pattern(encoder_kv.query_layout or layout, encoder_kv.layout)
        if encoder_kv.keeps_weights:
            encoder_kv.weights = compute_mean_weights(queries, encoder_kv.keys, pattern)
        return self.out_proj(self.backend.attend(queries, encoder_kv.keys, pattern), lora)
