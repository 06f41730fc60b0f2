"""The flags of fairseq-adapt."""

from dataclasses import dataclass
from pathlib import Path

from fairseq.config.checkpoint_paths import locate_checkpoint
from fairseq.config.command import Command
from fairseq.config.commands import CommandConfig
from fairseq.config.data import DirectionConfig
from fairseq.config.device import DeviceConfig
from fairseq.config.flags import ConfigSection, flag, format_flag
from fairseq.config.output import LoggingConfig, OverwriteConfig
from fairseq.config.preprocessing import CorpusFilesConfig
from fairseq.config.training import MemoryConfig
from fairseq.errors import UserError, format_list


@dataclass(frozen=True)
class AdaptPathsConfig(ConfigSection):
    """Model and output"""

    model: str = flag("", "the parent: a hub name, a directory or a checkpoint", parse=locate_checkpoint)
    output: Path | None = flag(None, "the directory for adapter.safetensors and report.html", aliases=["-o"])


@dataclass(frozen=True)
class AdaptTrainingConfig(ConfigSection):
    """Training (the defaults depend on the corpus size and on the model)"""

    max_epoch: int | None = flag(None, "finish within this many epochs, even if the loss still improves", at_least=1)
    stop_time_hours: float | None = flag(None, "finish within about this many hours of training", at_least=1e-9)
    min_improvement: float | None = flag(
        None, "end when the validation loss falls by less than this fraction per epoch", at_least=0, at_most=1
    )
    lora_rank: int | None = flag(None, "the adapter's rank", at_least=1, at_most=1024)
    lr: float | None = flag(None, "the peak learning rate", at_least=1e-12)
    batch_size: int | None = flag(None, "sentence pairs in an update", at_least=1)
    dropout: float | None = flag(None, "on embeddings and each block's output", at_least=0, at_most=0.99)


@dataclass(frozen=True)
class AdaptConfig(CommandConfig):
    paths: AdaptPathsConfig
    corpus: CorpusFilesConfig
    languages: DirectionConfig
    training: AdaptTrainingConfig
    overwrite: OverwriteConfig
    device: DeviceConfig
    memory: MemoryConfig
    logging: LoggingConfig

    def validate(self) -> None:
        required_names = "model", "corpus", "source_lang", "target_lang", "output"
        if missing_flags := [format_flag(name) for name in required_names if not self.flag_values.get(name)]:
            raise UserError(f"these flags are required: {format_list(missing_flags)}")


ADAPT = Command(
    "fairseq-adapt",
    "Adapt a model to a translation memory: clean and split it, train a LoRA adapter until it stops improving, and "
    "write the adapter and a report that compares the model with and without it. Run it again to continue.",
    AdaptConfig,
    [AdaptPathsConfig, CorpusFilesConfig, DirectionConfig, AdaptTrainingConfig, OverwriteConfig],
    refused_flags={
        "lang_pairs": "name one direction with -s and -t",
        **dict.fromkeys(("trainpref", "validpref", "testpref"), "the sets are split off --corpus"),
        **dict.fromkeys(("destdir", "only_source", "dict_only"), "use fairseq-preprocess"),
        **dict.fromkeys(("log_format", "log_interval", "tensorboard_logdir", "wandb_project"), "use fairseq-train"),
    },
)
