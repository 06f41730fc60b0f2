"""Applying changes to the operator's files while the server runs."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fairseq.errors import get_user_message

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1

type FileVersion = tuple[int, ...]


def get_file_version(path: Path) -> FileVersion:
    """Return a value that changes when the file does. It is empty if the file is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def reload_periodically(*reload_functions: Callable[[], None]) -> Iterator[None]:
    """Call `reload_functions` every second in a thread, and log their errors."""
    is_stopped = threading.Event()

    def poll_files() -> None:
        while not is_stopped.wait(_POLL_SECONDS):
            for reload in reload_functions:
                try:
                    reload()
                except Exception as error:
                    message = get_user_message(error)
                    logger.error(f"a changed file is ignored: {message or type(error).__name__}", exc_info=not message)

    thread = threading.Thread(target=poll_files, name="reload", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()
