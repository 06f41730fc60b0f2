"""Target terms as a model can generate them, and restoring the characters that its vocabulary lacks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fairseq.generation.constraints import Phrase
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.renderer import Renderer
from fairseq.tasks.direction import Direction
from fairseq.text.characters import is_unspaced
from fairseq.text.glossary import count_target_term
from fairseq.text.span_restoration import UNKNOWN
from fairseq.text.subwords import WORD_START

# Words that a model is likely to copy. One stands for each term that is mostly outside the vocabulary.
SUBSTITUTES = [f"{letter}{digit}" for letter in "WVKJ" for digit in range(1, 10)]


class Spelling(NamedTuple):
    """A target term, and what stands for it in the model's input and output."""

    term: str
    input_text: str
    output_text: str  # with `UNKNOWN` for each <unk>
    phrase: Phrase

    def count_uses(self, translation: str) -> int:
        """The term itself can occur even if it has unknown characters, as "Änderung" does in "Klimaänderung"."""
        return max(count_target_term(text, translation) for text in {self.term, self.output_text})


@dataclass
class RespelledHypothesis(Hypothesis):
    spellings: tuple[Spelling, ...] = ()  # in its text, the `term` of each replaces the `output_text`


class TermRenderer(Renderer):
    """Also restores the terms of a `RespelledHypothesis`."""

    def render_best(self, sentence: EncodedSentence, unknown_text: str | None = None) -> str:
        if not isinstance(hypothesis := sentence.hypotheses[0], RespelledHypothesis):
            return super().render_best(sentence, unknown_text)
        # With attention, a source word would replace the <unk> of a term.
        text = super().render_best(replace(sentence, hypotheses=[replace(hypothesis, attention=None)]), UNKNOWN)
        for spelling in sorted(hypothesis.spellings, key=lambda spelling: -len(spelling.output_text)):
            text = text.replace(spelling.output_text, spelling.term, 1 if spelling.output_text == UNKNOWN else -1)
        return text

    def render_text(self, hypothesis: Hypothesis) -> str:
        """Return the text of `hypothesis`, with `UNKNOWN` for each <unk>, and record no warning."""
        return self.detokenize(self.render_subwords(replace(hypothesis, attention=None), "", UNKNOWN))

    def spell_term(self, term: str, substitutes: Iterator[str]) -> Spelling:
        """A term with a few unknown characters keeps them as <unk>. One with more becomes the next of `substitutes`."""
        spelling = self._create_spelling(term, term)
        is_mostly_unknown = 2 * len(spelling.output_text.replace(UNKNOWN, "")) <= len(term)
        if is_mostly_unknown and (substitute := next(substitutes, None)):
            substitute_spelling = self._create_spelling(term, substitute)
            return spelling if UNKNOWN in substitute_spelling.output_text else substitute_spelling
        return spelling

    def _create_spelling(self, term: str, input_text: str) -> Spelling:
        phrase, dictionary = encode_phrase(input_text, self.direction), self.direction.target_dictionary
        if phrase and is_unspaced(input_text):  # inside a sentence, it does not start a word
            first_subword = dictionary.symbols[phrase[0]].removeprefix(WORD_START)
            phrase = (dictionary.ids.get(first_subword, phrase[0]), *phrase[1:]) if first_subword else phrase[1:]
        output_text = self.render_text(Hypothesis(np.array(phrase, np.int64), np.zeros(len(phrase)), 0.0))
        return Spelling(term, input_text, output_text, phrase)


def encode_phrase(text: str, direction: Direction) -> Phrase:
    """Return the ids of target `text`, without </s>."""
    return tuple(direction.target_dictionary.encode(direction.tokenize([text], is_target=True)).tokens[:-1].tolist())
