"""One step of beam search, with the rules of `SequenceGenerator`.

The first kernel reads all the logits once, for their normalizers and the maximum of each group of columns. The second
takes one slot: its 2 * beam best candidates lie in its 2 * beam best groups, so it reads only those.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.beam_state import BeamState, SpecialColumns
from fairseq.ops.cuda.kernels.launch import launch
from fairseq.ops.cuda.kernels.slot_columns import (
    COUNTER_COUNT,
    FINISHED_COUNT,
    INVERSE_TEMPERATURE,
    IS_DONE,
    LENGTH_PENALTY,
    MAX_POSITION,
    MIN_LENGTH,
    NBEST,
    POSITION,
    PREFIX_LENGTH,
    SETTING_COUNT,
    THRESHOLD,
    THRESHOLD_LENGTH,
    TOKENS,
    UNK_PENALTY,
)

_CHUNK_SIZE = 4096  # logits for each program of the first kernel
_POSITION_BLOCK = tl.constexpr(64)


@triton.jit
def _load_rules(counters, settings, prefix, vocabulary_size, pad, eos, unk):
    """A slot's restrictions in this step, for `_restrict_logits`. A negative forced token forces nothing."""
    position = tl.load(counters + POSITION)
    forced = tl.load(prefix + position, position < tl.load(counters + PREFIX_LENGTH), other=-1)
    forced = tl.where(position == tl.load(counters + MAX_POSITION), eos, forced)
    banned = tl.where(position < tl.load(counters + MIN_LENGTH), eos, pad)
    return forced, banned, tl.load(settings + UNK_PENALTY), vocabulary_size, pad, unk


@triton.jit
def _restrict_logits(values, columns, rules):
    """Apply the penalty and the bans. A forced token overrides --min-len."""
    forced, banned, unk_penalty, vocabulary_size, pad, unk = rules
    is_allowed = tl.where(forced >= 0, columns == forced, columns != banned) & (columns != pad)
    values = tl.where(columns == unk, values - unk_penalty, values)
    return tl.where(is_allowed & (columns < vocabulary_size), values, float("-inf"))


@triton.jit(do_not_specialize=["vocabulary_size", "pad", "eos", "unk", "max_length"])
def _summarize_logits(
    Logits, GroupMax, ChunkLogSum, Slots, Counters, Settings, Prefixes, stride, vocabulary_size, pad, eos, unk,
    max_length, BEAM: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(Slots + row // BEAM)
    counters, settings = Counters + slot * COUNTER_COUNT, Settings + slot * SETTING_COUNT
    if tl.load(counters + IS_DONE) == 0:
        groups = chunk * GROUPS + tl.arange(0, GROUPS)
        columns = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        values = tl.load(Logits + row * stride + columns, columns < stride, other=0.0).to(tl.float32)
        values = tl.where(columns < vocabulary_size, values * tl.load(settings + INVERSE_TEMPERATURE), float("-inf"))
        maximum = tl.max(tl.max(values, 1), 0)
        log_sum = maximum + tl.log(tl.sum(tl.sum(tl.exp(values - maximum), 1), 0))
        tl.store(ChunkLogSum + row * tl.num_programs(1) + chunk, log_sum)
        rules = _load_rules(counters, settings, Prefixes + slot * max_length, vocabulary_size, pad, eos, unk)
        group_max = tl.max(_restrict_logits(values, columns, rules), 1)
        tl.store(GroupMax + row * tl.num_programs(1) * GROUPS + groups, group_max)


@triton.jit
def _find_largest(values, indices, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The COUNT largest of a matrix, in order, with their indices. Ties go to the lower index, and NaN is -inf."""
    values, ranks = tl.where(values == values, values, float("-inf")), tl.arange(0, BLOCK)
    best_values, best_indices = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for rank in range(COUNT):
        value = tl.max(tl.max(values, 1), 0)
        index = tl.min(tl.min(tl.where(values == value, indices, 0x7FFFFFFF), 1), 0)
        best_values, best_indices = (
            tl.where(ranks == rank, value, best_values),
            tl.where(ranks == rank, index, best_indices),
        )
        values = tl.where(indices == index, float("-inf"), values)
    return best_values, best_indices


@triton.jit
def _select(is_match, values):
    """For each row of `is_match`, the one of `values` that it marks, or 0."""
    return tl.sum(tl.where(is_match, values[None, :], 0), 1)


@triton.jit
def _find_candidates(
    logits, group_max, chunk_log_sum, totals, rules, inverse_temperature, stride, chunk_count,
    BEAM: tl.constexpr, BLOCK_B: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The total, parent beam, token and token score of the 2 * BEAM best continuations, best first."""
    BLOCK_C: tl.constexpr = 2 * BLOCK_B
    BLOCK_G: tl.constexpr = BLOCK_N * GROUPS
    beams, chunks, groups = tl.arange(0, BLOCK_B), tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_G)[None, :]
    is_beam, group_count = beams[:, None] < BEAM, chunk_count * GROUPS
    parts = tl.load(
        chunk_log_sum + beams[:, None] * chunk_count + chunks, is_beam & (chunks < chunk_count), other=-1e30
    )
    maximum = tl.max(parts, 1)
    log_sums = maximum + tl.log(tl.sum(tl.exp(parts - maximum[:, None]), 1))
    is_group = is_beam & (groups < group_count)
    maxima = tl.load(group_max + beams[:, None] * group_count + groups, is_group, other=float("-inf"))
    group_totals, best_groups = _find_largest(
        maxima - log_sums[:, None] + totals[:, None], beams[:, None] * BLOCK_G + groups, 2 * BEAM, BLOCK_C
    )

    group_beams = best_groups // BLOCK_G
    is_group_beam = group_beams[:, None] == beams[None, :]
    columns = (best_groups % BLOCK_G * GROUP_SIZE)[:, None] + tl.arange(0, GROUP_SIZE)[None, :]
    mask = (group_totals > float("-inf"))[:, None] & (columns < stride)
    values = tl.load(logits + group_beams[:, None] * stride + columns, mask, other=float("-inf")).to(tl.float32)
    scores = _restrict_logits(values * inverse_temperature, columns, rules) - _select(is_group_beam, log_sums)[:, None]
    candidate_totals, indices = _find_largest(
        scores + _select(is_group_beam, totals)[:, None],
        group_beams[:, None] * (BLOCK_G * GROUP_SIZE) + columns,
        2 * BEAM,
        BLOCK_C,
    )

    is_finite = candidate_totals > float("-inf")
    parents, tokens = indices // (BLOCK_G * GROUP_SIZE), indices % (BLOCK_G * GROUP_SIZE)
    chosen = tl.load(logits + parents * stride + tokens, is_finite, other=0.0).to(tl.float32) * inverse_temperature
    token_scores = _restrict_logits(chosen, tokens, rules) - _select(parents[:, None] == beams[None, :], log_sums)
    return candidate_totals, parents, tokens, token_scores


@triton.jit(do_not_specialize=["vocabulary_size", "pad", "eos", "unk", "max_length", "chunk_count"])
def _advance_beams(
    Logits, GroupMax, ChunkLogSum, Slots, Counters, Settings, Prefixes, Totals, Ancestors, TokenHistory, ScoreHistory,
    FinishedScores, FinishedLengths, FinishedTokens, FinishedTokenScores,
    stride, vocabulary_size, pad, eos, unk, max_length, chunk_count,
    BEAM: tl.constexpr, BLOCK_B: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    slot = tl.load(Slots + tl.program_id(0))
    counters, settings = Counters + slot * COUNTER_COUNT, Settings + slot * SETTING_COUNT
    if tl.load(counters + IS_DONE) == 0:
        first_row, beams, ranks = tl.program_id(0).to(tl.int64) * BEAM, tl.arange(0, BLOCK_B), tl.arange(0, 2 * BLOCK_B)
        is_beam, slot_beams, history = beams < BEAM, slot * BEAM + beams, slot * BEAM * max_length
        position, old_count = tl.load(counters + POSITION), tl.load(counters + FINISHED_COUNT)
        totals = tl.load(Totals + slot_beams, beams < tl.where(position > 0, BEAM, 0), other=float("-inf"))
        totals = tl.where((position == 0) & (beams == 0), 0.0, totals)
        rules = _load_rules(counters, settings, Prefixes + slot * max_length, vocabulary_size, pad, eos, unk)
        candidate_totals, parents, tokens, token_scores = _find_candidates(
            Logits + first_row * stride, GroupMax + first_row * chunk_count * GROUPS,
            ChunkLogSum + first_row * chunk_count, totals, rules, tl.load(settings + INVERSE_TEMPERATURE), stride,
            chunk_count, BEAM, BLOCK_B, GROUP_SIZE, GROUPS, BLOCK_N,
        )  # fmt: skip
        is_finite = candidate_totals > float("-inf")

        # Only an </s> among the BEAM best candidates finishes a hypothesis. A slot keeps its first BEAM hypotheses.
        ends = is_finite & (tokens == eos) & (ranks < BEAM)
        is_match = ends[None, :] & ((old_count + tl.cumsum(ends.to(tl.int32), 0) - 1)[None, :] == beams[:, None])
        finished_count = tl.minimum(old_count + tl.sum(ends.to(tl.int32), 0), BEAM)
        is_new = (beams >= old_count) & (beams < finished_count)
        divisor = tl.exp(tl.load(settings + LENGTH_PENALTY) * tl.log(position + 1.0))
        finished_scores = tl.load(FinishedScores + slot_beams, beams < old_count, other=float("-inf"))
        finished_scores = tl.where(is_new, _select(is_match, candidate_totals) / divisor, finished_scores)
        if finished_count > old_count:
            tl.store(FinishedScores + slot_beams, finished_scores, is_new)
            tl.store(FinishedLengths + slot_beams, position + 1, is_new)
            tl.store(FinishedTokens + slot_beams * max_length + position, eos, is_new)
            tl.store(FinishedTokenScores + slot_beams * max_length + position, _select(is_match, token_scores), is_new)
            paths = Ancestors + history + _select(is_match, parents)[:, None] * max_length
            for start in range(0, position, _POSITION_BLOCK):
                steps = start + tl.arange(0, _POSITION_BLOCK)[None, :]
                mask = is_new[:, None] & (steps < position)
                sources = history + steps * BEAM + tl.load(paths + steps + 1, mask, other=0)
                targets = slot_beams[:, None] * max_length + steps
                tl.store(FinishedTokens + targets, tl.load(TokenHistory + sources, mask), mask)
                tl.store(FinishedTokenScores + targets, tl.load(ScoreHistory + sources, mask), mask)

        # Pruning is relative to the --nbest'th best candidate and finished hypothesis.
        last_rank = tl.load(counters + NBEST) - 1
        better_counts = tl.sum((finished_scores[None, :] > finished_scores[:, None]).to(tl.int32), 1)
        to_beat = tl.min(tl.where(better_counts <= last_rank, finished_scores, float("inf")), 0)
        leader = tl.max(tl.where(ranks >= last_rank, candidate_totals, float("-inf")), 0)
        threshold = tl.load(settings + THRESHOLD)
        leader_margin = threshold * tl.maximum((position + 1.0) / tl.load(settings + THRESHOLD_LENGTH), 1.0)
        floor = tl.maximum(leader - leader_margin, to_beat * divisor - threshold)

        # The BEAM best other candidates continue.
        continues = is_finite & (tokens != eos) & (candidate_totals >= floor)
        is_match = continues[None, :] & ((tl.cumsum(continues.to(tl.int32), 0) - 1)[None, :] == beams[:, None])
        alive_count, new_parents = tl.sum(continues.to(tl.int32), 0), _select(is_match, parents)[:, None]
        for start in range(0, position + 2, _POSITION_BLOCK):
            steps = start + tl.arange(0, _POSITION_BLOCK)[None, :]
            mask = is_beam[:, None] & (steps <= position + 1)
            path = tl.load(Ancestors + history + new_parents * max_length + steps, mask & (steps < position), other=0)
            path = tl.where(steps < position, path, tl.where(steps == position, new_parents, beams[:, None]))
            tl.debug_barrier()  # every thread has read the state before any overwrites it
            tl.store(Ancestors + slot_beams[:, None] * max_length + steps, path.to(tl.int8), mask)
        new_tokens = _select(is_match, tokens)
        new_totals = tl.where(beams < alive_count, _select(is_match, candidate_totals), float("-inf"))
        tl.store(Totals + slot_beams, new_totals, is_beam)
        tl.store(TokenHistory + history + position * BEAM + beams, new_tokens, is_beam)
        tl.store(ScoreHistory + history + position * BEAM + beams, _select(is_match, token_scores), is_beam)
        tl.store(counters + TOKENS + beams, new_tokens, is_beam)
        is_done = (finished_count == BEAM) | (alive_count == 0)
        tl.store(counters + POSITION, tl.where(is_done, position, position + 1))
        tl.store(counters + FINISHED_COUNT, finished_count)
        tl.store(counters + IS_DONE, is_done.to(tl.int32))


def advance_beams(logits: Tensor, state: BeamState, slots: Tensor, specials: SpecialColumns) -> None:
    """`logits` may be a view of a tensor with padding columns."""
    (row_count, vocabulary_size), (_, beam, max_length) = logits.shape, state.ancestors.shape
    # This size makes a row's group maxima about as many as the logits of the best groups.
    group_size = max(16, triton.next_power_of_2(math.isqrt(vocabulary_size // 2)))
    chunk_size = min(_CHUNK_SIZE, max(triton.next_power_of_2(vocabulary_size), 2 * group_size))
    chunk_count, beam_block = triton.cdiv(vocabulary_size, chunk_size), max(2, triton.next_power_of_2(beam))
    group_max = logits.new_empty(row_count, chunk_count * chunk_size // group_size, dtype=torch.float32)
    chunk_log_sum = group_max.new_empty(row_count, chunk_count)
    tensors = logits, group_max, chunk_log_sum, slots, state.counters, state.settings, state.prefixes
    scalars = logits.stride(0), vocabulary_size, *specials, max_length
    constants = {"BEAM": beam, "GROUP_SIZE": group_size, "GROUPS": chunk_size // group_size}
    launch(_summarize_logits, (row_count, chunk_count), *tensors, *scalars, **constants)
    launch(
        _advance_beams,
        (len(slots),),
        *tensors,
        *(state.cumulative_scores, state.ancestors, state.token_history, state.score_history),
        *(state.finished_scores, state.finished_lengths, state.finished_tokens, state.finished_token_scores),
        *(*scalars, chunk_count),
        BLOCK_B=beam_block,
        BLOCK_N=triton.next_power_of_2(chunk_count),
        num_warps=4 if 2 * beam_block * group_size <= _CHUNK_SIZE else 8,
        **constants,
    )
