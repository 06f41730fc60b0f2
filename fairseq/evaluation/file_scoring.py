"""Scoring a file of translations."""

import logging
from dataclasses import replace
from itertools import batched

from fairseq.config.evaluation import ScoreFilesConfig, ScoringConfig
from fairseq.errors import UserError
from fairseq.evaluation.metrics import NormalizationCheck, Scorer
from fairseq.results import ScoreResult
from fairseq.text.subwords import detect_subword_style
from fairseq.utils.text_files import decode_lines, open_input, read_lines, require_aligned

logger = logging.getLogger(__name__)


def score_files(files: ScoreFilesConfig, config: ScoringConfig) -> ScoreResult:
    references = [list(read_lines(path)) for path in files.ref]
    stream, name = open_input(files.sys)
    with stream:
        hypotheses = list(decode_lines(stream, name))
    for path, lines in zip(files.ref, references, strict=True):
        require_aligned(name, len(hypotheses), path, len(lines))
    if not hypotheses:
        raise UserError(f"{files.ref[0]} is empty")
    normalization = NormalizationCheck()
    for text_name, lines in {name: hypotheses, **dict(zip(map(str, files.ref), references, strict=True))}.items():
        normalization.add(text_name, lines)
        if style := next(filter(None, map(detect_subword_style, lines)), None):
            logger.warning(f"{text_name} contains {style} subwords, so the score counts subwords and not words")
    normalization.warn_if_mixed()
    scorer = Scorer(
        replace(config, sacrebleu=config.sacrebleu or files.sentence_bleu), files.target_lang, None, files.order
    )
    for chunk in zip(*(batched(lines, 10_000) for lines in (hypotheses, *references)), strict=True):
        scorer.add(*chunk)
    result = scorer.create_result()
    if not files.sentence_bleu:
        return result
    sentence_scores = tuple(scorer.score_sentences(hypotheses, *references))
    return replace(result, signature=scorer.get_signature(), sentence_scores=sentence_scores)
