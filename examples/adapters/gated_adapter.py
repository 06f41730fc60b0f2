"""A gated adapter type: a SwiGLU bottleneck (Shazeer 2020) with a residual connection.

fairseq-train data-bin --finetune --finetune-from-model parent.pt --save-dir gated \\
  --user-dir examples/adapters/gated_adapter.py --adapter-type gated
"""

import torch.nn.functional as F
from torch import Tensor, nn

from fairseq.modules.plugins import register_adapter


@register_adapter("gated")
class GatedAdapter(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, size)
        self.down = nn.Linear(width, size)
        self.up = nn.Linear(size, width, bias=False)
        nn.init.zeros_(self.up.weight)  # the adapter starts as the identity

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, width] to [tokens, width]"""
        normalized = self.norm(x)
        return x + self.up(F.silu(self.gate(normalized)) * self.down(normalized))
