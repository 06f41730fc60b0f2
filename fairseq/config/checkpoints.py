"""Flags for restoring, saving, averaging and exporting checkpoints."""

from dataclasses import dataclass
from pathlib import Path

from fairseq.config.checkpoint_paths import locate_checkpoint, locate_released_checkpoint
from fairseq.config.flags import ConfigSection, flag, parse_names
from fairseq.config.lang_pair import LangPair, parse_pairs


@dataclass(frozen=True)
class RestoreConfig(ConfigSection):
    """Where to start (by default, from checkpoint_last.pt in --save-dir if there is one)"""

    restore_file: str | None = flag(
        None,
        "continue from this checkpoint, with its counts",
        aliases=["--continue-once"],
        parse=locate_released_checkpoint,
    )
    finetune_from_model: str | None = flag(
        None, "initialize from this checkpoint's weights, and count updates from zero", parse=locate_checkpoint
    )
    continue_with_new_data: bool = flag(False, "continue the run in --save-dir although its training data differs")
    reset_optimizer: bool = flag(False, "reset Adam's moments, the update count and the best score")
    reset_dataloader: bool = flag(False, "start at the first epoch")
    reset_lr_scheduler: bool = flag(False, "follow the schedule from update 0, not from where adapter training began")
    reset_meters: bool = flag(False, "reset the logged sums, the time spent and the best score")


@dataclass(frozen=True)
class SaveConfig(ConfigSection):
    """Checkpoints"""

    save_dir: Path = flag(Path("checkpoints"), "the directory for checkpoints")
    save_interval: int = flag(1, "save after every N epochs", at_least=1)
    save_interval_updates: int = flag(0, "also validate and save after every N updates", at_least=0)
    keep_last_epochs: int = flag(-1, "keep only the last N epoch checkpoints")
    keep_interval_updates: int = flag(-1, "keep only the last N update checkpoints")
    keep_interval_updates_pattern: int = flag(-1, "but keep those at multiples of this update")
    keep_best_checkpoints: int = flag(-1, "keep the N best checkpoints, named by their score")
    no_save: bool = flag(False, "save nothing")
    no_epoch_checkpoints: bool = flag(False, "no checkpoint for each epoch")
    no_last_checkpoints: bool = flag(False, "no checkpoint_last.pt, so the run cannot be resumed")
    no_save_optimizer_state: bool = flag(False, "omit Adam's moments")
    checkpoint_suffix: str = flag("", "added to the name of each checkpoint")
    best_checkpoint_metric: str = flag(
        "loss", "the metric that selects the best: loss, nll_loss, ppl, bleu, or de-en:bleu"
    )
    maximize_best_checkpoint_metric: bool = flag(False, "higher is better (always so for bleu)")

    @property
    def maximizes(self) -> bool:
        return self.maximize_best_checkpoint_metric or self.best_checkpoint_metric.endswith("bleu")


@dataclass(frozen=True)
class AveragingConfig(ConfigSection):
    """Checkpoints"""

    inputs: tuple[Path, ...] = flag((), "checkpoint files, or a directory to choose from", many=True)
    output: Path | None = flag(None, "the file to write")
    num_epoch_checkpoints: int = flag(0, "the directory's last N epoch checkpoints", at_least=0)
    num_update_checkpoints: int = flag(0, "the directory's last N update checkpoints", at_least=0)
    num_best_checkpoints: int = flag(0, "the N best of those that --keep-best-checkpoints kept", at_least=0)
    checkpoint_upper_bound: int | None = flag(None, "none after this epoch or update")


@dataclass(frozen=True)
class PathArgumentConfig(ConfigSection):
    """Model"""

    path: str = flag("", "the checkpoint", positional=True, parse=locate_checkpoint)


@dataclass(frozen=True)
class ExportSelectionConfig(ConfigSection):
    """What to write (default: what the checkpoint's run trained and what that needs, but no other domain)"""

    output: Path | None = flag(None, "the file to write, or with --format, the directory", aliases=["-o"])
    format: str | None = flag(
        None, "write one direction (-s, -t) for this library", choices=["peft", "transformers", "ctranslate2"]
    )
    base_model: str | None = flag(None, "the base model that a peft adapter names (default: the pretrained parent)")
    lang: tuple[str, ...] = flag((), "the adapters of these languages", parse=parse_names)
    pair: tuple[LangPair, ...] = flag((), "those of these pairs", parse=parse_pairs)
    family: tuple[str, ...] = flag((), "those of these families", parse=parse_names)
    domain: tuple[str, ...] = flag((), "those of these domains, or none; also for a whole model", parse=parse_names)

    @property
    def adapter_names(self) -> list[str]:
        domains = tuple(name for name in self.domain if name != "none")
        kinds = {"pair": self.pair, "family": self.family, "domain": domains}
        return [*self.lang, *(f"{kind}:{name}" for kind, names in kinds.items() for name in names)]
