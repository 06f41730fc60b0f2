"""Translating plain text without dropping or adding content, for fairseq-translate, fairseq-evaluate and Python.

A line becomes a list of `Segment`s. The model translates only the `text` of a segment, and the rest is copied.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fairseq.config.inference import OutputConfig, SentenceSplittingConfig
from fairseq.errors import UserError
from fairseq.inference.encoded_sentence import EncodedSentence, create_encoded_sentences
from fairseq.inference.engine import Engine
from fairseq.inference.letter_recovery import recover_letters
from fairseq.inference.line_translator import LineTranslator
from fairseq.inference.segments import LineSplitter, Paragraph, Segment
from fairseq.inference.token_attention import add_token_attention
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.results import TranslationResult
from fairseq.tasks.direction import Direction
from fairseq.text.markup.placement import place_tags
from fairseq.text.placeholders import MARKER, has_reordered_arguments, unmask_items
from fairseq.text.sentences import get_sentence_separator, join_sentences
from fairseq.text.source_spans import has_tracked_symbols
from fairseq.text.span_restoration import UNKNOWN, fill_unknowns, replace_words, restore_spans
from fairseq.text.subwords import WORD_START
from fairseq.text.word_alignment import Alignment, SentencePair
from fairseq.utils.grouping import group_indices
from fairseq.utils.ragged import compute_offsets

logger = logging.getLogger(__name__)

_SKIPPED_WARNING = "the line exceeds the model's length limit, and was skipped"
_TRUNCATED_WARNING = "the translation was truncated at the maximum length"
_UNKNOWN_WARNING = "the model generated <unk>, which was removed"
_ORDER_WARNING = "the translation reorders placeholders such as %s or {}, which a program fills by position"


def _list_segments(lines: Iterable[list[Paragraph]]) -> list[Segment]:
    return [segment for paragraphs in lines for paragraph in paragraphs for segment in paragraph.segments]


class Translator:
    """Translates one input in any number of calls. Messages call it `input_name`."""

    def __init__(
        self, engine: Engine, output_config: OutputConfig, input_name: str, splitting_config: SentenceSplittingConfig
    ) -> None:
        self._line_translator = LineTranslator(engine, output_config, input_name)
        self._splitting_config = splitting_config
        self._splitters: dict[Direction, LineSplitter] = {}
        self._removed_unknown_count = 0
        self._reordered_line_indices: list[int] = []

    @property
    def lines_read(self) -> int:
        return self._line_translator.lines_read

    def encode(self, requests: Sequence[TranslationRequest]) -> list[list[Paragraph]]:
        """Return the paragraphs of the next lines.

        A line with a sentence above the length limit is an error or, if skipping is enabled, has no paragraphs.
        """
        first_index = self.lines_read
        paragraphs: list[list[Paragraph]] = [[] for _ in requests]
        encoded_segments: list[Segment] = []
        for direction, indices in group_indices(request.direction for request in requests).items():
            splitter = self._get_splitter(direction)
            for index in indices:
                paragraphs[index] = self._split_line(requests[index], first_index + index, splitter)
            segments = _list_segments(paragraphs[index] for index in indices)
            encoded_segments += self._encode_segments([segment for segment in segments if segment.text], direction)
        is_within_limit = self._line_translator.check_lengths(
            [segment.clauses[0] for segment in encoded_segments], len(requests)
        )
        self._split_long_sentences(
            [segment for segment in encoded_segments if is_within_limit[segment.line_index - first_index]]
        )
        return [line if is_kept else [] for line, is_kept in zip(paragraphs, is_within_limit, strict=True)]

    def _split_line(self, request: TranslationRequest, line_index: int, splitter: LineSplitter) -> list[Paragraph]:
        try:
            if request.markup and request.markup.tag_handling:
                return list(splitter.split_fragment(request.text, line_index, request.markup))
            return list(splitter.split_paragraphs(request.text, line_index))
        except UserError as error:
            raise UserError(f"{self._line_translator.input_name}, line {line_index + 1}: {error}") from None

    def _get_splitter(self, direction: Direction) -> LineSplitter:
        if direction not in self._splitters:
            self._splitters[direction] = LineSplitter(
                self._line_translator.engine.task, direction, self._splitting_config
            )
        return self._splitters[direction]

    def _split_long_sentences(self, segments: Sequence[Segment]) -> None:
        for direction, indices in group_indices(segment.clauses[0].direction for segment in segments).items():
            splitter = self._splitters[direction]
            for index in indices:
                sentence = segments[index].clauses[0]
                if len(sentence.source) > splitter.max_sentence_length:
                    segments[index].clauses = splitter.split_clauses(sentence)

    def _encode_segments(self, segments: list[Segment], direction: Direction) -> list[Segment]:
        """Set the `clauses` and `spans` of `segments`, and return the segments that have a model input."""
        if not segments:
            return []
        # Markers must not count as unknown tokens. `extract_spans` encodes their segments again.
        texts = [text if (text := segment.text).isascii() else MARKER.sub("", text) for segment in segments]
        splitter = self._splitters[direction]
        subwords, token_ids = self._line_translator.encode_lines(texts, direction)
        sentences = create_encoded_sentences(
            direction, [segment.line_index for segment in segments], texts, subwords, token_ids
        )
        is_unknown = token_ids.tokens == direction.source_dictionary.specials.unk
        has_unknown = np.logical_or.reduceat(is_unknown, compute_offsets(token_ids.lengths)).tolist()
        tracked_segments: dict[bool, list[Segment]] = defaultdict(list)  # by `may_have_unknown`
        for segment, sentence, sentence_has_unknown in zip(segments, sentences, has_unknown, strict=True):
            segment.clauses = (sentence,)
            has_literal_marker = WORD_START in segment.text and not splitter.input_is_subwords
            may_have_unknown = sentence_has_unknown or has_literal_marker or "<0x" in sentence.source_subwords
            if may_have_unknown or has_tracked_symbols(segment.text):
                tracked_segments[may_have_unknown].append(segment)
        for may_have_unknown, group in tracked_segments.items():
            splitter.extract_spans(group, may_have_unknown)
        return [segment for segment in segments if segment.clauses]

    def translate(self, requests: Sequence[TranslationRequest], seed_offset: int = 0) -> list[TranslationResult]:
        """Translate the next lines of the input. `seed_offset` is added to the line indices that seed sampling."""
        lines = self.encode(requests)
        segments = _list_segments(lines)
        self._line_translator.generate_hypotheses(
            [sentence for segment in segments for sentence in segment.clauses], requests, seed_offset
        )
        self._align_unknown_words(
            [sentence for segment in segments if not segment.spans for sentence in segment.clauses]
        )
        self._recover_letters(segments)
        if tagged_segments := [segment for segment in segments if segment.has_inner_tags and segment.clauses]:
            add_token_attention(self._line_translator.engine, tagged_segments)
        return list(map(self._create_result, requests, lines))

    def _create_result(self, request: TranslationRequest, paragraphs: list[Paragraph]) -> TranslationResult:
        if request.direction is None or not paragraphs:
            text = request.text if request.markup and request.markup.tag_handling else ""  # no tag is ever dropped
            return TranslationResult(text, (_SKIPPED_WARNING,) if request.text else ())
        previous_unknown_count, warnings = self._removed_unknown_count, []
        previous_reordered_count = len(self._reordered_line_indices)
        text = "".join([self._render_paragraph(paragraph, request.direction) for paragraph in paragraphs])
        sentences = (sentence for segment in _list_segments([paragraphs]) for sentence in segment.clauses)
        if any(sentence.hypotheses[0].is_truncated for sentence in sentences):
            warnings.append(_TRUNCATED_WARNING)
        if self._removed_unknown_count > previous_unknown_count:
            warnings.append(_UNKNOWN_WARNING)
        if len(self._reordered_line_indices) > previous_reordered_count:
            warnings.append(_ORDER_WARNING)
        return TranslationResult(text, tuple(warnings))

    def _align_unknown_words(self, sentences: list[EncodedSentence]) -> None:
        """With a word-level vocabulary, add attention to hypotheses with <unk>, to render it as its source word."""
        engine = self._line_translator.engine
        if engine.task.architecture.decodes_in_parallel or self._line_translator.output_config.needs_attention:
            return
        for direction, indices in group_indices(sentence.direction for sentence in sentences).items():
            dictionary = direction.target_dictionary
            has_subword_model = direction.pipeline and direction.pipeline.has_subword_model
            if has_subword_model or dictionary.subword_style or dictionary.is_bert_vocabulary:
                continue
            pairs = [(sentences[index].source, sentences[index].hypotheses[0]) for index in indices]
            if pairs := [pair for pair in pairs if dictionary.specials.unk in pair[1].tokens]:
                engine.add_attention(direction, pairs)

    def _recover_letters(self, segments: Sequence[Segment]) -> None:
        """Set the `spellings` of the segments in which <unk> stands for a letter of the target language."""
        engine = self._line_translator.engine
        if engine.task.architecture.decodes_in_parallel:
            return
        for direction, splitter in self._splitters.items():
            if not splitter.missing_letters:
                continue
            unknown_id = direction.target_dictionary.specials.unk
            incomplete_segments = [
                segment
                for segment in segments
                if any(
                    unknown_id in hypothesis.tokens.tolist() and clause.direction == direction
                    for clause in segment.clauses
                    for hypothesis in clause.hypotheses
                )
            ]
            renderer = self._line_translator.get_renderer(direction)
            recover_letters(engine, renderer, incomplete_segments, splitter.missing_letters)

    def _render_paragraph(self, paragraph: Paragraph, direction: Direction) -> str:
        segments, suffix, items, run = paragraph
        texts, language = [self._render_segment(segment, direction) for segment in segments], direction.lang_pair.target
        if (masked_items := run.items if run else items) and has_reordered_arguments("".join(texts), masked_items):
            self._reordered_line_indices.append(segments[0].line_index)
        if run and run.root.children:
            pairs = [
                SentencePair(segment.source_text, text, segment.attention, segment.has_inner_tags)
                for segment, text in zip(segments, texts, strict=True)
            ]
            return place_tags(run, Alignment(pairs, get_sentence_separator(language)))
        text = texts[0] if len(texts) == 1 else join_sentences(texts, language)
        if run:
            return run.encode_text(text)
        return (unmask_items(text, items) if items else text) + suffix

    def _render_segment(self, segment: Segment, direction: Direction) -> str:
        renderer, sentences = self._line_translator.get_renderer(direction), segment.clauses
        if len(sentences) == 1:
            text = renderer.render_best(sentences[0], UNKNOWN)
        else:
            text = join_sentences(
                [renderer.render_best(sentence, UNKNOWN) for sentence in sentences], direction.lang_pair.target
            )
        if text and not (segment.prefix or segment.suffix or segment.spans or UNKNOWN in text):
            return text
        splitter = self._splitters[direction]
        if UNKNOWN in text and not segment.spans:
            text = fill_unknowns(text, segment.text, splitter.target_characters)
        if segment.spellings:
            text = replace_words(text, segment.spellings)
        if UNKNOWN in text and all(span.substitute is not None or not span.is_word for span in segment.spans):
            self._removed_unknown_count += text.count(UNKNOWN)
        if sentences and (segment.spans or UNKNOWN in text):
            text = restore_spans(text, segment.text, segment.spans)
        # The source replaces an empty translation, unless truncation caused it, which `log_warnings` reports.
        if not text and (segment.spans or not any(sentence.hypotheses[0].is_truncated for sentence in sentences)):
            return renderer.remove_bpe(segment.source_text) if splitter.input_is_subwords else segment.source_text
        if splitter.input_is_subwords:  # the spans still have their subword markers
            return " ".join(filter(None, map(renderer.remove_bpe, text.split())))
        return segment.prefix + text + segment.suffix

    def log_warnings(self) -> None:
        self._line_translator.log_warnings()
        if indices := set(self._reordered_line_indices):
            logger.warning(f"in {len(indices):,} lines, {_ORDER_WARNING}; the first is line {min(indices) + 1}")
        if self._removed_unknown_count:
            logger.warning(
                f"the model generated {self._removed_unknown_count:,} unknown tokens (<unk>), which were removed; "
                "--replace-unk writes the aligned source token instead"
            )
