"""Token and position embeddings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq.modules.backend_module import BackendModule
from fairseq.modules.linear import Linear
from fairseq.text.dictionary import PAD

# Upstream reserves the row at the padding id, so the first token's position is the next row.
_FIRST_POSITION = PAD + 1


class Embedding(BackendModule):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size, width))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        nn.init.zeros_(self.weight[PAD])

    def forward(self, ids: Tensor) -> Tensor:
        return self.backend.embed(ids, self.weight)


class AddedVocabulary(nn.Module):
    """The embeddings of a language that was added to a trained model, and in a decoder, its output layer."""

    def __init__(self, size: int, width: int, has_output: bool, is_tied: bool) -> None:
        super().__init__()
        self.embed_tokens = Embedding(size, width)
        if has_output:
            self.output_projection = Linear(width, size, bias=False)
            if is_tied:
                self.output_projection.weight = self.embed_tokens.weight


class LearnedPositions(Embedding):
    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__(_FIRST_POSITION + max_positions, width)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids + _FIRST_POSITION)


class SinusoidalPositions(nn.Module):
    """All the sines, and then all the cosines."""

    table: Tensor

    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__()
        angles = self.compute_angles(max_positions, width // 2)
        self.register_buffer("table", F.pad(torch.cat([angles.sin(), angles.cos()], 1).float(), (0, width % 2)), False)

    def compute_angles(self, max_positions: int, frequency_count: int) -> Tensor:
        frequencies = torch.exp(torch.arange(frequency_count) * (-math.log(10000) / max(frequency_count - 1, 1)))
        return torch.outer(torch.arange(_FIRST_POSITION, _FIRST_POSITION + max_positions).float(), frequencies)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table)


class MarianPositions(SinusoidalPositions):
    def compute_angles(self, max_positions: int, frequency_count: int) -> Tensor:
        return torch.outer(
            torch.arange(max_positions).double(), 10000 ** (-torch.arange(frequency_count).double() / frequency_count)
        )


class RelativePositionBias(nn.Module):
    """T5's learned attention bias for each head and each bucket of distances (Raffel et al. 2020).

    Half of a direction's buckets hold one distance each, and the others grow geometrically up to `max_distance`.
    """

    buckets: Tensor

    def __init__(self, heads: int, bucket_count: int, max_distance: int, causal: bool) -> None:
        super().__init__()
        self.weight: Tensor = nn.Parameter(torch.zeros(bucket_count, heads))
        offsets = torch.arange(-max_distance, max_distance + 1)  # key position minus query position
        per_direction = bucket_count if causal else bucket_count // 2
        distances, exact_count = (-offsets).clamp(min=0) if causal else offsets.abs(), per_direction // 2
        # In float32, as in training: rounding decides the bucket of a distance that lies on a boundary.
        fractions = (distances.clamp(min=exact_count) / exact_count).log() / math.log(max_distance / exact_count)
        far_buckets = (exact_count + (fractions * (per_direction - exact_count)).long()).clamp(max=per_direction - 1)
        buckets = torch.where(distances < exact_count, distances, far_buckets)
        self.register_buffer("buckets", buckets if causal else buckets + per_direction * (offsets > 0), False)
