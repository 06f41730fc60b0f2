"""Flags for the log, and for replacing existing output."""

import sys
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import ConfigSection, flag


@dataclass(frozen=True)
class LoggingConfig(ConfigSection):
    """Logging"""

    log_format: str | None = flag(
        None, "default: tqdm on a terminal, else simple", choices=["simple", "json", "tqdm", "none"]
    )
    no_progress_bar: bool = flag(False, "no progress bar, even on a terminal")
    log_interval: int = flag(100, "log after every N updates", at_least=1)
    log_file: Path | None = flag(None, "also append the log to this file")
    tensorboard_logdir: Path | None = flag(None, "write TensorBoard scalars into this directory")
    wandb_project: str | None = flag(None, "log the same scalars to this Weights & Biases project")

    @property
    def resolved_format(self) -> str:
        return self.log_format or ("tqdm" if sys.stderr.isatty() and not self.no_progress_bar else "simple")

    @property
    def shows_progress_bar(self) -> bool:
        return self.resolved_format == "tqdm"


@dataclass(frozen=True)
class OverwriteConfig(ConfigSection):
    """Existing output"""

    overwrite: bool = flag(False, "replace existing output that has different content; never an input")
