"""Placing the tags of a run in its translation. The result is well nested whatever the alignment."""

import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fairseq.text.markup.fragment import Element, Run
from fairseq.text.word_alignment import Alignment

# A target word is inside an element if more than this share of its links is to the element's source words.
_INSIDE_THRESHOLD = 0.5
# If the translation has a copy of an element's words with this mean share, the element encloses exactly that copy.
_COPY_THRESHOLD, _MAX_COPY_LENGTH = 0.2, 30
_PUNCTUATION_PENALTY = 0.01

type Range = tuple[int, int]
type PlacedTag = tuple[int, str]  # an offset into the translation, and the tag


def place_tags(run: Run, alignment: Alignment) -> str:
    """Return the translation of `run`, escaped, with all of its tags."""
    translation = alignment.target.text
    placer = _TagPlacer(alignment)
    tags = list(placer.place_children(run.root, (0, len(alignment.target)), (0, len(translation))))
    offsets = [0, *(offset for offset, _ in tags), len(translation)]
    tag_texts = run.ordered_tags or [tag for _, tag in tags]
    texts = [run.encode_text(translation[start:end]) for start, end in pairwise(offsets)]
    return "".join(map(str.__add__, texts, [*tag_texts, ""]))


class _TagPlacer:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._source, self._target = alignment, alignment.source, alignment.target

    def place_children(self, parent: Element, word_range: Range, bounds: Range) -> Iterator[PlacedTag]:
        """Yield the tags inside `parent` in order. Its translation has the words `word_range`, at offsets `bounds`."""
        word_ranges = self._assign_words(parent, word_range)
        spans = {child: self._get_offsets(child, words, bounds) for child, words in word_ranges.items()}
        points = [child for child in parent.children if child not in spans]
        # Elements without text keep their order, since they may represent start and end tags.
        offsets = sorted(self._find_point(child, parent, bounds) for child in points)
        spans |= {child: (offset, offset) for child, offset in zip(points, offsets, strict=True)}
        previous_end = bounds[0]
        for child in sorted(parent.children, key=lambda child: spans[child][0]):
            start, end = (max(offset, previous_end) for offset in spans[child])
            yield start, child.start_tag
            yield from self.place_children(child, word_ranges.get(child, (0, 0)), (start, end))
            if child.end_tag:
                yield end, child.end_tag
            previous_end = end

    def _assign_words(self, parent: Element, word_range: Range) -> dict[Element, Range]:
        """Return disjoint ranges of target words for the children with text. The best-aligned child chooses first."""
        children = [child for child in parent.children if child.start < child.end]
        if len(children) == 1 and (children[0].start, children[0].end) == (parent.start, parent.end):
            return {children[0]: word_range} if word_range[0] < word_range[1] else {}
        gains = {child: self._compute_gains(child, word_range) for child in children}
        is_taken, word_ranges = np.zeros(word_range[1] - word_range[0], bool), {}
        for child in sorted(children, key=lambda child: -gains[child][1].max(initial=-np.inf)):
            first_index, child_gains = gains[child]
            window_is_taken = is_taken[first_index - word_range[0] :][: len(child_gains)]
            if not window_is_taken.all():
                start, end = _find_best_range(np.where(window_is_taken, -np.inf, child_gains).tolist())
                window_is_taken[start:end] = True
                word_ranges[child] = first_index + start, first_index + end
        return word_ranges

    def _compute_gains(self, element: Element, word_range: Range) -> tuple[int, np.ndarray]:
        """Return the index of the first candidate target word, and the gain of having each one inside `element`."""
        source_range = self._source.find_overlapping(element.start, element.end)
        start, end = np.clip(self._alignment.get_target_window(*source_range), *word_range).tolist()
        if start == end:  # the parent has other words, so the nearest ones are the candidates
            start, end = max(start - 1, word_range[0]), min(end + 1, word_range[1])
        shares = self._alignment.compute_shares(source_range, (start, end))
        gains = (shares - _INSIDE_THRESHOLD) * self._alignment.confidences[start:end]
        source_words, target_words = self._source.lower_words[slice(*source_range)], self._target.lower_words[start:end]
        if copy_range := _find_copy(source_words, target_words, shares):
            return start + copy_range[0], np.ones(len(source_words))
        # Punctuation is included only between words, unless the element starts or ends with a similar mark.
        edge_categories = {_get_category(source_words[0]), _get_category(source_words[-1])}
        can_be_edge = self._target.is_word[start:end] | np.array(
            [_get_category(word) in edge_categories for word in target_words], bool
        )
        ceiling = min(gains[can_be_edge].max(initial=-_INSIDE_THRESHOLD), 0) - _PUNCTUATION_PENALTY
        return start, np.where(can_be_edge, gains, np.minimum(gains, ceiling))

    def _get_offsets(self, element: Element, word_range: Range, bounds: Range) -> Range:
        """Return the offsets of the words `word_range`, or of the part of a word that `element` has in the source."""
        start, end = self._target.starts[word_range[0]], self._target.ends[word_range[1] - 1]
        first_index, end_index = self._source.find_overlapping(element.start, element.end)
        if end_index - first_index == 1:
            word_start = self._source.compact_starts[first_index]
            word = self._source.words[first_index]
            part = word[element.start - word_start : element.end - word_start]
            if len(part) < len(word) and (offset := self._target.text.find(part, start, end)) >= 0:
                start, end = offset, offset + len(part)
        return min(max(start, bounds[0]), bounds[1]), max(min(end, bounds[1]), bounds[0])

    def _find_point(self, element: Element, parent: Element, bounds: Range) -> int:
        """Return the offset for an element that gets no words."""
        if element.start == parent.start or bounds[0] == bounds[1]:
            return bounds[0]
        if element.start == parent.end:
            return bounds[1]
        character_index = element.start if element.precedes_word else element.start - 1
        source_index, _ = self._source.find_overlapping(character_index, character_index + 1)
        target_index = self._alignment.find_counterpart(source_index, element.precedes_word)
        offset = (self._target.starts if element.precedes_word else self._target.ends)[target_index]
        if self._target.words[target_index] == self._source.words[source_index]:  # it may be inside the word
            offset = self._target.starts[target_index] + element.start - self._source.compact_starts[source_index]
        return min(max(offset, bounds[0]), bounds[1])


def _get_category(word: str) -> str:
    """Return the first character's Unicode category, with one category for all punctuation except dashes."""
    category = unicodedata.category(word[0])
    return category if category == "Pd" else category[0]


def _find_copy(source_words: list[str], target_words: list[str], shares: np.ndarray) -> Range | None:
    """Return the range of the best-aligned copy of `source_words`, or None if no copy is aligned with them."""
    length = len(source_words)
    if length > _MAX_COPY_LENGTH:
        return None
    starts = [index for index in range(len(target_words)) if target_words[index : index + length] == source_words]
    share, start = max(((shares[start : start + length].mean(), start) for start in starts), default=(0, 0))
    return (start, start + length) if share > _COPY_THRESHOLD else None


def _find_best_range(gains: list[float]) -> Range:
    """Return the non-empty range with the largest sum (Kadane's algorithm)."""
    best_sum, best_range, current_sum, start = -np.inf, (0, 1), 0.0, 0
    for index, gain in enumerate(gains):
        if current_sum <= 0:
            current_sum, start = 0.0, index
        current_sum += gain
        if current_sum > best_sum:
            best_sum, best_range = current_sum, (start, index + 1)
    return best_range
