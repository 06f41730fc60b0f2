"""The state of beam search on the device: one row of each tensor for each slot, which holds one sentence."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 32  # rows of keys and values in a page. A target position uses one row for each beam.
MAX_BEAM = 16
MAX_BOTTLENECK_SIZE = 256  # the largest adapter size for which each sentence can select its adapter by index


class Counter(IntEnum):
    """The columns of `BeamState.counters`."""

    POSITION = 0  # the number of tokens generated so far
    FINISHED_COUNT = 1
    IS_DONE = 2  # decoding steps skip the slot if this is 1
    SOURCE_LENGTH = 3
    MAX_POSITION = 4  # the position at which </s> is forced
    PREFIX_LENGTH = 5
    MIN_LENGTH = 6
    NBEST = 7
    ROUTE = 8  # the index of the sentence's adapters
    TOKENS = 9  # this column and the next `beam - 1`: each beam's last token


class Setting(IntEnum):
    """The columns of `BeamState.settings`."""

    LENGTH_PENALTY = 0
    UNK_PENALTY = 1
    INVERSE_TEMPERATURE = 2
    THRESHOLD = 3  # infinite without pruning
    THRESHOLD_LENGTH = 4  # beyond this length, the pruning margin below the best score grows with the length


COUNTER_COUNT = Counter.TOKENS + MAX_BEAM


class SpecialColumns(NamedTuple):
    """Column indices of the logits, like all tokens in `BeamState`. Without a shortlist, they equal token ids."""

    pad: int
    eos: int
    unk: int


@dataclass(frozen=True, eq=False)
class BeamState:
    """Slot 0 is always done, and pads batches. Histories are never reordered: `ancestors` selects from them."""

    counters: Tensor  # [slots, COUNTER_COUNT]
    settings: Tensor  # [slots, len(Setting)]
    page_table: Tensor  # [slots, pages]
    prefixes: Tensor  # [slots, length]
    cumulative_scores: Tensor  # [slots, beam]: each hypothesis's log-probability, or -inf if it is pruned
    ancestors: Tensor  # [slots, beam, length]
    token_history: Tensor  # [slots, length, beam]
    score_history: Tensor  # [slots, length, beam]
    finished_scores: Tensor  # [slots, beam], after the length penalty
    finished_lengths: Tensor  # [slots, beam]
    finished_tokens: Tensor  # [slots, beam, length]
    finished_token_scores: Tensor  # [slots, beam, length]

    @classmethod
    def allocate(cls, slot_count: int, beam: int, length: int, page_count: int, device: torch.device) -> "BeamState":
        """`length` must exceed every MAX_POSITION by 2, and `page_count` is the maximum for one slot."""

        def allocate_zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(slot_count + 1, *shape, dtype=dtype, device=device)

        state = cls(
            counters=allocate_zeros(torch.int32, COUNTER_COUNT),
            settings=allocate_zeros(torch.float32, len(Setting)),
            page_table=allocate_zeros(torch.int32, page_count),
            prefixes=allocate_zeros(torch.int32, length),
            cumulative_scores=allocate_zeros(torch.float32, beam),
            ancestors=allocate_zeros(torch.int8, beam, length),
            token_history=allocate_zeros(torch.int32, length, beam),
            score_history=allocate_zeros(torch.float32, length, beam),
            finished_scores=allocate_zeros(torch.float32, beam),
            finished_lengths=allocate_zeros(torch.int32, beam),
            finished_tokens=allocate_zeros(torch.int32, beam, length),
            finished_token_scores=allocate_zeros(torch.float32, beam, length),
        )
        state.counters[:, Counter.IS_DONE].fill_(1)
        return state

    def copy_from(self, smaller: "BeamState") -> None:
        """Copy each tensor of `smaller` to the leading indices of the corresponding tensor."""
        for field in fields(self):
            source = getattr(smaller, field.name)
            getattr(self, field.name)[tuple(map(slice, source.shape))] = source
