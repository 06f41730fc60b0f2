"""Log handlers for the console and for files, with upstream's line format."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

# By default tqdm shares a lock between processes, which a worker that is killed would leak, with a warning.
tqdm.set_lock(threading.RLock())

_FORMATTER = logging.Formatter("%(asctime)s | %(levelname)s | %(name)s | %(message)s", "%Y-%m-%d %H:%M:%S")


class _ConsoleHandler(logging.Handler):
    """Writes above any progress bar. Warnings go to standard error, where redirected output does not hide them."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else self.stream
        with suppress(OSError):  # a closed pipe or a full disk must not prevent saving a checkpoint
            tqdm.write(self.format(record), stream)
            stream.flush()


class _LogFileHandler(logging.FileHandler):
    """A failed write, as on a full disk, logs one warning instead of a traceback for each record."""

    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            logging.getLogger(__name__).warning(f"cannot write to --log-file {self.baseFilename}: {error.strerror}")

    def close(self) -> None:
        with suppress(OSError):  # `handleError` has reported it
            super().close()


def log_to_stream(stream: TextIO, level: int = logging.INFO) -> AbstractContextManager[None]:
    """Send the log to `stream`, instead of to the stream of an enclosing call."""
    return _install_handler(_ConsoleHandler(stream), level)


def log_to_file(path: Path | None) -> AbstractContextManager[None]:
    """Also append the log to `path`, if there is one."""
    if path is None:
        return nullcontext()
    return _install_handler(_LogFileHandler(path, encoding="utf-8", errors="backslashreplace"), logging.INFO)


@contextmanager
def _install_handler(handler: logging.Handler, level: int) -> Iterator[None]:
    root = logging.getLogger()
    previous_handlers, previous_level = root.handlers, root.level
    handler.setFormatter(_FORMATTER)
    # The hub's client would log each of its requests.
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or not record.name.startswith("http"))
    root.handlers = [*(other for other in root.handlers if type(other) is not type(handler)), handler]
    root.setLevel(level)
    try:
        yield
    finally:
        handler.close()
        root.handlers = previous_handlers
        root.setLevel(previous_level)


@contextmanager
def silence_logging() -> Iterator[None]:
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
