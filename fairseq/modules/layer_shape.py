"""The sizes and options of a stack's layers."""

from dataclasses import dataclass

from torch import nn

from fairseq.ops.norms import Norm, RMSNorm


@dataclass(frozen=True)
class LayerShape:
    width: int
    ffn_width: int
    heads: int
    normalize_before: bool
    activation: str
    dropout: float
    attention_dropout: float
    activation_dropout: float
    adapter_dropout: float
    eps: float = 1e-5
    head_dim: int | None = None  # by default, width / heads
    attention_scale: float | None = None  # by default, head_dim ** -0.5
    has_biases: bool = True  # without biases, the norms are RMS norms
    is_gated: bool = False
    has_wide_branches: bool = False  # whether a sublayer's output may exceed float16's range

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim if self.head_dim else self.width

    def create_norm(self) -> Norm:
        return nn.LayerNorm(self.width, self.eps) if self.has_biases else RMSNorm(self.width, self.eps)
