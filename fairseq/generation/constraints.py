"""Lexically constrained beam search, by dynamic beam allocation (Post and Vilar 2018).

Hypotheses are grouped into banks by how many constraint tokens they have generated. The banks share the beam, so a
hypothesis competes for its slot only with those that have paid for as much of the constraints.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

type Phrase = tuple[int, ...]  # token ids


class Constraints(NamedTuple):
    """The phrases that a translation must contain, without overlap."""

    phrases: tuple[tuple[Phrase, ...], ...]  # each has one or more alternatives, of which none is empty
    is_ordered: bool = False


class Progress(NamedTuple):
    """A hypothesis's state."""

    unmet_indices: tuple[int, ...]  # in `Constraints.phrases`
    partial_phrase: Phrase = ()  # its last tokens, if they are the start of an unmet phrase
    met_token_count: int = 0  # of the met phrases' first alternatives


class Candidate(NamedTuple):
    total_score: float
    hypothesis_index: int  # among the active hypotheses of the sentence
    token: int
    token_score: float


class ConstraintTracker:
    """The progress of one sentence's active hypotheses."""

    def __init__(self, constraints: Constraints) -> None:
        self._phrases, self._is_ordered = constraints
        self._tokens = {token for alternatives in self._phrases for phrase in alternatives for token in phrase}
        self._states = [Progress(tuple(range(len(self._phrases))))]

    def list_advancing_tokens(self) -> Iterator[tuple[int, int]]:
        """Yield the index of each hypothesis with each token that continues its partial phrase or starts a phrase."""
        for hypothesis_index, state in enumerate(self._states):
            length = len(state.partial_phrase)
            for _, phrase in self._find_phrases(state, state.partial_phrase):
                yield hypothesis_index, phrase[length]

    def rank_candidates(self, candidates: Iterable[Candidate], banned_end: int | None) -> list[Candidate]:
        """Return `candidates` in the order in which they get the beam's slots.

        The best of each bank comes first, then the second best of each, and so on. Within a round the order is by
        score, except that the best of the highest bank always leads, so that some hypothesis meets all constraints.
        The token `banned_end` is dropped where a constraint is unmet.
        """
        bank_sizes: Counter[int] = Counter()
        ranked = []
        for candidate in sorted(set(candidates), key=lambda candidate: (-candidate.total_score, candidate)):
            state = self._states[candidate.hypothesis_index]
            if candidate.token != banned_end or not state.unmet_indices:
                state = self._advance(state, candidate.token)
                bank = state.met_token_count + len(state.partial_phrase)
                ranked.append((bank_sizes[bank], (-len(state.unmet_indices), bank), candidate))
                bank_sizes[bank] += 1
        leader = max(ranked, key=lambda entry: entry[1], default=None)
        return [entry[2] for entry in sorted(ranked, key=lambda entry: -1 if entry is leader else entry[0])]

    def append_tokens(self, hypothesis_indices: Iterable[int], tokens: Iterable[int]) -> None:
        """Replace the hypotheses with their continuations."""
        self._states = list(map(self._advance, map(self._states.__getitem__, hypothesis_indices), tokens))

    def _find_phrases(self, state: Progress, start: Phrase) -> Iterator[tuple[int, Phrase]]:
        """Yield each phrase that may come next and begins with `start`, with its index."""
        for index in state.unmet_indices[: 1 if self._is_ordered else None]:
            yield from ((index, phrase) for phrase in self._phrases[index] if phrase[: len(start)] == start)

    def _advance(self, state: Progress, token: int) -> Progress:
        tokens = (*state.partial_phrase, token) if token in self._tokens else ()
        for suffix in (tokens[start:] for start in range(len(tokens))):
            if not (matches := list(self._find_phrases(state, suffix))):
                continue
            if (met_index := next((index for index, phrase in matches if phrase == suffix), None)) is None:
                return state._replace(partial_phrase=suffix)
            unmet_indices = tuple(index for index in state.unmet_indices if index != met_index)
            return Progress(unmet_indices, (), state.met_token_count + len(self._phrases[met_index][0]))
        return state._replace(partial_phrase=()) if state.partial_phrase else state
