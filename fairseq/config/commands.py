"""One frozen config for each command, built once from the command line or from the Python API's keywords."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fairseq.config.adapters import AdapterConfig, DomainConfig
from fairseq.config.checkpoints import (
    AveragingConfig,
    ExportSelectionConfig,
    PathArgumentConfig,
    RestoreConfig,
    SaveConfig,
)
from fairseq.config.criterion import CriterionConfig, MaskedLossConfig
from fairseq.config.data import BatchConfig, DirectionConfig, TextConfig
from fairseq.config.device import DeviceConfig, QuantizedParentConfig, SpeedConfig
from fairseq.config.distributed import ClusterConfig, WorkerConfig
from fairseq.config.documents import DocumentConfig
from fairseq.config.evaluation import EvaluationDataConfig, ScoreFilesConfig, ScoringConfig, SystemsConfig
from fairseq.config.flags import ConfigGroup
from fairseq.config.glossary import GlossaryConfig
from fairseq.config.inference import (
    InputConfig,
    OutputConfig,
    OutputFileConfig,
    SearchConfig,
    SentenceSplittingConfig,
    SubsetConfig,
)
from fairseq.config.markup import MarkupConfig
from fairseq.config.model import BertNamesConfig, DropoutConfig, ModelConfig, ModelPathConfig
from fairseq.config.optimization import OptimizerConfig, ScheduleConfig
from fairseq.config.output import LoggingConfig, OverwriteConfig
from fairseq.config.preprocessing import CorpusFilesConfig, ModelVocabularyConfig, VocabularyConfig
from fairseq.config.presets import PRESETS
from fairseq.config.task import BERT_TASK, TaskConfig
from fairseq.config.training import (
    BertTrainingConfig,
    EpochConfig,
    MemoryConfig,
    StoppingConfig,
    SyntheticDataConfig,
    ValidationConfig,
    ValidationScheduleConfig,
)
from fairseq.errors import UserError


@dataclass(frozen=True)
class CommandConfig(ConfigGroup):
    # Every flag that was given, including those that the command accepts without effect.
    flag_values: Mapping[str, Any] = field(repr=False)

    @classmethod
    def from_values(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        config = cls(values, **cls._create_parts(values, defaults))
        config.validate()
        return config

    def validate(self) -> None:
        """Raise UserError if a required flag is missing, or if values of different sections contradict one another."""


@dataclass(frozen=True)
class EngineConfig(ConfigGroup):
    """The flags that `Engine.load` reads."""

    model_path: ModelPathConfig
    model: ModelConfig
    batch: BatchConfig
    device: DeviceConfig
    speed: SpeedConfig
    workers: WorkerConfig


@dataclass(frozen=True)
class PreprocessConfig(CommandConfig):
    languages: DirectionConfig
    files: CorpusFilesConfig
    vocabulary: VocabularyConfig
    text: TextConfig
    model_vocabulary: ModelVocabularyConfig
    bert_names: BertNamesConfig
    overwrite: OverwriteConfig
    task: TaskConfig
    logging: LoggingConfig


@dataclass(frozen=True)
class TrainConfig(CommandConfig):
    model: ModelConfig
    adapters: AdapterConfig
    domain: DomainConfig
    restore: RestoreConfig
    batch: BatchConfig
    stopping: StoppingConfig
    device: DeviceConfig
    quantization: QuantizedParentConfig
    dropout: DropoutConfig
    criterion: CriterionConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    epoch: EpochConfig
    save: SaveConfig
    validation_schedule: ValidationScheduleConfig
    validation: ValidationConfig
    scoring: ScoringConfig
    logging: LoggingConfig
    workers: WorkerConfig
    cluster: ClusterConfig
    memory: MemoryConfig
    synthetic_data: SyntheticDataConfig
    bert_training: BertTrainingConfig
    masked_loss: MaskedLossConfig

    @classmethod
    def from_values(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        if values.get("task") == BERT_TASK and values.get("lr_scheduler") != "cosine":
            # AB-Net's commands predate upstream's renaming of --min-lr.
            values = {"stop_min_lr" if name == "min_lr" else name: value for name, value in values.items()}
        return super().from_values(values, PRESETS[values.get("arch", "transformer")] | dict(defaults or {}))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which `defaults` supplies the flags that are not explicit."""
        return self.from_values(self.flag_values, defaults)

    def validate(self) -> None:
        self.model.data.require_directory()


@dataclass(frozen=True)
class InferenceConfig(CommandConfig):
    """What all commands that load a model for inference have."""

    engine: EngineConfig
    domain: DomainConfig
    logging: LoggingConfig


@dataclass(frozen=True)
class GenerateConfig(InferenceConfig):
    subset: SubsetConfig
    search: SearchConfig
    output: OutputConfig
    scoring: ScoringConfig

    def validate(self) -> None:
        self.engine.model.data.require_directory()


@dataclass(frozen=True)
class InteractiveConfig(InferenceConfig):
    input: InputConfig
    search: SearchConfig
    output: OutputConfig

    def validate(self) -> None:
        languages = self.engine.model.languages
        if self.input.mixed_directions and (languages.source_lang or languages.target_lang):
            raise UserError("-s and -t do not go with --mixed-directions, where each line names its direction")


@dataclass(frozen=True)
class TranslateConfig(InteractiveConfig):
    output_file: OutputFileConfig
    markup: MarkupConfig
    glossary: GlossaryConfig
    document: DocumentConfig
    sentence_splitting: SentenceSplittingConfig


@dataclass(frozen=True)
class ValidateConfig(InferenceConfig):
    validation: ValidationConfig
    criterion: CriterionConfig
    masked_loss: MaskedLossConfig
    scoring: ScoringConfig

    def validate(self) -> None:
        self.engine.model.data.require_directory()
        if len(self.engine.model_path.list_paths()) > 1:
            raise UserError(
                "fairseq-validate takes one checkpoint; for an ensemble, use fairseq-generate --score-reference"
            )


@dataclass(frozen=True)
class EvaluateConfig(InferenceConfig):
    systems: SystemsConfig
    test_sets: EvaluationDataConfig
    search: SearchConfig
    scoring: ScoringConfig
    output: OutputConfig
    sentence_splitting: SentenceSplittingConfig


@dataclass(frozen=True)
class ScoreConfig(CommandConfig):
    files: ScoreFilesConfig
    scoring: ScoringConfig

    def validate(self) -> None:
        if not self.files.ref:
            raise UserError("name the references with --ref")


@dataclass(frozen=True)
class InfoConfig(CommandConfig):
    checkpoint: PathArgumentConfig
    model: ModelConfig

    def validate(self) -> None:
        if not self.checkpoint.path:
            raise UserError("name the checkpoint")


@dataclass(frozen=True)
class ExportConfig(InfoConfig):
    selection: ExportSelectionConfig
    overwrite: OverwriteConfig


@dataclass(frozen=True)
class AverageCheckpointsConfig(CommandConfig):
    averaging: AveragingConfig
    overwrite: OverwriteConfig
