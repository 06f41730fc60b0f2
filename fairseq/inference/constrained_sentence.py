"""A line of fairseq-interactive's input with the phrases of --constraints."""

from dataclasses import dataclass

from fairseq.generation.constraints import Constraints
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.term_spelling import encode_phrase
from fairseq.inference.translation_requests import TranslationRequest


@dataclass(kw_only=True)
class ConstrainedSentence(EncodedSentence):
    constraints: Constraints


def add_constraints(sentence: EncodedSentence, request: TranslationRequest) -> EncodedSentence:
    """Return `sentence` with the phrases of its `request`, except the empty ones."""
    encoded_phrases = (encode_phrase(phrase, sentence.direction) for phrase in request.phrases)
    if not (phrases := tuple((phrase,) for phrase in encoded_phrases if phrase)):
        return sentence
    return ConstrainedSentence(**vars(sentence), constraints=Constraints(phrases, request.orders_phrases))
