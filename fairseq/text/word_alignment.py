"""Aligning the words of a text and its translation, from attention weights and string matches."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex

from fairseq.text.characters import UNSPACED_SCRIPTS
from fairseq.text.placeholders import MARKER

_LETTER = rf"(?![{UNSPACED_SCRIPTS}])\p{{L}}[\p{{M}}\p{{Cf}}]*+"
# Letters up to a camel-case boundary, a number, or any other character with its combining marks.
_WORD = regex.compile(rf"{_LETTER}(?:(?!(?<=\p{{Ll}})\p{{Lu}}){_LETTER})*+|\d++|[^\s\x1c-\x1f][\p{{M}}\p{{Cf}}]*+")
_MAX_MATRIX_SIZE = 250_000  # a sentence with more word pairs is aligned by position
_MATCH_FACTOR = 8.0  # multiplies the weight of a link between equal words
_MARKER_CONFIDENCE = 10.0  # a marker's link is certain, so it outweighs this many other words
_POSITION_WIDTH = 0.1  # without attention: the standard deviation of a link, as a share of the sentence length


class Words:
    """The words and punctuation marks of `text`."""

    def __init__(self, text: str) -> None:
        matches = list(_WORD.finditer(text))
        self.text, self.words = text, [match[0] for match in matches]
        self.lower_words = [word.lower() for word in self.words]
        self.starts, self.ends = [match.start() for match in matches], [match.end() for match in matches]
        self.compact_starts = [0, *accumulate(map(len, self.words))]  # offsets that do not count whitespace
        self.is_marker = np.array([bool(MARKER.match(word)) for word in self.words], bool)
        self.is_word = np.array([word[0].isalnum() for word in self.words], bool) | self.is_marker

    def __len__(self) -> int:
        return len(self.words)

    def find_overlapping(self, compact_start: int, compact_end: int) -> tuple[int, int]:
        """Return the index range of the words that overlap a range of `compact_starts` offsets."""
        return bisect_right(self.compact_starts, compact_start) - 1, bisect_left(self.compact_starts, compact_end)


class TokenAttention(NamedTuple):
    source_tokens: Sequence[str]  # as text, without subword markers
    target_tokens: Sequence[str]
    weights: np.ndarray  # [target tokens, source tokens]


class SentencePair(NamedTuple):
    source: str
    target: str
    attention: TokenAttention | None = None
    needs_links: bool = True  # if false, the words are aligned by position


class Alignment:
    """The links between the words of consecutive sentences. `target` is their translations, joined by `separator`."""

    def __init__(self, pairs: Sequence[SentencePair], separator: str) -> None:
        sentences = [(Words(pair.source), Words(pair.target)) for pair in pairs]
        self.source = Words(" ".join(pair.source for pair in pairs))
        self.target = Words(separator.join(pair.target for pair in pairs if pair.target))
        self.confidences = np.where(self.target.is_marker, _MARKER_CONFIDENCE, 1.0)
        self._source_starts = [0, *accumulate(len(source) for source, _ in sentences)]
        # Without a separator, the last word of a sentence can merge with the first word of the next.
        target_offsets = accumulate(target.compact_starts[-1] for _, target in sentences)
        self._target_starts = [0, *(bisect_left(self.target.compact_starts, offset) for offset in target_offsets)]
        self._weights = [
            _compute_link_weights(source, target, pair.attention)
            if pair.needs_links and pair.source != pair.target and 0 < len(source) * len(target) <= _MAX_MATRIX_SIZE
            else None
            for pair, (source, target) in zip(pairs, sentences, strict=True)
        ]

    def get_target_window(self, source_start: int, source_end: int) -> tuple[int, int]:
        """Return the range of the target words that may be linked to a range of source words."""
        first, last = self._find_sentence(source_start), self._find_sentence(source_end - 1)
        start, end = self._target_starts[first], self._target_starts[last + 1]
        if self._weights[first] is None:
            start = int(self._scale_index(first, source_start))
        if self._weights[last] is None:
            end = int(np.ceil(self._scale_index(last, source_end)))
        return start, end

    def compute_shares(self, source_range: tuple[int, int], target_range: tuple[int, int]) -> np.ndarray:
        """Return, for each word of `target_range`, the share of its link weights that is in `source_range`."""
        (source_start, source_end), target_indices = source_range, np.arange(*target_range)
        window_start, window_end = self.get_target_window(source_start, source_end)
        shares = ((target_indices >= window_start) & (target_indices < window_end)).astype(float)
        for sentence in {self._find_sentence(source_start), self._find_sentence(source_end - 1)}:
            if (weights := self._weights[sentence]) is not None:
                first_column, (start, end) = self._source_starts[sentence], self._target_starts[sentence : sentence + 2]
                row_sums = weights[:, max(source_start - first_column, 0) : source_end - first_column].sum(1)
                is_in_sentence = (target_indices >= start) & (target_indices < end)
                shares[is_in_sentence] = row_sums[target_indices[is_in_sentence] - end]
        return shares

    def find_counterpart(self, source_index: int, is_start: bool) -> int:
        """Return the target word that starts, or else ends, the translation of a source word."""
        sentence = self._find_sentence(source_index)
        start, end = self.get_target_window(source_index, source_index + 1)
        is_at_edge = source_index == (
            self._source_starts[sentence] if is_start else self._source_starts[sentence + 1] - 1
        )
        if is_at_edge or start == end or self._weights[sentence] is None:
            return min(max(start if is_start else end - 1, 0), len(self.target) - 1)
        return start + int(self.compute_shares((source_index, source_index + 1), (start, end)).argmax())

    def _find_sentence(self, source_index: int) -> int:
        return bisect_right(self._source_starts, source_index) - 1

    def _scale_index(self, sentence: int, source_index: int) -> float:
        source_start, source_end = self._source_starts[sentence : sentence + 2]
        target_start, target_end = self._target_starts[sentence : sentence + 2]
        return target_start + (source_index - source_start) * (target_end - target_start) / (source_end - source_start)


def _compute_link_weights(source: Words, target: Words, attention: TokenAttention | None) -> np.ndarray:
    """Return [target words, source words], with rows that sum to 1."""
    distances = _compute_relative_positions(target)[:, None] - _compute_relative_positions(source)
    weights = np.exp(-0.5 * (distances / _POSITION_WIDTH) ** 2) + 1e-3
    if attention:
        target_overlaps = _compute_overlaps(attention.target_tokens, target)
        source_overlaps = _compute_overlaps(attention.source_tokens, source)
        weights = target_overlaps.T @ attention.weights @ source_overlaps + 1e-4 * weights
    is_equal = np.array(target.lower_words, object)[:, None] == np.array(source.lower_words, object)
    weights *= np.where(is_equal, _MATCH_FACTOR, 1.0)
    weights[(target.is_marker[:, None] | source.is_marker) & ~is_equal] *= 1e-6
    return weights / weights.sum(1, keepdims=True)


def _compute_relative_positions(words: Words) -> np.ndarray:
    starts = np.array(words.compact_starts)
    return (starts[:-1] + starts[1:]) / (2 * starts[-1])


def _compute_overlaps(tokens: Sequence[str], words: Words) -> np.ndarray:
    """Return the share of each token's characters in each word: [tokens, words].

    The tokens may differ from the words, by normalization, unknown characters and restored spans.
    """
    token_texts, word_texts = [token.lower() for token in tokens], words.lower_words
    token_indices = np.arange(len(tokens)).repeat([len(text) for text in token_texts])
    word_indices = np.arange(len(words)).repeat([len(text) for text in word_texts])
    token_text, word_text = "".join(token_texts), "".join(word_texts)
    overlaps = np.zeros((len(tokens), len(words)))
    if token_text == word_text:
        np.add.at(overlaps, (token_indices, word_indices), 1)
    else:
        for _, start, end, word_start, word_end in SequenceMatcher(None, token_text, word_text, False).get_opcodes():
            if start < end and word_start < word_end:
                offsets = word_start + np.arange(end - start) * (word_end - word_start) // (end - start)
                np.add.at(overlaps, (token_indices[start:end], word_indices[offsets]), 1)
    return overlaps / overlaps.sum(1, keepdims=True).clip(min=1)
