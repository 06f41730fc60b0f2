"""Splitting lines of plain text into model inputs and text that is copied to the output."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fairseq.config.inference import SentenceSplittingConfig
from fairseq.config.markup import MarkupConfig
from fairseq.inference.encoded_sentence import EncodedSentence, create_encoded_sentences
from fairseq.tasks.direction import Direction
from fairseq.tasks.task import Task
from fairseq.text.characters import count_visible_characters, has_words
from fairseq.text.markup.fragment import Run, parse_fragment
from fairseq.text.missing_letters import MissingLetter, list_missing_letters
from fairseq.text.placeholders import get_numeric_markers, mask_items, may_have_items
from fairseq.text.sentences import bisect_sentence, split_affixes, split_line
from fairseq.text.source_profile import ASSUMED_LENGTH
from fairseq.text.source_spans import SpanFinder
from fairseq.text.span_restoration import Span
from fairseq.text.word_alignment import TokenAttention

# A sentence is split into clauses if it is this many times as long as `SourceProfile.length`.
_CLAUSE_SPLIT_FACTOR = 1.5
# Sentence boundaries are unreliable in text that is already in subwords, so only longer lines are split.
_DEFAULT_SUBWORD_LINE_LENGTH = 64
# A sentence that starts with a word and ends with a word character and at most one terminator has no affixes.
_PLAIN_START, _PLAIN_END = re.compile(r"[^\W\d_]{2,}+,? |[^\W\d_] [^\W\d_]++ "), re.compile(r"\w[.!?؟。]?$")


@dataclass(slots=True)
class Segment:
    """A sentence, or text without words."""

    line_index: int
    prefix: str
    text: str = ""
    suffix: str = ""
    clauses: Sequence[EncodedSentence] = ()  # the model inputs. If there are none, `text` is copied.
    spans: Sequence[Span] = ()  # of `text`, to restore in the translation
    spellings: dict[str, str] | None = None  # by word of the translation that has <unk> for a letter
    numeric_markers: frozenset[str] = frozenset()  # of the placeholders that stand for a number
    has_inner_tags: bool = False
    attention: TokenAttention | None = None  # with `has_inner_tags`

    @property
    def source_text(self) -> str:
        return self.prefix + self.text + self.suffix


class Paragraph(NamedTuple):
    """The segments up to a line break, or those of a run of a fragment."""

    segments: list[Segment]
    suffix: str  # the line break, or markup that is copied
    items: list[str] | None = None  # of the markers in the segments of plain text
    run: Run | None = None


@lru_cache(maxsize=16)  # outside `LineSplitter`, of which a server creates one for each request
def _collect_characters(symbols: str) -> frozenset[str]:
    return frozenset(symbols)


class LineSplitter:
    """Splits the lines of one direction into segments, and converts segments to model inputs."""

    def __init__(self, task: Task, direction: Direction, config: SentenceSplittingConfig) -> None:
        self._direction, self._language = direction, direction.lang_pair.source
        self._profile = profile = task.source_profiles.get(self._language)
        self._has_subword_model = bool(direction.pipeline and direction.pipeline.has_subword_model)
        self.input_is_subwords = not self._has_subword_model and direction.source_dictionary.subword_style is not None
        self._max_unsplit_length: float  # in tokens, of a line with several sentences
        if config.no_split_sentences or not (config.split_sentences or profile or task.is_sentence_level):
            self._max_unsplit_length = np.inf
        elif not config.split_sentences and (self.input_is_subwords or (profile and profile.has_paragraphs)):
            self._max_unsplit_length = profile.length if profile else _DEFAULT_SUBWORD_LINE_LENGTH
        else:
            self._max_unsplit_length = 0
        self._clause_length = profile.length if profile else ASSUMED_LENGTH
        splits_clauses = self._max_unsplit_length < np.inf and not self.input_is_subwords
        self.max_sentence_length = _CLAUSE_SPLIT_FACTOR * self._clause_length if splits_clauses else np.inf

    @cached_property
    def _span_finder(self) -> SpanFinder:
        direction = self._direction
        input_is_tokenized = not (self._has_subword_model or (direction.pipeline and direction.pipeline.tokenizer))
        byte_characters = self._profile.byte_characters if self._profile else None
        return SpanFinder(
            direction.tokenize,
            direction.source_dictionary,
            self._language,
            byte_characters,
            input_is_tokenized or self.input_is_subwords,
        )

    @property
    def target_characters(self) -> frozenset[str]:
        return _collect_characters(self._direction.target_dictionary.serialized_symbols)

    @cached_property
    def missing_letters(self) -> list[MissingLetter]:
        """The letters for which the model generates <unk>. With byte fallback or a word-level vocabulary, none."""
        direction = self._direction
        if not self._has_subword_model or "<0x00>" in direction.target_dictionary.ids:
            return []
        return list_missing_letters(direction.lang_pair.target, self.target_characters)

    def split_paragraphs(self, line: str, line_index: int) -> Iterator[Paragraph]:
        for text_and_break in line.splitlines(keepends=True):
            text = text_and_break.splitlines()[0]
            line_break = text_and_break[len(text) :]
            items: list[str] | None = [] if may_have_items(text) else None
            if items is not None:
                text = mask_items(text, items, self.input_is_subwords)
            yield Paragraph(self._split_segments(text, line_index, items), line_break, items)

    def split_fragment(self, fragment: str, line_index: int, config: MarkupConfig) -> Iterator[Paragraph]:
        for part in parse_fragment(fragment, config):
            if isinstance(part, str):
                yield Paragraph([], part)
                continue
            segments, tag_offsets = self._split_segments(part.text, line_index, part.items), part.list_tag_offsets()
            ends = list(accumulate(count_visible_characters(segment.source_text) for segment in segments))
            for segment, start, end in zip(segments, [0, *ends], ends, strict=False):
                segment.has_inner_tags = bisect_right(tag_offsets, start) < bisect_left(tag_offsets, end)
            yield Paragraph(segments, "", run=part)

    def _split_segments(self, paragraph: str, line_index: int, items: list[str] | None) -> list[Segment]:
        text = " ".join(paragraph.split())
        if not (_PLAIN_START.match(text) or has_words(text)):
            return [Segment(line_index, paragraph.strip())]
        segments = [self._create_segment(sentence, line_index) for sentence in self._split_sentences(text)]
        if items and (numeric_markers := get_numeric_markers(items)):
            for segment in segments:
                segment.numeric_markers = numeric_markers
        return segments

    def _split_sentences(self, text: str) -> list[str]:
        if self._max_unsplit_length == np.inf:
            return [text]
        if self.input_is_subwords and text.count(" ") + 2 <= self._max_unsplit_length:  # the token count, with </s>
            return [text]
        sentences = split_line(text, self._language)
        if len(sentences) > 1 and self._max_unsplit_length and self._count_tokens(text) <= self._max_unsplit_length:
            return [text]
        return sentences

    def _create_segment(self, sentence: str, line_index: int) -> Segment:
        if _PLAIN_START.match(sentence) and _PLAIN_END.search(sentence[-2:]):
            return Segment(line_index, "", sentence)
        if self.input_is_subwords:
            return Segment(line_index, "", sentence) if has_words(sentence) else Segment(line_index, sentence)
        return Segment(line_index, *split_affixes(sentence))

    def _count_tokens(self, text: str) -> int:
        return len(self._direction.tokenize([text])[0].split()) + 1

    def _encode_texts(self, texts: Sequence[str], line_indices: Sequence[int]) -> list[EncodedSentence]:
        subwords = self._direction.tokenize(texts)
        token_ids = self._direction.source_dictionary.encode(subwords)
        return create_encoded_sentences(self._direction, line_indices, texts, subwords, token_ids)

    def extract_spans(self, segments: Sequence[Segment], may_have_unknown: bool) -> None:
        """Set each segment's `spans`, and remove text that the model cannot encode from its input."""
        if may_have_unknown:
            self._span_finder.cache_unknown_tokens(token for segment in segments for token in segment.text.split())
        changed_segments, texts = [], []
        for segment in segments:
            text, segment.spans = self._span_finder.extract_spans(
                segment.text, may_have_unknown, segment.numeric_markers
            )
            if not text:
                segment.clauses = ()
            elif text != segment.text:
                changed_segments.append(segment)
                texts.append(text)
        if texts:
            sentences = self._encode_texts(texts, [segment.line_index for segment in changed_segments])
            for segment, sentence in zip(changed_segments, sentences, strict=True):
                segment.clauses = (sentence,)

    def split_clauses(self, sentence: EncodedSentence) -> list[EncodedSentence]:
        """Split `sentence` recursively until each part is no longer than the model's training sentences."""
        if len(sentence.source) <= self._clause_length or len(halves := bisect_sentence(sentence.source_text)) == 1:
            return [sentence]
        return [
            clause for half in self._encode_texts(halves, [sentence.index] * 2) for clause in self.split_clauses(half)
        ]
