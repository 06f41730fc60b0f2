"""The mapping from a batch's sentences to the rows of a packed [tokens, width] tensor."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import compute_offsets, compute_positions


def round_up_capacity(count: int, steps_per_octave: int) -> int:
    """Round `count` up to a bucket size, which limits the graph count. The padding is up to 1 / `steps_per_octave`."""
    step = max((1 << max(count - 1, 1).bit_length()) // (2 * steps_per_octave), 1)
    return count + -count % step


@dataclass(frozen=True, eq=False)
class Layout:
    """Token j of sentence i is the tensor's row `rows[starts[i] + j]`.

    All fields are computed once, on the host, so no layer has to synchronize with the device.
    """

    lengths: np.ndarray  # [sentences]
    starts: np.ndarray  # [sentences]
    rows: np.ndarray  # row indices, in sentence order
    device: torch.device

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, device: torch.device, capacity: int | None = None) -> "Layout":
        """Return the layout of contiguous sentences. With `capacity`, padding rows follow, up to that row count."""
        lengths = lengths.astype(np.int64)
        return cls(lengths, compute_offsets(lengths), np.arange(capacity or lengths.sum()), device)

    def select(self, sentences: np.ndarray) -> "Layout":
        """Return the layout of the sentences with indices `sentences`, in the same packed tensor."""
        return Layout(self.lengths[sentences], self.starts[sentences], self.rows, self.device)

    @cached_property
    def spans(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(starts, lengths, rows), the form in which the CPU kernels receive a layout."""
        return self.starts, self.lengths, self.rows

    @cached_property
    def max_length(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def table(self) -> Tensor:
        """[4, rows] on the device: each row's position and sentence index, and each sentence's first and end row.

        A padding row has position 0 and sentence index -1. A captured function reads only this attribute.
        """
        table = np.zeros((4, len(self.rows)), np.int32)
        token_count = self.lengths.sum()
        table[0, :token_count] = compute_positions(self.lengths)
        table[1, :token_count] = np.arange(len(self.lengths)).repeat(self.lengths)
        table[1, token_count:] = -1
        table[2:, : len(self.lengths)] = self.starts, self.starts + self.lengths
        return to_device(table, self.device)

    @property
    def positions(self) -> Tensor:
        """[rows]: each token's position in its sentence."""
        return self.table[0]

    @cached_property
    def token_mask(self) -> Tensor:
        """[sentences, max_length]: False at the padding."""
        return to_device(np.arange(self.max_length) < self.lengths[:, None], self.device)

    def pad(self, packed: Tensor) -> Tensor:
        """[rows, width] to [sentences, max_length, width]. The padding repeats a sentence's last token."""
        return packed.index_select(0, self._padded_rows).unflatten(0, (len(self.lengths), self.max_length))

    def unpad(self, padded: Tensor) -> Tensor:
        """[sentences, max_length, width] to [tokens, width]."""
        return padded.flatten(0, 1).index_select(0, self._token_indices)

    @cached_property
    def _padded_rows(self) -> Tensor:
        positions = np.minimum(np.arange(self.max_length), self.lengths[:, None] - 1)
        return to_device(self.rows[self.starts[:, None] + positions].ravel(), self.device)

    @cached_property
    def _token_indices(self) -> Tensor:
        return to_device(np.flatnonzero(np.arange(self.max_length) < self.lengths[:, None]), self.device)


class PagedLayout(NamedTuple):
    """The keys of a decoding step of the device's beam search, which are stored in pages of a shared pool.

    Batch entry i has `beam` consecutive query rows, and its state is row `slots[i]` of the other tensors.
    """

    slots: Tensor  # [batch]
    counters: Tensor  # [slots, columns], as `ops.beam_state` defines them
    page_table: Tensor  # [slots, pages]: the source's pages, and then the target's
    ancestors: Tensor  # [slots, beam, positions]: which beam computed the key that a hypothesis uses at each position


class KVCacheView(NamedTuple):
    """One layer's self-attention cache in a step of the host's search."""

    keys: Tensor  # [capacity, 2 * width]: keys and values, in the order in which they were computed
    new_entries: Layout  # the rows that this step writes
    hypotheses: Layout  # the step's query rows, one for each hypothesis
    ancestors: Layout  # the rows that each hypothesis attends to


class PagedKVCache(NamedTuple):
    """One layer's self-attention cache in a step of the device's search."""

    keys: Tensor  # [pages * PAGE_SIZE, 2 * width]
    layout: PagedLayout
