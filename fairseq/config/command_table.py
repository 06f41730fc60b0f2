"""The table of commands: each one's config, help text, and rules for flags that it ignores or refuses."""

from typing import Any

from fairseq.config.adaptation import ADAPT
from fairseq.config.adapters import AdapterConfig, AdapterFilesConfig, DomainConfig
from fairseq.config.checkpoints import (
    AveragingConfig,
    ExportSelectionConfig,
    PathArgumentConfig,
    RestoreConfig,
    SaveConfig,
)
from fairseq.config.command import Command
from fairseq.config.commands import (
    AverageCheckpointsConfig,
    EvaluateConfig,
    ExportConfig,
    GenerateConfig,
    InfoConfig,
    InteractiveConfig,
    PreprocessConfig,
    ScoreConfig,
    TrainConfig,
    TranslateConfig,
    ValidateConfig,
)
from fairseq.config.criterion import CriterionConfig, MaskedLossConfig
from fairseq.config.data import BatchConfig, DataConfig, DirectionConfig, TextConfig
from fairseq.config.device import DeviceConfig
from fairseq.config.distributed import ClusterConfig
from fairseq.config.documents import DocumentConfig
from fairseq.config.evaluation import EvaluationDataConfig, ScoreFilesConfig, ScoringConfig, SystemsConfig
from fairseq.config.flags import get_flag_fields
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
from fairseq.config.model import ArchitectureConfig, BertNamesConfig, ModelPathConfig, PluginConfig
from fairseq.config.optimization import OptimizerConfig, ScheduleConfig
from fairseq.config.output import OverwriteConfig
from fairseq.config.preprocessing import CorpusFilesConfig, ModelVocabularyConfig, VocabularyConfig
from fairseq.config.requirements import Requirement, require_any, require_none
from fairseq.config.server import SERVE
from fairseq.config.task import TaskConfig
from fairseq.config.training import (
    EpochConfig,
    MemoryConfig,
    StoppingConfig,
    ValidationConfig,
    ValidationScheduleConfig,
)

_TRAINING_ONLY = [
    EpochConfig,
    OptimizerConfig,
    ScheduleConfig,
    StoppingConfig,
    RestoreConfig,
    SaveConfig,
    ValidationScheduleConfig,
    ClusterConfig,
    MemoryConfig,
]
_NOT_FOR_TRANSLATING = [*_TRAINING_ONLY, CriterionConfig, MaskedLossConfig, ValidationConfig]

_UNUSED_IN_INFERENCE = ["required_batch_size_multiple", "log_interval", "tensorboard_logdir", "wandb_project"]
_UNUSED_WITHOUT_PROGRESS_BAR = [*_UNUSED_IN_INFERENCE, "log_format", "no_progress_bar"]
_GENERATE_ONLY = dict.fromkeys(
    ("num_shards", "shard_id", "prefix_size", "score_reference", "results_path"), "use fairseq-generate"
)
_MULTILINE_OUTPUT = dict.fromkeys(
    ("nbest", "print_alignment", "retain_iter_history"), "it needs several lines of output; use fairseq-interactive"
)
_REFUSED_IN_VALIDATION = _GENERATE_ONLY | {
    "print_alignment": "use fairseq-generate",
    "replace_unk": "use fairseq-generate",
    "remove_bpe": "use --eval-bleu-remove-bpe",
}
_VALIDATION_REQUIREMENTS = [
    Requirement(
        "scoring",
        "chrf is not supported in validation, which computes BLEU with --eval-bleu; use fairseq-evaluate for chrF",
        lambda values: values.get("scoring") != "chrf",
    ),
    require_any("scoring sacrebleu sacrebleu_tokenizer sacrebleu_lowercase", "eval_bleu"),
    require_none("sacrebleu_tokenizer", "eval_tokenized_bleu"),
]
_DIRECTION_REMEDY = {"eval_lang_pairs": "name the direction with -s and -t"}

PREPROCESS = Command(
    "fairseq-preprocess",
    "Build a data-bin: from translation memories (--corpus), from raw text for any number of pairs (--lang-pairs), or "
    "from tokenized text for one (-s, -t).",
    PreprocessConfig,
    [DirectionConfig, CorpusFilesConfig, VocabularyConfig, TextConfig, ModelVocabularyConfig, BertNamesConfig],
    unused_sections=[DeviceConfig, CriterionConfig, OptimizerConfig, ScheduleConfig, ScoringConfig, PluginConfig],
    unused_flags=["log_format", "no_progress_bar", "log_interval", "tensorboard_logdir", "wandb_project"],
    refused_flags=dict.fromkeys(get_flag_fields(TaskConfig).keys() - {"task"}, "give it to fairseq-train"),
    requirements=[require_any("bpe", "sentencepiece_model", "bpe_codes", "lang_pairs", "corpus")],
)
TRAIN = Command(
    "fairseq-train",
    "Train a translation model, or with --finetune, adapters for a frozen one. Run it again to continue.",
    TrainConfig,
    [
        DataConfig,
        DirectionConfig,
        TaskConfig,
        AdapterConfig,
        AdapterFilesConfig,
        DomainConfig,
        RestoreConfig,
        BatchConfig,
        StoppingConfig,
        DeviceConfig,
    ],
    unused_sections=[SubsetConfig, OutputConfig],
    refused_flags=_REFUSED_IN_VALIDATION,
    requirements=[*_VALIDATION_REQUIREMENTS, require_any("int8", "finetune")],
)
GENERATE = Command(
    "fairseq-generate",
    "Translate a split of a data-bin, and score it against its references.",
    GenerateConfig,
    [DataConfig, ModelPathConfig, DirectionConfig, SubsetConfig, SearchConfig, OutputConfig, ScoringConfig],
    unused_sections=_NOT_FOR_TRANSLATING,
    unused_flags=_UNUSED_IN_INFERENCE,
    refused_flags=_DIRECTION_REMEDY,
)
INTERACTIVE = Command(
    "fairseq-interactive",
    "Translate a stream of text, and print S-, W-, H-, D- and P- lines. fairseq-translate prints plain text instead.",
    InteractiveConfig,
    [DataConfig, ModelPathConfig, DirectionConfig, InputConfig, TextConfig, SearchConfig, OutputConfig],
    unused_sections=[*_NOT_FOR_TRANSLATING, SubsetConfig, ScoringConfig],
    unused_flags=_UNUSED_WITHOUT_PROGRESS_BAR,
    refused_flags=_GENERATE_ONLY | _DIRECTION_REMEDY,
)
TRANSLATE = Command(
    "fairseq-translate",
    "Translate plain text, with one output line for each input line, or an HTML, XLIFF, PO or SRT document. Our "
    "checkpoints need no other file. One of upstream's needs its dictionaries, in `data` or in its own directory, and "
    "its subword model.",
    TranslateConfig,
    [
        DataConfig,
        ModelPathConfig,
        DirectionConfig,
        InputConfig,
        OutputFileConfig,
        DocumentConfig,
        MarkupConfig,
        GlossaryConfig,
        SentenceSplittingConfig,
        SearchConfig,
        TextConfig,
    ],
    unused_flags=_UNUSED_WITHOUT_PROGRESS_BAR,
    refused_flags=_MULTILINE_OUTPUT | {"constraints": "use --glossary, or fairseq-interactive"},
)
SCORE = Command(
    "fairseq-score", "Score translations against references.", ScoreConfig, [ScoreFilesConfig, ScoringConfig]
)
VALIDATE = Command(
    "fairseq-validate",
    "Measure a checkpoint's loss, by default with the criterion that it was trained with.",
    ValidateConfig,
    [DataConfig, ModelPathConfig, DirectionConfig, ValidationConfig, CriterionConfig],
    unused_sections=[*_TRAINING_ONLY, SubsetConfig, OutputConfig],
    unused_flags=[
        "required_batch_size_multiple",
        "log_interval",
        "no_progress_bar",
        "distributed_world_size",
        "source_noise",
    ],
    refused_flags=_REFUSED_IN_VALIDATION,
    requirements=_VALIDATION_REQUIREMENTS,
)
EVALUATE = Command(
    "fairseq-evaluate",
    "Translate every direction with one system or several. Print BLEU, chrF, the brevity penalty and the share of "
    "lines in the wrong language, with paired significance tests.",
    EvaluateConfig,
    [DataConfig, ModelPathConfig, SystemsConfig, EvaluationDataConfig, DirectionConfig],
    unused_flags=[*_UNUSED_WITHOUT_PROGRESS_BAR, "scoring", "sacrebleu"],  # it always prints BLEU and chrF
    refused_flags=_MULTILINE_OUTPUT,
    requirements=[require_none("gen_subset", "testpref")],
)
INFO = Command(
    "fairseq-adapters info",
    "Print the languages, directions and adapters of a checkpoint or an adapter file.",
    InfoConfig,
    [PathArgumentConfig, AdapterFilesConfig],
    omitted_sections=[DataConfig, TextConfig, ArchitectureConfig],
    unused_flags=["fixed_dictionary", "source_dict", "target_dict"],
)
EXPORT = Command(
    "fairseq-adapters export",
    "Write a checkpoint's adapters as a .safetensors file for --adapters. With any other suffix, write the whole model "
    "as one file for inference. For that, a checkpoint of upstream's needs --data and its subword model. "
    "--format writes a directory for peft, transformers or CTranslate2 instead.",
    ExportConfig,
    [PathArgumentConfig, ExportSelectionConfig, OverwriteConfig, AdapterFilesConfig],
    omitted_sections=[ArchitectureConfig],
)
AVERAGE_CHECKPOINTS = Command(
    "fairseq-average-checkpoints",
    "Write a checkpoint with the mean of other checkpoints' weights.",
    AverageCheckpointsConfig,
    [AveragingConfig, OverwriteConfig],
)

# By the name of each command's function.
COMMANDS: dict[str, Command[Any]] = {
    "preprocess": PREPROCESS,
    "train": TRAIN,
    "generate": GENERATE,
    "interactive": INTERACTIVE,
    "translate": TRANSLATE,
    "score": SCORE,
    "validate": VALIDATE,
    "evaluate": EVALUATE,
    "info": INFO,
    "export": EXPORT,
    "average_checkpoints": AVERAGE_CHECKPOINTS,
    "adapt": ADAPT,
    "serve": SERVE,
}
