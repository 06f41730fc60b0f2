"""The input and the output of every search method."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fairseq.config.inference import SearchConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.generation.constraints import Constraints
from fairseq.text.dictionary import EOS, SpecialIds

# The error message of a search that produces no hypothesis.
NO_FINITE_SCORES = "the model produces no finite scores: its weights contain NaN, or --fp16 or --int8 overflows"


class SearchRequest(NamedTuple):
    """One sentence to translate. Its result is independent of the other requests in its batch."""

    source: np.ndarray  # with its language token and </s>
    prefix: np.ndarray  # the tokens that the translation must start with
    seed: tuple[int, ...]  # for sampling
    lang_pair: RoutedPair
    decoder_start: int = EOS  # the decoder's first input token
    constraints: Constraints | None = None  # only for the host's beam search, without a shortlist


@dataclass
class Hypothesis:
    tokens: np.ndarray  # ending in </s>
    token_scores: np.ndarray  # log-probabilities, in nats
    score: float
    is_truncated: bool = False  # whether </s> was forced at the maximum length
    attention: np.ndarray | None = None  # [tokens, source tokens]
    iteration_history: Sequence[np.ndarray] = ()  # in mask-predict, the tokens after each iteration


type OutputVocabulary = tuple[SpecialIds, np.ndarray | None]  # a direction's special symbols, and its shortlist
type Results = list[tuple[int, list[Hypothesis]]]  # by request id


class SteppingSearch(Protocol):
    """A search that sentences join and leave between steps. One thread at a time may use it."""

    @property
    def is_idle(self) -> bool: ...

    def submit(
        self,
        requests: Sequence[SearchRequest],
        config: SearchConfig,
        get_vocabulary: Callable[[RoutedPair], OutputVocabulary],
    ) -> range:
        """Queue `requests`, and return their ids."""

    def cancel(self, ids: Collection[int]) -> None:
        """Drop these requests, whether they are queued or in progress."""

    def step(self) -> Results:
        """Advance the sentences, and return the --nbest hypotheses of those that have finished.

        A sentence gets none if the model's scores are not finite. After an exception, the search is unusable.
        """
