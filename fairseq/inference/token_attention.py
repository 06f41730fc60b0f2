"""The attention between the tokens of translated segments, from which tags are placed."""

from collections.abc import Sequence

import numpy as np

from fairseq.generation.search_types import Hypothesis
from fairseq.generation.sequence_scorer import AlignedHypothesis
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.engine import Engine
from fairseq.inference.segments import Segment
from fairseq.tasks.direction import Direction
from fairseq.text.subwords import WORD_START
from fairseq.text.word_alignment import TokenAttention
from fairseq.utils.grouping import group_indices


def add_token_attention(engine: Engine, segments: Sequence[Segment]) -> None:
    """Set the `attention` of `segments`, which have hypotheses. A mask-predict model provides none."""
    if engine.task.architecture.decodes_in_parallel:
        return
    for direction, indices in group_indices(segment.clauses[0].direction for segment in segments).items():
        clauses = [clause for index in indices for clause in segments[index].clauses]
        sources, targets = [clause.source for clause in clauses], [clause.hypotheses[0].tokens for clause in clauses]
        results = iter(engine.score(direction, sources, targets))
        for index in indices:
            parts = [_remove_framing(clause, next(results)) for clause in segments[index].clauses]
            segments[index].attention = _join_clauses(parts)


def _remove_framing(clause: EncodedSentence, scored: Hypothesis) -> TokenAttention:
    assert isinstance(scored, AlignedHypothesis)
    direction, subwords = clause.direction, clause.source_subwords.split()
    source_start, target_start = direction.framing.source_offset, len(direction.framing.prefix)
    target_ids = clause.hypotheses[0].tokens[target_start:-1].tolist()
    return TokenAttention(
        [_remove_markers(subword, direction) for subword in subwords],
        [_remove_markers(direction.target_dictionary.symbols[token], direction) for token in target_ids],
        scored.alignment[target_start:-1, source_start : source_start + len(subwords)],
    )


def _remove_markers(subword: str, direction: Direction) -> str:
    return direction.join_subwords(subword, None).removesuffix("@@").strip(f" {WORD_START}")


def _join_clauses(parts: Sequence[TokenAttention]) -> TokenAttention:
    source_tokens = [token for part in parts for token in part.source_tokens]
    target_tokens = [token for part in parts for token in part.target_tokens]
    weights, row, column = np.zeros((len(target_tokens), len(source_tokens)), np.float32), 0, 0
    for part in parts:
        row_count, column_count = part.weights.shape
        weights[row : row + row_count, column : column + column_count] = part.weights
        row, column = row + row_count, column + column_count
    return TokenAttention(source_tokens, target_tokens, weights)
