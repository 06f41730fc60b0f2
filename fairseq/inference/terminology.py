"""Making translations use a glossary's terms. Only a sentence whose translation lacks a term is translated again.

The second translation reads a source in which the target term replaces the source term. Models mostly copy it, to the
position where the source term's translation belongs, and inflect its context. If the term is still missing, a third
translation has it as a constraint of the search.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain, islice
from typing import NamedTuple

from fairseq.generation.constraints import Constraints
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.engine import Engine, GenerationRequest
from fairseq.inference.term_spelling import SUBSTITUTES, RespelledHypothesis, Spelling, TermRenderer
from fairseq.text.glossary import TermMatch
from fairseq.text.language_codes import get_base_language
from fairseq.utils.grouping import group_indices

_MIN_CONSTRAINED_BEAM = 4  # in a narrower beam, no hypothesis can postpone a term
# A new translation may exceed the length of the first one, or of the source, by this factor.
_MAX_GROWTH = 1.3
_MIN_LENGTH = 30  # in characters. A shorter text is taken to have this length.
_MAX_ALTERNATIVES = 16  # target terms of one source term
_LANGUAGES_WITH_CAPITALIZED_NOUNS = ("de", "lb")


class _Term(NamedTuple):
    """The occurrences in one sentence of the source terms that have the same target terms."""

    matches: list[TermMatch]
    spellings: list[Spelling]  # alternatives, the preferred one first

    def count_uses(self, translation: str) -> int:
        return sum(spelling.count_uses(translation) for spelling in self.spellings)


class TermErrors(NamedTuple):
    """The faults of a translation, the most serious first."""

    absent_count: int  # terms that it does not have at all
    missing_count: int  # occurrences, by which it has fewer than the source
    surplus_count: int


class SentenceTerms:
    """The terms of one sentence, which `request` translates."""

    def __init__(
        self, sentence: EncodedSentence, matches: list[TermMatch], request: GenerationRequest, renderer: TermRenderer
    ) -> None:
        self.sentence, self.request, self.renderer = sentence, request, renderer
        text, language = sentence.source_text, sentence.direction.lang_pair.target
        substitutes = (substitute for substitute in SUBSTITUTES if substitute not in text)
        self.terms: list[_Term] = []
        for targets, indices in group_indices(_list_targets(match, text, language) for match in matches).items():
            spellings = (renderer.spell_term(target, substitutes) for target in targets)
            if usable_spellings := [spelling for spelling in spellings if spelling.output_text]:
                self.terms.append(_Term([matches[index] for index in indices], usable_spellings))

    @property
    def errors(self) -> TermErrors:
        """Those of the current translation."""
        return self._count_errors(self.sentence.hypotheses[0])

    def _count_errors(self, hypothesis: Hypothesis) -> TermErrors:
        translation = self.renderer.render_text(hypothesis)
        counts = [(term.count_uses(translation), len(term.matches)) for term in self.terms]
        return TermErrors(
            sum(actual == 0 for actual, _ in counts),
            sum(max(expected - actual, 0) for actual, expected in counts),
            sum(max(actual - expected, 0) for actual, expected in counts),
        )

    def create_substituted_requests(self, max_source_length: int) -> list[GenerationRequest]:
        """Return a request whose source has the target terms, unless that source would be too long."""
        text, direction = self.sentence.source_text, self.sentence.direction
        translation, replacements = self.renderer.render_text(self.sentence.hypotheses[0]), []
        for term in self.terms:
            spelling = max(term.spellings, key=lambda spelling: spelling.count_uses(translation))
            replacements += [(match.start, match.end, spelling.input_text) for match in term.matches]
        for start, end, target in sorted(replacements, reverse=True):
            text = text[:start] + (target if start else _match_initial_case(target, text)) + text[end:]
        token_ids = direction.source_dictionary.encode(direction.tokenize([text]))
        [source] = direction.framing.frame_source(token_ids).to_arrays()
        return [self._create_request()._replace(source=source)] if len(source) <= max_source_length else []

    def create_constrained_requests(self, max_source_length: int) -> list[GenerationRequest]:
        """Return requests for the original source and for the substituted one, which fail in different sentences."""
        request = self._create_request()
        beam = max(request.search.beam, _MIN_CONSTRAINED_BEAM)
        search = replace(request.search, beam=beam, nbest=beam)
        constraints = Constraints(tuple(tuple(spelling.phrase for spelling in term.spellings) for term in self.terms))
        return [
            variant._replace(search=search, constraints=constraints)
            for variant in (request, *self.create_substituted_requests(max_source_length))
        ]

    def adopt_best(self, hypotheses: Sequence[Hypothesis]) -> None:
        """Replace the translation with the most similar of those `hypotheses` that lack the fewest terms.

        A much longer one is rejected: a model that has no position for a term continues after the sentence's end.
        """
        current = self.sentence.hypotheses[0]
        translation, current_tokens = self.renderer.render_text(current), current.tokens.tolist()
        term_length = sum(len(term.spellings[0].output_text) * len(term.matches) for term in self.terms)
        max_length = _MAX_GROWTH * (max(len(translation), len(self.sentence.source_text), _MIN_LENGTH) + term_length)

        def rank(hypothesis: Hypothesis) -> tuple[TermErrors, float]:
            similarity = SequenceMatcher(None, current_tokens, hypothesis.tokens.tolist(), autojunk=False).ratio()
            return self._count_errors(hypothesis), -similarity

        candidates = [
            hypothesis
            for hypothesis in hypotheses
            if hypothesis.is_truncated <= current.is_truncated
            and len(self.renderer.render_text(hypothesis)) <= max_length
        ]
        best = min(candidates, key=rank, default=current)
        if self._count_errors(best)[:2] < self.errors[:2]:
            self.sentence.hypotheses = [best]

    def restore_spellings(self) -> None:
        """Make `TermRenderer` write the terms that the vocabulary cannot represent."""
        spellings = tuple(
            spelling for term in self.terms for spelling in term.spellings if spelling.output_text != spelling.term
        )
        if spellings:
            self.sentence.hypotheses = [RespelledHypothesis(**vars(self.sentence.hypotheses[0]), spellings=spellings)]

    def _create_request(self) -> GenerationRequest:
        """A term may be outside the shortlist. Every hypothesis is a candidate, unless that would weaken pruning."""
        search = self.request.search
        nbest = search.beam if search.beam_threshold is None else search.nbest
        return self.request._replace(search=replace(search, nbest=nbest, target_pieces=None), needs_attention=False)


def apply_terms(engine: Engine, sentences: Sequence[SentenceTerms]) -> list[SentenceTerms]:
    """Replace the translations that lack terms, and return the sentences in which a term is still absent."""

    def translate_again(
        group: list[SentenceTerms], create_requests: Callable[[SentenceTerms, int], list[GenerationRequest]]
    ) -> None:
        request_lists = [create_requests(item, engine.max_source_length) for item in group]
        results = iter(engine.generate(list(chain.from_iterable(request_lists))))
        for item, requests in zip(group, request_lists, strict=True):
            item.adopt_best(list(chain.from_iterable(islice(results, len(requests)))))

    incomplete = [item for item in sentences if item.errors.missing_count]
    translate_again(incomplete, SentenceTerms.create_substituted_requests)
    if not engine.task.architecture.decodes_in_parallel:
        searched = [item for item in incomplete if item.errors.absent_count and not item.request.search.sampling]
        translate_again(searched, SentenceTerms.create_constrained_requests)
    aligned = [item.sentence for item in incomplete if item.request.needs_attention]
    for direction, indices in group_indices(sentence.direction for sentence in aligned).items():
        engine.add_attention(direction, [(aligned[index].source, aligned[index].hypotheses[0]) for index in indices])
    for item in sentences:
        item.restore_spellings()
    return [item for item in incomplete if item.errors.absent_count]


def _list_targets(match: TermMatch, text: str, language: str) -> tuple[str, ...]:
    """If the glossary capitalizes a source term and `text` does not, the target's capital is insignificant too."""
    targets = []
    for source, target in match.entries[:_MAX_ALTERNATIVES]:
        is_capitalized = source[0].isupper() and text[match.start].islower() and target[1:] == target[1:].lower()
        is_lowered = is_capitalized and get_base_language(language) not in _LANGUAGES_WITH_CAPITALIZED_NOUNS
        targets.append(target.lower() if is_lowered else target)
    return tuple(dict.fromkeys(targets))


def _match_initial_case(term: str, text: str) -> str:
    return term[0].upper() + term[1:] if text[0].isupper() and term.islower() else term
