"""Reading the losses from the JSON log of `api.train`, and storing them across launches."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

TRAIN, VALID = "train_inner", "valid"  # the names of the loggers
_CAPTURED_LOGGERS = "fairseq", "train", TRAIN, VALID
# The summary's advice is for fairseq-train, and the report has no wrong-language metric.
_IGNORED_LOGGERS = "fairseq.training.summary", "fairseq.evaluation.language_id"


class LossPoint(NamedTuple):
    split: str  # TRAIN or VALID
    num_updates: int
    loss: float  # in bits per token


class _CapturingHandler(logging.Handler):
    def __init__(self, on_loss: Callable[[LossPoint], None]) -> None:
        super().__init__()
        self.on_loss = on_loss

    def emit(self, record: logging.LogRecord) -> None:
        if record.name in (TRAIN, VALID):
            values = {key.removeprefix(f"{VALID}_"): value for key, value in json.loads(record.getMessage()).items()}
            self.on_loss(LossPoint(record.name, int(values["num_updates"]), float(values["loss"])))
            return
        is_warning = record.levelno >= logging.WARNING and record.name not in _IGNORED_LOGGERS
        if (is_warning or record.name.startswith(__package__)) and logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)


@contextmanager
def capture_api_log(on_loss: Callable[[LossPoint], None] = lambda _: None) -> Iterator[None]:
    """Pass logged losses to `on_loss`. Of the other records, only warnings and this package's reach the user's log."""
    loggers, handler = list(map(logging.getLogger, _CAPTURED_LOGGERS)), _CapturingHandler(on_loss)
    previous_settings = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, (handlers, propagates, level) in zip(loggers, previous_settings, strict=True):
            logger.handlers, logger.propagate = handlers, propagates
            logger.setLevel(level)


def append_loss(path: Path, point: LossPoint) -> None:
    with path.open("a", encoding="utf-8") as stream:
        stream.write(f"\n{json.dumps(point)}")  # the leading newline terminates an incomplete line


def read_losses(path: Path, split: str) -> dict[int, float]:
    """Return the loss by update number. Updates that were repeated after a crash count once."""
    losses = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # an empty line, or one that a crash left incomplete
            if (point := LossPoint(*json.loads(line))).split == split:
                losses[point.num_updates] = point.loss
    return dict(sorted(losses.items()))
