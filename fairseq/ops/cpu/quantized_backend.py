"""The CPU back end for training with --int8: frozen weights multiply in int8, and all else stays float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fairseq.ops.backend import LowRank, PreparedWeights
from fairseq.ops.cpu.backend import CpuBackend
from fairseq.ops.cpu.weights import QuantizedWeights


class QuantizedParentBackend(CpuBackend):
    """Activations and their gradients are quantized by token, inside each matmul."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.float32, for_training=True)
        self.frozen_precision = torch.int8

    def prepare_weights(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], merged: Sequence[LowRank] = (), is_wide: bool = False
    ) -> PreparedWeights:
        if any(parameter.requires_grad for parameter in (*weights, *biases)):
            return super().prepare_weights(weights, biases, merged)
        return QuantizedWeights(weights, biases, self.precision, merged)
