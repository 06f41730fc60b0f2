"""Logging scalars to Weights & Biases. Only an error at startup is fatal."""

import logging
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, import_optional_library

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WandbIdentity:
    default_name: str  # WANDB_NAME overrides it
    id_path: Path | None = None  # stores the run's ID for later launches
    is_resumed: bool = False  # whether to continue the run whose ID is in `id_path`

    def read_run_id(self) -> str | None:
        """Return None if wandb chooses the ID, which it takes from WANDB_RUN_ID or else generates."""
        if self.is_resumed and self.id_path and not os.environ.get("WANDB_RUN_ID"):
            with suppress(FileNotFoundError):
                return self.id_path.read_text().strip() or None
        return None


class WandbRun:
    """Catches `Exception`, because wandb's errors have no common base class."""

    def __init__(self, project: str) -> None:
        self._project, self._wandb = project, import_optional_library("wandb", "wandb")
        self._run: Any = None
        self._is_logging = False

    def start(self, identity: WandbIdentity, flag_values: Mapping[str, Any]) -> None:
        run_id = identity.read_run_id()
        # wandb's I/O thread inherits this mask. Otherwise a write to its crashed service process would raise SIGPIPE,
        # which stops training.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            self._run = self._wandb.init(
                project=self._project,
                name=os.environ.get("WANDB_NAME") or identity.default_name,
                config={name: _encode_flag_value(value) for name, value in flag_values.items()},
                id=run_id,
                resume="allow" if run_id else None,
                allow_val_change=True,  # a resumed run may have other flags
                reinit="create_new",  # leaves the runs of a Python API caller unaffected
            )
        except Exception as error:
            raise UserError(f"--wandb-project {self._project}: wandb.init failed: {_describe_error(error)}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        self._is_logging = True
        if identity.id_path:
            identity.id_path.write_text(f"{self._run.id}\n")

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        if not self._is_logging:
            return
        try:
            self._run.log(scalars, step=step)
        except Exception as error:
            self._is_logging = False
            logger.warning(
                f"cannot log to --wandb-project {self._project}: {_describe_error(error)}; "
                "continuing without W&B output"
            )

    def finish(self, has_failed: bool) -> None:
        if self._run is None:
            return
        try:
            self._run.finish(exit_code=int(has_failed))
        except Exception as error:
            logger.warning(f"cannot finish the run in --wandb-project {self._project}: {_describe_error(error)}")


def _encode_flag_value(value: object) -> object:
    if isinstance(value, LangPair | Path):
        return str(value)
    if isinstance(value, tuple):
        return [_encode_flag_value(item) for item in value]
    return value


def _describe_error(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
