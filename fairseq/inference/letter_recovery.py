"""Finding the letter that a generated <unk> stands for, as `Ä` in T5's `<unk>nderung`.

Each candidate is written in a spelling that the vocabulary has, and the model's score selects among them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.engine import Engine
from fairseq.inference.segments import Segment
from fairseq.inference.term_spelling import TermRenderer
from fairseq.text.missing_letters import MissingLetter, select_candidates
from fairseq.text.span_restoration import UNKNOWN, find_incomplete_words, is_copied_word

_MAX_WORD_COUNT = 8  # for each sentence; it bounds the cost of a degenerate hypothesis
_TOKEN_PENALTY = 2.0  # in nats; a real word has fewer subwords than a misspelling


class _Candidate(NamedTuple):
    segment: Segment
    sentence: EncodedSentence
    word: str  # with `UNKNOWN`
    spelling: str
    approximation: str  # of the translation, up to the end of the next word


def recover_letters(
    engine: Engine, renderer: TermRenderer, segments: Sequence[Segment], letters: list[MissingLetter]
) -> None:
    """Set the `spellings` of `segments`, which have hypotheses in the direction of `renderer`."""
    candidates = [
        candidate
        for segment in segments
        for sentence in segment.clauses
        for text in map(renderer.render_text, sentence.hypotheses)
        for candidate in _list_candidates(segment, sentence, text, letters)
    ]
    if not candidates:
        return
    direction = renderer.direction
    subwords = direction.tokenize([candidate.approximation for candidate in candidates], is_target=True)
    targets = direction.framing.frame_target(direction.target_dictionary.encode(subwords)).to_arrays()
    hypotheses = engine.score(
        direction,
        [candidate.sentence.source for candidate in candidates],
        [target[: engine.max_target_length] for target in targets],
    )
    scores = np.array([hypothesis.token_scores[:-1].sum() for hypothesis in hypotheses])  # without </s>
    scores -= _TOKEN_PENALTY * np.array(list(map(len, targets)))
    for index in np.argsort(-scores, kind="stable"):
        segment, _, word, spelling, _ = candidates[index]
        segment.spellings = {word: spelling} | (segment.spellings or {})


def _list_candidates(
    segment: Segment, sentence: EncodedSentence, text: str, letters: list[MissingLetter]
) -> list[_Candidate]:
    candidates = []
    for match in find_incomplete_words(text)[:_MAX_WORD_COUNT]:
        word, index = match[0], text.index(UNKNOWN, match.start())
        if is_copied_word(word, segment.text, segment.spans):
            continue
        before, after = text[:index].replace(UNKNOWN, ""), " ".join(text[index + 1 :].split(" ", 2)[:2])
        for letter, approximation in select_candidates(letters, text, index):
            context = before + approximation + after.replace(UNKNOWN, "")
            candidates.append(_Candidate(segment, sentence, word, word.replace(UNKNOWN, letter), context))
    return candidates
