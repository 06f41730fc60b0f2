"""Atomic file writes and directory locks."""

import fcntl
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from fairseq.errors import UserError, get_user_message
from fairseq.utils.overwrite import require_not_input, require_overwrite_flag, require_replaceable, require_text_output

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    with _ensure_directory(path.parent):
        try:
            yield temporary_path
            _sync_file(temporary_path)
            temporary_path.replace(path)
        except OSError as error:
            if error.filename not in (None, str(temporary_path)) and error.filename2 is None:
                raise  # the error concerns an input file
            raise UserError(f"cannot write {path}: {error.strerror}") from error
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def open_text_output(path: Path) -> Iterator[TextIO]:
    _require_regular_file(path)
    require_text_output(path)
    with write_atomically(path.resolve()) as temporary_path, temporary_path.open("w", encoding="utf-8") as stream:
        yield stream


@contextmanager
def open_model_output(path: Path) -> Iterator[Path]:
    """Atomically write a model file outside --save-dir. Replacing different content requires --overwrite."""
    _require_regular_file(path)
    require_not_input(path)
    with write_atomically(path) as temporary_path:
        yield temporary_path
        require_replaceable(path, temporary_path)


@contextmanager
def open_directory_output(path: Path, file_names: Collection[str], other_inputs: Collection[Path]) -> Iterator[Path]:
    """Yield a temporary directory, which is synced to disk and replaces `path` if the block succeeds.

    An existing directory may contain only `file_names`, and replacing different content requires --overwrite.
    """
    if path.exists() and not path.is_dir():
        raise UserError(f"cannot write {path}: it is not a directory")
    existing_paths = sorted(path.iterdir()) if path.exists() else []
    for existing_path in existing_paths:
        require_not_input(existing_path, other_inputs)
        if existing_path.name not in file_names or not existing_path.is_file():
            raise UserError(f"cannot replace {path}, which contains {existing_path.name}; choose a new directory")
    target = path.resolve()
    temporary_path, previous_path = (
        target.parent / f".{target.name}.{os.getpid()}{suffix}" for suffix in (PARTIAL_SUFFIX, ".previous")
    )
    with _ensure_directory(target.parent):
        try:
            temporary_path.mkdir()
            yield temporary_path
            for existing_path in existing_paths:
                if (replacement := temporary_path / existing_path.name).exists():
                    require_replaceable(existing_path, replacement)
                else:
                    require_overwrite_flag(path)
            for file_path in temporary_path.iterdir():
                _sync_file(file_path)
            if existing_paths:  # only an empty directory can be the target of a rename
                target.rename(previous_path)
            temporary_path.replace(target)
            shutil.rmtree(previous_path, ignore_errors=True)
        except OSError as error:
            raise UserError(f"cannot write {path}: {get_user_message(error)}") from error
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


def _require_regular_file(path: Path) -> None:
    if path.exists() and not path.is_file():  # renaming would replace a device such as /dev/null
        raise UserError(f"cannot write {path}: it is not a regular file")


@contextmanager
def _ensure_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its ancestors, and on exit remove the created directories that are empty."""
    created = [ancestor for ancestor in (directory, *directory.parents) if not ancestor.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for ancestor in created:
            with suppress(OSError):
                ancestor.rmdir()


@contextmanager
def lock_directory(directory: Path, *, wait: bool) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. If it does not exist, create it, and remove it on exit if it is empty.

    The kernel releases the lock when its process exits, so it cannot become stale. The lock is on a file,
    because NFS can lock only files that are open for writing.
    """
    path = directory / ".lock"
    while True:
        with _ensure_directory(directory), path.open("a") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise UserError(
                        f"another run is writing into {directory}; stop it or choose another directory"
                    ) from None
                logger.warning(f"waiting for another run to finish writing into {directory}")
                fcntl.flock(stream, fcntl.LOCK_EX)
            except OSError as error:  # as on Lustre that is mounted without locks
                logger.warning(f"cannot lock {directory} ({error.strerror}): ensure that no other run writes into it")
            if not path.exists() or not os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                continue  # the previous holder deleted the lock file during the wait
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return
