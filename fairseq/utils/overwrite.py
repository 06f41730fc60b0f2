"""Which existing files a command may replace.

No output may be an input. A model or a training set is replaced only with --overwrite, and text replaces only text.
"""

import codecs
import filecmp
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from fairseq.errors import UserError

# The input files in a data-bin, a pretrained model's directory, or the directory of an upstream checkpoint.
_DIRECTORY_PATTERNS = (
    *("dict.*.txt", "*.bin", "*.idx", "*.model", "bpe.codes", "*.json"),
    *("model*.safetensors", "*.spm", "vocab.txt", "merges.txt"),
)
_BINARY_CHECK_BYTES = 8192


@dataclass(frozen=True)
class OverwritePolicy:
    list_inputs: Callable[[], Iterable[tuple[str, Path]]] = tuple  # returns (flag or description, path)
    allows_overwrite: bool = False


_policy: ContextVar[OverwritePolicy] = ContextVar("overwrite_policy")


@contextmanager
def apply_overwrite_policy(policy: OverwritePolicy) -> Iterator[None]:
    """Within this context, the functions below follow `policy`."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def require_not_input(output: Path, other_inputs: Iterable[Path] = ()) -> None:
    """Raise UserError if `output` is an input. Inodes are compared, so links and equivalent paths are detected."""
    if not output.is_file():
        return
    inputs = [*_policy.get(OverwritePolicy()).list_inputs(), *(("an input", path) for path in other_inputs)]
    for source, path in inputs:
        if any(os.path.isfile(file) and output.samefile(file) for file in _expand_directory(path)):
            raise UserError(f"cannot write {output}: this command reads it ({source}); choose another output")


def require_text_output(output: Path) -> None:
    """Raise UserError if `output` is an input or a binary file, such as a checkpoint. A text file may be replaced."""
    require_not_input(output)
    if output.is_file():
        with output.open("rb") as stream:
            head = stream.read(_BINARY_CHECK_BYTES)
        is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as a translated document may be
        if (b"\0\0\0" if is_utf16 else b"\0") in head:
            raise UserError(f"cannot write text to {output}: it is an existing binary file; choose another output")


def require_replaceable(output: Path, replacement: Path) -> None:
    """Without --overwrite, `output` must be absent, empty, or equal to `replacement`, as after the same command."""
    if output.is_file() and output.stat().st_size and not filecmp.cmp(output, replacement, shallow=False):
        require_overwrite_flag(output)


def require_overwrite_flag(output: Path) -> None:
    """Raise UserError unless --overwrite is set. The caller has checked that `output` has different content."""
    if not _policy.get(OverwritePolicy()).allows_overwrite:
        raise UserError(f"{output} exists with different content; choose another output, or add --overwrite")


def _expand_directory(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    files = [file for pattern in _DIRECTORY_PATTERNS for file in path.glob(pattern)]
    return files + [file.with_suffix(".txt") for file in files if file.suffix == ".idx"]  # a data-bin's raw text
