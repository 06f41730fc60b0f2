"""Translating each line of text as one model input, as fairseq-interactive does. `Translator` builds on it."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fairseq.config.inference import OutputConfig
from fairseq.data.corpus import check_length_limit
from fairseq.data.routed_pair import RoutedPair
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.constrained_sentence import ConstrainedSentence, add_constraints
from fairseq.inference.encoded_sentence import EncodedSentence, create_encoded_sentences
from fairseq.inference.engine import Engine, GenerationRequest
from fairseq.inference.term_spelling import TermRenderer
from fairseq.inference.terminology import SentenceTerms, apply_terms
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.tasks.direction import Direction
from fairseq.text.token_check import TokenCounts
from fairseq.utils.grouping import group_indices
from fairseq.utils.ragged import Ragged

logger = logging.getLogger(__name__)


class LineTranslator:
    """Translates one input in any number of calls. Messages call it `input_name`, and its lines are indexed from 0."""

    def __init__(self, engine: Engine, output_config: OutputConfig, input_name: str) -> None:
        self.engine, self.output_config, self.input_name = engine, output_config, input_name
        self.lines_read = 0
        self._renderers: dict[RoutedPair, TermRenderer] = {}
        self._token_counts: dict[str, TokenCounts] = defaultdict(TokenCounts)  # by language
        self._absent_term_indices: set[int] = set()  # of the lines whose translations lack a glossary term

    def get_renderer(self, direction: Direction) -> TermRenderer:
        if direction.lang_pair not in self._renderers:
            self._renderers[direction.lang_pair] = TermRenderer(direction, self.output_config)
        return self._renderers[direction.lang_pair]

    def encode_lines(
        self, lines: Sequence[str], direction: Direction, is_target: bool = False
    ) -> tuple[list[str], Ragged]:
        """Return the subwords of `lines`, and their ids without language tokens."""
        dictionary = direction.target_dictionary if is_target else direction.source_dictionary
        subwords, language = direction.tokenize(lines, is_target), direction.lang_pair.languages[is_target]
        token_ids = dictionary.encode(subwords)
        self._token_counts[language] += TokenCounts.from_lines(lines, subwords, token_ids, dictionary.specials.unk)
        self._token_counts[language].require_matching_text(self.input_name, dictionary, direction.pipeline)
        return subwords, token_ids

    def encode(self, requests: Sequence[TranslationRequest]) -> list[EncodedSentence]:
        """Encode the next lines. One above the length limit is an error, or is omitted if skipping is enabled."""
        first_index = self.lines_read
        sentences = []
        for direction, indices in group_indices(request.direction for request in requests).items():
            texts = [" ".join(requests[index].text.split()) for index in indices]
            line_indices = [first_index + index for index in indices]
            sentences += create_encoded_sentences(direction, line_indices, texts, *self.encode_lines(texts, direction))
        is_within_limit = self.check_lengths(sentences, len(requests))
        return sorted(
            (sentence for sentence in sentences if is_within_limit[sentence.index - first_index]),
            key=lambda sentence: sentence.index,
        )

    def check_lengths(self, sentences: Sequence[EncodedSentence], line_count: int) -> list[bool]:
        """Advance by `line_count` lines, and return for each whether its `sentences` are within the length limit."""
        first_index, skips_long_lines = self.lines_read, self.engine.batching.skip_invalid_size_inputs_valid_test
        self.lines_read += line_count
        lengths = np.zeros(line_count, int)
        indices = np.array([sentence.index for sentence in sentences], int) - first_index
        np.maximum.at(lengths, indices, np.array([len(sentence.source) for sentence in sentences], int))
        return check_length_limit(
            lengths, self.engine.max_source_length, skips_long_lines, self.input_name, first_index + 1
        ).tolist()

    def generate_hypotheses(
        self, sentences: Sequence[EncodedSentence], requests: Sequence[TranslationRequest], seed_offset: int = 0
    ) -> None:
        """Set the hypotheses of `sentences`. `requests` are the most recently encoded lines, which contain them.

        An empty source gets an empty hypothesis, because a model would hallucinate.
        """
        first_index, needs_attention = self.lines_read - len(requests), self.output_config.needs_attention
        nonempty_sentences, generation_requests, sentence_terms = [], [], []
        for sentence in sentences:
            line = requests[sentence.index - first_index]
            if not sentence.source_subwords:
                tokens = np.array([sentence.direction.target_dictionary.specials.eos])
                sentence.hypotheses = [Hypothesis(tokens, np.zeros(1), 0.0)] * line.search.nbest
                continue
            constraints = sentence.constraints if isinstance(sentence, ConstrainedSentence) else None
            sample_index = sentence.index + seed_offset
            request = GenerationRequest(
                sentence.direction, sentence.source, line.search, sample_index, None, needs_attention, constraints
            )
            nonempty_sentences.append(sentence)
            generation_requests.append(request)
            if line.glossary and (matches := line.glossary.find_terms(sentence.source_text)):
                sentence_terms.append(SentenceTerms(sentence, matches, request, self.get_renderer(sentence.direction)))
        for sentence, hypotheses in zip(nonempty_sentences, self.engine.generate(generation_requests), strict=True):
            sentence.hypotheses = hypotheses
        if sentence_terms:
            self._absent_term_indices.update(item.sentence.index for item in apply_terms(self.engine, sentence_terms))

    def translate(self, requests: Sequence[TranslationRequest]) -> list[EncodedSentence]:
        first_index = self.lines_read
        sentences = [
            add_constraints(sentence, requests[sentence.index - first_index]) for sentence in self.encode(requests)
        ]
        self.generate_hypotheses(sentences, requests)
        return sentences

    def log_warnings(self) -> None:
        for counts in self._token_counts.values():
            counts.warn_if_mostly_unknown(self.input_name)
        for renderer in self._renderers.values():
            renderer.log_warnings("line", first=1)
        if indices := self._absent_term_indices:
            logger.warning(
                f"the translations of {len(indices):,} lines lack a glossary term; the first is line {min(indices) + 1}"
            )
