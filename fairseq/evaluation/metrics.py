"""Corpus scores. sacrebleu computes all of them, upstream's BLEU4 line included."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF

from fairseq.config.evaluation import ScoringConfig
from fairseq.errors import UserError, format_list
from fairseq.results import ScoreResult, SentenceScore
from fairseq.text.characters import UNSPACED_SCRIPTS
from fairseq.text.pipeline import TextPipeline, get_primary_code

logger = logging.getLogger(__name__)

# sacrebleu's own choice for Japanese needs MeCab, which is not a dependency.
_TOKENIZER_BY_LANGUAGE = {"zh": "zh", "zho": "zh", "cmn": "zh", "ja": "char", "jpn": "char"}
_SCRIPT_SAMPLE_LINES = 1000
# The maximum mean word length in text that was segmented into words.
_MAX_MEAN_HAN_WORD_LENGTH, _MAX_MEAN_WORD_LENGTH = 4, 10


class Scorer:
    """Accumulates a metric's sufficient statistics over chunks of a corpus."""

    def __init__(self, config: ScoringConfig, language: str, pipeline: TextPipeline | None, order: int = 4) -> None:
        """With a `pipeline` the lines are detokenized text. Without one, BLEU4 splits them at spaces."""
        lowercase = config.sacrebleu_lowercase or (pipeline is not None and pipeline.lowercases(language))
        self.kind = "sacrebleu" if config.sacrebleu and config.scoring == "bleu" else config.scoring
        self._statistics: np.ndarray | None = None
        self._is_tokenized = self.kind == "bleu" and not pipeline
        self._selects_tokenizer_by_script = False
        if self.kind == "chrf":
            self.metric: Any = CHRF(lowercase=lowercase)
            return
        smoothing = "none" if self.kind == "bleu" else "exp"
        self._create_bleu = partial(BLEU, lowercase, True, smooth_method=smoothing, max_ngram_order=order)
        tokenizer = _get_explicit_tokenizer(config, language)
        if not (tokenizer or self._is_tokenized):
            tokenizer = _TOKENIZER_BY_LANGUAGE.get(get_primary_code(language))
        self._selects_tokenizer_by_script = tokenizer is None
        try:
            self.metric = self._create_bleu(tokenize=tokenizer or ("none" if self._is_tokenized else "13a"))
        except (ImportError, RuntimeError) as error:
            raise UserError(f"sacrebleu's {tokenizer} tokenizer cannot run: {' '.join(str(error).split())}") from None

    def _choose_tokenizer(self, references: Sequence[str]) -> None:
        """Select the tokenizer by the script of the first `references`, unless a flag or the language selected it."""
        if self._selects_tokenizer_by_script and (tokenizer := _find_script_tokenizer(references, self._is_tokenized)):
            self.metric = self._create_bleu(tokenize=tokenizer)
        self._selects_tokenizer_by_script = False

    def add(self, hypotheses: Sequence[str], *references: Sequence[str]) -> None:
        """Each of `references` has one line for each hypothesis."""
        if hypotheses:
            self._choose_tokenizer(references[0])
            statistics = np.sum(self.metric._extract_corpus_statistics(hypotheses, references), 0)
            self._statistics = statistics if self._statistics is None else self._statistics + statistics

    def clear(self) -> None:
        self._statistics = None

    def score_sentences(self, hypotheses: Sequence[str], *references: Sequence[str]) -> list[SentenceScore]:
        """Return sacrebleu's sentence-level scores, which omit n-gram orders longer than the line."""
        self._choose_tokenizer(references[0])
        self.metric.effective_order = True
        rows = zip(hypotheses, *references, strict=True)
        scores = [self.metric.sentence_score(hypothesis, alternatives) for hypothesis, *alternatives in rows]
        return [SentenceScore(score.score, str(score)) for score in scores]

    @property
    def is_empty(self) -> bool:
        return self._statistics is None

    def compute_score(self) -> Any:
        """Return sacrebleu's score object."""
        return self.metric._compute_score_from_stats(np.asarray(self._statistics).tolist())

    def create_result(self) -> ScoreResult:
        return ScoreResult(self.compute_score().score, self.format_summary(), self.get_signature())

    def get_signature(self) -> str:
        order = getattr(self.metric, "max_ngram_order", 4)  # sacrebleu's signature omits it
        name = "chrF2" if self.kind == "chrf" else "BLEU" if order == 4 else f"BLEU{order}"
        return f"{name}|{self.metric.get_signature()}"

    def format_summary(self) -> str:
        score = self.compute_score()
        if self.kind != "bleu":
            return str(score)
        precisions = "/".join(f"{precision:.1f}" for precision in score.precisions)
        return (
            f"BLEU{len(score.precisions)} = {score.score:.2f}, {precisions} "
            f"(BP={score.bp:.3f}, ratio={score.ratio:.3f}, syslen={score.sys_len}, reflen={score.ref_len})"
        )


class NormalizationCheck:
    """Counts the lines that are not in NFC. sacrebleu compares code points, so they cannot match composed text."""

    def __init__(self) -> None:
        self._line_counts: Counter[str] = Counter()  # by the name of the text
        self._is_all_decomposed = True

    def add(self, name: str, lines: Sequence[str]) -> None:
        self._line_counts[name] += sum(not unicodedata.is_normalized("NFC", line) for line in lines)
        self._is_all_decomposed &= all(unicodedata.is_normalized("NFD", line) for line in lines)

    def warn_if_mixed(self) -> None:
        if self._is_all_decomposed and all(self._line_counts.values()):
            return
        for name, line_count in (+self._line_counts).items():
            logger.warning(
                f"{name}: {line_count:,} lines are not in Unicode's composed form (NFC), as in an NFD file, and their "
                "words do not match the same words in NFC. The score is sacrebleu's for the unnormalized text; "
                "to compare equal forms, convert the file with `uconv -x any-nfc` or Python's unicodedata.normalize"
            )


def _find_script_tokenizer(references: Sequence[str], is_tokenized: bool) -> str | None:
    """Return sacrebleu's tokenizer for a script without spaces between words, if `references` are in one.

    With `is_tokenized`, text that was already segmented into words needs none.
    """
    text = " ".join(references[:: max(len(references) // _SCRIPT_SAMPLE_LINES, 1)])

    def count_characters(character_class: str) -> int:
        return sum(map(len, regex.findall(f"[{character_class}]+", text)))

    unspaced_count = count_characters(UNSPACED_SCRIPTS)
    if 4 * unspaced_count <= count_characters(r"\p{L}\p{M}"):  # names in Latin letters may outnumber them
        return None
    han_count, kana_count = count_characters(r"\p{Han}"), count_characters(r"\p{Hiragana}\p{Katakana}")
    max_length = _MAX_MEAN_HAN_WORD_LENGTH if 2 * (han_count + kana_count) > unspaced_count else _MAX_MEAN_WORD_LENGTH
    if is_tokenized and unspaced_count <= max_length * len(regex.findall(rf"[{UNSPACED_SCRIPTS}]\S*", text)):
        return None
    return "zh" if han_count > 0.9 * unspaced_count else "char"


def _get_explicit_tokenizer(config: ScoringConfig, language: str) -> str | None:
    tokenizer_by_language = {
        code: name for code, _, name in (entry.rpartition("=") for entry in config.sacrebleu_tokenizer)
    }
    for name in tokenizer_by_language.values():
        if name not in BLEU.TOKENIZERS:
            raise UserError(f"--sacrebleu-tokenizer {name} is unknown; choose from {format_list(BLEU.TOKENIZERS)}")
    return (
        tokenizer_by_language.get(language)
        or tokenizer_by_language.get(get_primary_code(language))
        or tokenizer_by_language.get("")
    )
