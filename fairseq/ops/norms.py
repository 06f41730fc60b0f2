"""The parameters of the normalizations that a back end computes."""

from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """gain * weight * x / sqrt(mean(x ** 2) + eps). The kernels center their input only if there is a bias."""

    eps: float
    bias = None

    def __init__(self, width: int, eps: float, gain: float = 1.0) -> None:
        super().__init__(width, eps)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.gain


type Norm = nn.LayerNorm | RMSNorm


def get_gain(norm: Norm | None) -> float:
    return norm.gain if isinstance(norm, RMSNorm) else 1.0
