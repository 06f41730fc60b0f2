"""Finding adapters by name in a directory that other processes modify."""

import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fairseq.checkpoints.adapter_file import SUFFIX
from fairseq.checkpoints.formats.peft_files import CONFIG_NAME, WEIGHT_FILE_NAMES, is_peft_directory
from fairseq.errors import UserError

# One path component on every platform. Names with a leading dot are the temporary files of tools such as rsync.
_NAME = re.compile(r"(?!\.)[^/\\:\x00-\x1f\ud800-\udfff]{1,200}")


class FileState(NamedTuple):
    path: Path
    inode: int
    size: int
    modification_time: int  # in nanoseconds
    change_time: int  # likewise; unlike the modification time, a copy cannot preserve it


class AdapterVersion(NamedTuple):
    """Equal versions have equal content."""

    path: Path  # an adapter file or a peft directory
    files: tuple[FileState, ...]

    @property
    def is_directory(self) -> bool:
        return self.files[0].path != self.path

    def get_age(self) -> float:
        """Return the seconds since the last change. A file server's clock may be ahead."""
        return abs(time.time() - max(file.change_time for file in self.files) / 1e9)


def list_adapter_names(directory: Path) -> list[str]:
    with os.scandir(directory) as entries:
        names = {name for entry in entries if (name := _get_entry_name(entry))}
    return sorted(filter(_NAME.fullmatch, names))


def _get_entry_name(entry: os.DirEntry[str]) -> str | None:
    with suppress(OSError):  # an unreadable entry must not hide the others
        if entry.is_dir():
            return entry.name if is_peft_directory(Path(entry)) else None
        if entry.name.endswith(SUFFIX) and entry.is_file():
            return entry.name.removesuffix(SUFFIX)
    return None


def find_adapter_version(directory: Path, name: str) -> AdapterVersion | None:
    """A file takes precedence over a peft directory of the same name."""
    if not _NAME.fullmatch(name):
        return None
    if file := _read_state(directory / f"{name}{SUFFIX}"):
        return AdapterVersion(file.path, (file,))
    if config := _read_state(directory / name / CONFIG_NAME):
        weights = (_read_state(directory / name / file_name) for file_name in WEIGHT_FILE_NAMES)
        return AdapterVersion(directory / name, (config, *filter(None, weights)))
    return None


def _read_state(path: Path) -> FileState | None:
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return FileState(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@contextmanager
def open_snapshot(version: AdapterVersion) -> Iterator[Path]:
    """Yield a private copy of `version.path`. Readers map their file, and truncating a mapped file raises SIGBUS."""
    with tempfile.TemporaryDirectory(prefix="fairseq-adapter-") as temporary_directory:
        snapshot = Path(temporary_directory, version.path.name)
        for file in version.files:
            destination = snapshot / file.path.relative_to(version.path)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(file.path, destination)
        if any(_read_state(file.path) != file for file in version.files):
            raise UserError(f"{version.path} changed while it was read")
        try:
            yield snapshot
        except UserError as error:
            raise UserError(str(error).replace(str(snapshot), str(version.path))) from None
