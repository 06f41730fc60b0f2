"""Rendering the lower-ranked hypotheses of a search as alternative translations."""

from dataclasses import dataclass

from fairseq.inference.segments import Paragraph
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.results import TranslationResult


@dataclass(frozen=True, slots=True)
class RankedResult(TranslationResult):
    alternatives: tuple[str, ...] = ()  # distinct from one another and from `text`


class RankingTranslator(Translator):
    """For plain text, since tags are placed by the attention of the best hypothesis only."""

    def _create_result(self, request: TranslationRequest, paragraphs: list[Paragraph]) -> RankedResult:
        """Alternative N has the Nth hypothesis of each sentence, or its last one."""
        best = super()._create_result(request, paragraphs)
        sentences = [sentence for item in paragraphs for segment in item.segments for sentence in segment.clauses]
        texts = [best.text]
        for _ in range(request.search.nbest - 1):
            for sentence in sentences:
                sentence.hypotheses = sentence.hypotheses[1:] or sentence.hypotheses
            texts.append(super()._create_result(request, paragraphs).text)
        return RankedResult(best.text, best.warnings, tuple(dict.fromkeys(texts))[1:])
