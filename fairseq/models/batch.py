"""A batch of packed tokens on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq.data.examples import Examples, join_examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.ops.backend import IGNORED_LABEL, Backend
from fairseq.ops.layout import Layout
from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import Ragged


class PackedTokens(NamedTuple):
    tokens: Tensor  # [tokens]
    layout: Layout

    @classmethod
    def from_ragged(cls, sentences: Ragged, device: torch.device, capacity: int | None = None) -> "PackedTokens":
        """With `capacity`, padding rows follow the tokens, up to that count."""
        return cls(
            to_device(sentences.tokens, device, capacity), Layout.from_lengths(sentences.lengths, device, capacity)
        )

    def get_tensors(self) -> list[Tensor]:
        return [self.tokens, self.layout.table]


@dataclass(frozen=True)
class Batch:
    lang_pair: RoutedPair  # that of the first group: directions share a batch only if their computation is identical
    source: PackedTokens
    decoder_input: PackedTokens
    labels: Tensor  # [target tokens]

    @classmethod
    def from_examples(cls, groups: Sequence[Examples], device: torch.device, backend: Backend | None = None) -> "Batch":
        """With `backend`, the batch is padded to its capacities."""
        source, target = join_examples(groups)
        decoder_input = Ragged.concatenate([group.target.shift_right(group.decoder_start) for group in groups])
        token_counts = len(source.tokens), len(target.tokens)
        source_capacity, target_capacity = backend.get_capacities(*token_counts) if backend else token_counts
        return cls(
            groups[0].lang_pair,
            PackedTokens.from_ragged(source, device, source_capacity),
            PackedTokens.from_ragged(decoder_input, device, target_capacity),
            to_device(target.tokens, device, target_capacity, IGNORED_LABEL),
        )

    def get_tensors(self) -> list[Tensor]:
        """Return all device tensors of this batch that the loss reads."""
        return [*self.source.get_tensors(), *self.decoder_input.get_tensors(), self.labels]
