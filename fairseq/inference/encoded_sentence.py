"""One model input, with its text and its hypotheses."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fairseq.generation.search_types import Hypothesis
from fairseq.tasks.direction import Direction
from fairseq.utils.ragged import Ragged


@dataclass
class EncodedSentence:
    direction: Direction
    index: int  # of its line in the input, from 0
    source: np.ndarray  # with its language token and </s>
    source_subwords: str
    source_text: str
    reference: str | None = None
    hypotheses: list[Hypothesis] = field(default_factory=list)


def create_encoded_sentences(
    direction: Direction, line_indices: Sequence[int], texts: Sequence[str], subwords: Sequence[str], token_ids: Ragged
) -> list[EncodedSentence]:
    """`token_ids` has the ids of `subwords`, without language tokens."""
    sources = direction.framing.frame_source(token_ids).to_arrays()
    return [EncodedSentence(direction, *row) for row in zip(line_indices, sources, subwords, texts, strict=True)]
