"""Penalties and bans on the next token in beam search and sampling.

A processor modifies the logits in place. The log-normalizers are computed before any processor runs, so banning a
token does not change the scores of the others. `create_logits_processors` defines the order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from fairseq.config.inference import SearchConfig
from fairseq.generation.beams import NO_TOKEN, LengthLimit, Sentence
from fairseq.ops.transfer import to_device
from fairseq.text.dictionary import SpecialIds


class SearchStep(NamedTuple):
    """The active hypotheses at one decoding step, one for each row of the logits."""

    sentences: Sequence[Sentence]
    sentence_indices: np.ndarray  # [rows]
    lengths: np.ndarray  # [rows]: the number of tokens generated so far
    limits: np.ndarray  # [rows, len(LengthLimit)]
    tokens: np.ndarray  # as in `Beams`
    is_forced: np.ndarray  # [rows], set by `force_columns`. A ban must skip these rows.


class LogitsProcessor(Protocol):
    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        """Modify `logits`, [rows, columns], in place."""


def get_columns(tokens: np.ndarray, shortlist: np.ndarray | None) -> np.ndarray:
    """Map token ids to logits columns. With a `shortlist` of sorted ids, only those have a column."""
    return tokens if shortlist is None else shortlist.searchsorted(tokens)


def force_columns(logits: Tensor, step: SearchStep, rows: np.ndarray, columns: np.ndarray) -> None:
    """In each of `rows`, ban all tokens except the one in the corresponding entry of `columns`."""
    step.is_forced[rows] = True
    indices = to_device(rows, logits.device), to_device(columns, logits.device)
    forced_logits = logits[indices]
    logits.index_fill_(0, indices[0], -math.inf)
    logits[indices] = forced_logits


@dataclass(frozen=True)
class PaddingBan:
    pad_column: int

    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        logits[:, self.pad_column] = -math.inf


@dataclass(frozen=True)
class UnknownTokenPenalty:
    unk_column: int
    penalty: float

    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        logits[:, self.unk_column] -= self.penalty


@dataclass(frozen=True)
class ForcedPrefix:
    """Forces the first tokens of each request's hypotheses."""

    shortlist: np.ndarray | None

    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        if len(rows := (step.lengths < step.limits[:, LengthLimit.PREFIX]).nonzero()[0]):
            positions = zip(step.sentence_indices[rows].tolist(), step.lengths[rows].tolist(), strict=True)
            tokens = np.array([step.sentences[index].request.prefix[length] for index, length in positions], np.int64)
            force_columns(logits, step, rows, get_columns(tokens, self.shortlist))


@dataclass(frozen=True)
class MaximumLength:
    """Forces </s> when a hypothesis has its request's maximum length."""

    eos_column: int

    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        if len(rows := (step.lengths == step.limits[:, LengthLimit.MAX]).nonzero()[0]):
            force_columns(logits, step, rows, np.full(len(rows), self.eos_column))


@dataclass(frozen=True)
class MinimumLength:
    """Bans </s> while a hypothesis is shorter than its request's minimum length."""

    eos_column: int

    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        if len(rows := ((step.lengths < step.limits[:, LengthLimit.MIN]) & ~step.is_forced).nonzero()[0]):
            logits[to_device(rows, logits.device), self.eos_column] = -math.inf


@dataclass(frozen=True)
class RepeatedNgramBan:
    """Bans each token other than </s> that would complete an n-gram that the hypothesis already contains."""

    ngram_size: int
    eos_token: int
    shortlist: np.ndarray | None

    def __call__(self, logits: Tensor, step: SearchStep) -> None:
        token_count = step.tokens.shape[1]
        if token_count < self.ngram_size:
            return
        ngrams = sliding_window_view(step.tokens, self.ngram_size, axis=1)  # [rows, start indices, ngram_size]
        context = step.tokens[:, None, token_count + 1 - self.ngram_size :]
        last_tokens = ngrams[:, :, -1]
        is_banned = (ngrams[:, :, :-1] == context).all(2) & (last_tokens != self.eos_token)
        is_banned &= ngrams[:, :, 0] != NO_TOKEN
        is_banned[step.is_forced] = False
        if is_banned.any():
            rows = np.ascontiguousarray(is_banned.nonzero()[0])
            columns = get_columns(last_tokens[is_banned], self.shortlist)
            logits[to_device(rows, logits.device), to_device(columns, logits.device)] = -math.inf


def create_logits_processors(
    config: SearchConfig, specials: SpecialIds, shortlist: np.ndarray | None
) -> list[LogitsProcessor]:
    """Return the processors of one batch, in order. Those that force a token precede the bans that they override."""
    special_tokens = np.array([specials.pad, specials.unk, specials.eos])
    pad_column, unk_column, eos_column = get_columns(special_tokens, shortlist).tolist()
    processors: list[LogitsProcessor] = [PaddingBan(pad_column)]
    if config.unkpen:
        processors.append(UnknownTokenPenalty(unk_column, config.unkpen))
    processors += [ForcedPrefix(shortlist), MaximumLength(eos_column), MinimumLength(eos_column)]
    if config.no_repeat_ngram_size:
        processors.append(RepeatedNgramBan(config.no_repeat_ngram_size, specials.eos, shortlist))
    return processors
