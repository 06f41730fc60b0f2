"""What the functions of `fairseq.api` return. A direction is a string such as "de-en"."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CorpusSummary:
    """How `corpus` was cleaned and split."""

    source_lang: str  # the data-bin's code: with `pretrained`, the model's
    target_lang: str
    split_sizes: dict[str, int]  # pairs, by "train", "valid" and "test"; a held-out set of a tiny corpus may have 0
    rejection_counts: dict[str, int]  # by reason, as in "duplicate"; every reason is present
    rejected_path: Path  # a TSV file with the columns reason, file, line, source and target
    held_out_paths: dict[str, tuple[Path, Path]]  # the source and target text of "valid" and "test", unless empty


@dataclass(frozen=True)
class PreprocessResult:
    directory: Path
    dictionary_sizes: dict[str, int]  # by language
    file_names: tuple[str, ...]  # of the binarized files that were written, as in "train.de-en.de"
    corpus: CorpusSummary | None = None  # with `corpus`


@dataclass(frozen=True)
class TrainResult:
    best_checkpoint: Path | None  # None if there is no such file, as with disable_validation or no_save
    last_checkpoint: Path | None
    metric: str  # the value of best_checkpoint_metric
    best_score: float | None
    baseline_score: float | None  # that of the weights from which the run started, unless they were random
    num_updates: int
    completed_epochs: int
    stop_reason: str


@dataclass(frozen=True)
class SentenceScore:
    score: float
    summary: str


@dataclass(frozen=True)
class ScoreResult:
    score: float  # corpus BLEU or chrF
    summary: str  # the line that the command prints
    signature: str  # sacrebleu's
    sentence_scores: tuple[SentenceScore, ...] = ()  # with sentence_bleu


@dataclass(frozen=True)
class TextHypothesis:
    text: str  # detokenized, as in a D- line
    score: float  # the length-normalized log-probability, in nats
    token_scores: tuple[float, ...]


@dataclass(frozen=True)
class SentenceResult:
    index: int  # of the input line, from 0
    source: str
    reference: str | None
    hypotheses: tuple[TextHypothesis, ...]  # best first

    @property
    def text(self) -> str:
        return self.hypotheses[0].text


@dataclass(frozen=True)
class GenerateResult:
    sentences: list[SentenceResult]
    score: ScoreResult | None  # None without references


@dataclass(frozen=True, slots=True)
class TranslationResult:
    text: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ValidateResult:
    metrics: dict[str, dict[str, float]]  # by subset, and then by log key, as in "loss" or "de-en:bleu"


@dataclass(frozen=True)
class SystemResult:
    """One system's result on one direction."""

    translations: list[str]
    bleu: float
    chrf: float
    brevity_penalty: float
    wrong_language: float | None  # a percentage of the lines; None if the language cannot be identified
    p_values: dict[str, dict[str, float]]  # by baseline, and then by "bleu" or "chrf"


@dataclass(frozen=True)
class EvaluateResult:
    systems: dict[str, dict[str, SystemResult]]  # by system name, and then by direction
    report: dict[str, Any]  # the content of results.json
    tables: str  # the content of tables.md


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    kind: str  # language, pair, family or domain
    members: tuple[str, ...]  # a family's languages
    has_vocabulary: bool  # whether it adds a language to the parent
    parameter_count: int
    layers: dict[str, tuple[int, ...]]  # by "encoder" and "decoder"
    base_adapters: tuple[str, ...]  # those that were frozen and active during its training
    is_outdated: bool  # whether a later run changed those
    plugin_types: tuple[str, ...] = ()  # its types that need --user-dir; each stack may have another
    lora_alphas: tuple[float, ...] = ()  # those that differ from the rank


@dataclass(frozen=True)
class AdapterFileInfo:
    parent_fingerprint: str
    trained_directions: tuple[str, ...]
    adapters: tuple[AdapterInfo, ...]


@dataclass(frozen=True)
class ModelInfo(AdapterFileInfo):
    architecture: str
    task: str
    parameter_count: int
    subword_model: str | None
    source_languages: tuple[str, ...]  # empty if the model accepts any
    target_languages: tuple[str, ...]
    unseen_directions: tuple[str, ...]


@dataclass(frozen=True)
class ExportResult:
    path: Path
    adapter_names: tuple[str, ...]


@dataclass(frozen=True)
class AverageResult:
    path: Path
    inputs: tuple[Path, ...]
