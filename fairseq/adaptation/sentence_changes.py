"""How an adapter changed the translation of each test sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

import regex
from sacrebleu.metrics import CHRF

from fairseq.adaptation.record import AdaptationRecord
from fairseq.text.characters import UNSPACED_SCRIPTS

# A word with its joiners, or one grapheme. Markup inside a word would break the shaping of Arabic script.
_TOKEN = regex.compile(rf"(?:(?![{UNSPACED_SCRIPTS}])[\w\u200c\u200d])+|\X")


class TextSpan(NamedTuple):
    text: str
    is_changed: bool


@dataclass(frozen=True)
class SentenceChange:
    source: str
    reference: str
    before: str
    after: str
    chrf_before: float
    chrf_after: float

    @property
    def gain(self) -> float:
        return self.chrf_after - self.chrf_before

    def compute_diff(self) -> tuple[list[TextSpan], list[TextSpan]]:
        """Split `before` and `after` into the spans that they share and those that differ."""
        old_tokens, new_tokens = _TOKEN.findall(self.before), _TOKEN.findall(self.after)
        operations = SequenceMatcher(str.isspace, old_tokens, new_tokens, autojunk=False).get_opcodes()
        return (
            _join_spans(old_tokens, [(tag, start, stop) for tag, start, stop, _, _ in operations]),
            _join_spans(new_tokens, [(tag, start, stop) for tag, _, _, start, stop in operations]),
        )


def list_sentence_changes(record: AdaptationRecord) -> list[SentenceChange]:
    """Return the sentences whose translation changed, from the largest gain in chrF to the largest loss."""
    metric, changes = CHRF(), []
    rows = zip(record.sources, record.references, record.before.translations, record.after.translations, strict=True)
    for source, reference, before, after in rows:
        if before != after:
            scores = (metric.sentence_score(text, [reference]).score for text in (before, after))
            changes.append(SentenceChange(source, reference, before, after, *scores))
    return sorted(changes, key=lambda change: -change.gain)


def _join_spans(tokens: Sequence[str], ranges: Sequence[tuple[str, int, int]]) -> list[TextSpan]:
    return [TextSpan("".join(tokens[start:stop]), tag != "equal") for tag, start, stop in ranges if stop > start]
