"""Writing metrics to the log in upstream's formats, to TensorBoard and to Weights & Biases."""

import json
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from tqdm import tqdm

from fairseq.config.output import LoggingConfig
from fairseq.errors import UserError
from fairseq.training.metrics import Metrics, format_metrics
from fairseq.training.wandb_run import WandbIdentity, WandbRun

if TYPE_CHECKING:
    from fairseq.training.event_file import EventFile

logger = logging.getLogger(__name__)


class Reporter:
    """A context manager that finishes the W&B run on exit."""

    def __init__(self, config: LoggingConfig) -> None:
        self.config, self._log_format = config, config.resolved_format
        self._event_directory = config.tensorboard_logdir
        self._event_files: dict[str, EventFile] = {}
        self._wandb_run = WandbRun(config.wandb_project) if config.wandb_project else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._wandb_run:
            self._wandb_run.finish(has_failed=error_type is not None)

    def open_event_file(self, split: str) -> None:
        """Create the TensorBoard event file of `split`, if there is a --tensorboard-logdir."""
        if self._event_directory and split not in self._event_files:
            from fairseq.training.event_file import EventFile

            try:
                self._event_files[split] = EventFile(self._event_directory / split)
            except OSError as error:
                raise UserError(self._describe_write_error(error)) from None

    def start_wandb_run(self, identity: WandbIdentity, flag_values: Mapping[str, Any]) -> None:
        """Does nothing without --wandb-project."""
        if self._wandb_run:
            self._wandb_run.start(identity, flag_values)

    def log_interval(
        self, epoch: int, position: int, progress_bar: tqdm, metrics: Metrics, pair_metrics: Metrics
    ) -> None:
        """Report the metrics of one --log-interval. `position` is the number of completed updates in `epoch`."""
        values, split_logger = format_metrics(metrics), logging.getLogger("train_inner")
        if self._log_format == "json":
            fractional_epoch = round(epoch - 1 + position / progress_bar.total, 3)
            split_logger.info(json.dumps({"epoch": epoch, "update": fractional_epoch, **values}))
        elif self._log_format == "simple":
            fields = ", ".join(f"{name}={value}" for name, value in values.items())
            split_logger.info(f"epoch {epoch:03d}:  {position:5d} / {progress_bar.total} {fields}")
        progress_bar.set_postfix(values, refresh=False)
        self._write_scalars("train_inner", metrics | pair_metrics)

    def log_summary(self, split: str, epoch: int, metrics: Metrics, pair_metrics: Metrics | None = None) -> None:
        """Report the metrics of an epoch or a validation. `pair_metrics` go only to TensorBoard and W&B."""
        values, split_logger = format_metrics(metrics), logging.getLogger(split)
        if self._log_format == "json":
            prefixed_values = {f"{split}_{name}": value for name, value in values.items()}
            split_logger.info(json.dumps({"epoch": epoch, **prefixed_values}))
        elif self._log_format != "none":
            fields = [f"epoch {epoch:03d}"]
            if "train_wall" not in metrics:
                fields.append(f"valid on '{split}' subset")
            fields += [f"{name} {value}" for name, value in values.items()]
            split_logger.info(" | ".join(fields))
        self._write_scalars(split, metrics | (pair_metrics or {}))

    def _write_scalars(self, split: str, metrics: Metrics) -> None:
        scalars = dict(metrics)
        step = int(scalars.pop("num_updates"))
        self._write_event(split, scalars, step)
        if self._wandb_run:
            self._wandb_run.log_scalars({f"{split}/{name}": value for name, value in scalars.items()}, step)

    def _write_event(self, split: str, scalars: Metrics, step: int) -> None:
        """A failed write disables TensorBoard output, because it must not keep the run from saving."""
        try:
            self.open_event_file(split)
            if event_file := self._event_files.get(split):
                event_file.write_scalars({name.replace(":", "/"): value for name, value in scalars.items()}, step)
        except (OSError, UserError) as error:
            cause = self._describe_write_error(error) if isinstance(error, OSError) else error
            logger.warning(f"{cause}; continuing without TensorBoard output")
            self._event_directory, self._event_files = None, {}

    def _describe_write_error(self, error: OSError) -> str:
        return f"cannot write to --tensorboard-logdir {self._event_directory}: {error.strerror}"
