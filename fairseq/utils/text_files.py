"""Reading and validating lines of text. All text input goes through this module."""

import os
import re
import select
import sys
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, cast

from fairseq.errors import UserError

MAX_LINE_BYTES = 1 << 20

# Crawled corpora have stray carriage returns. More than this many within one line are treated as line endings.
_MAX_STRAY_CARRIAGE_RETURNS = 8
_CARRIAGE_RETURN = ord("\r")
_PIPE_TIMEOUT_SECONDS = 0.2

# Each format's magic number, and the command that decompresses it.
_COMPRESSION_FORMATS = {
    "gzip": (rb"\x1f\x8b", "gunzip"),
    "bzip2": (rb"BZh[1-9]1AY&SY", "bunzip2"),
    "xz": (rb"\xfd7zXZ", "unxz"),
    "Zstandard": (rb"\x28\xb5\x2f\xfd", "unzstd"),
    "zip": (rb"PK\x03\x04", "unzip"),
}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def read_lines(path: Path, *, check_line_endings: bool = True) -> Iterator[str]:
    with path.open("rb") as stream:
        yield from decode_lines(stream, str(path), check_line_endings=check_line_endings)


def open_input(path: str) -> tuple[BinaryIO, str]:
    """Return the binary stream for `path` (standard input for `-`) and its name for error messages."""
    if path != "-":
        return open(path, "rb"), path
    if sys.stdin.isatty():
        print("reading lines from the terminal; Ctrl-D ends the input", file=sys.stderr)
    return open(sys.stdin.fileno(), "rb", closefd=False), "standard input"


def decode_lines(stream: BinaryIO, name: str, *, check_line_endings: bool = True) -> Iterator[str]:
    """Yield UTF-8 lines without line endings. Only LF ends a line, so a stray CR cannot misalign a corpus."""
    for line_number, raw_line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        if line_number == 1:
            require_uncompressed(raw_line, name)
        if _CARRIAGE_RETURN in raw_line and check_line_endings:
            _require_newline_endings(raw_line, line_number, stream, name)
        if len(raw_line) > MAX_LINE_BYTES:
            raise UserError(f"{name}, line {line_number}: longer than the limit of {MAX_LINE_BYTES:,} bytes")
        try:
            line = raw_line.decode("utf-8-sig" if line_number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            raise UserError(
                f"{name}, line {line_number}: not UTF-8 at byte {error.start + 1}; save it as UTF-8"
            ) from None
        if "\0" in line:
            raise UserError(
                f"{name}, line {line_number}: a NUL character, as in UTF-16 or binary files; save it as UTF-8"
            )
        yield line.rstrip("\r\n")


def require_uncompressed(first_line: bytes, name: str) -> None:
    for format_name, (magic_number, command) in _COMPRESSION_FORMATS.items():
        if re.match(magic_number, first_line):
            raise UserError(f"{name} is compressed ({format_name}), not plain text; decompress it with {command}")


def _require_newline_endings(raw_line: bytes, line_number: int, stream: BinaryIO, name: str) -> None:
    """Reject CR line endings: many CRs in `raw_line`, or at least as many as `stream` has lines."""
    content = raw_line.strip()
    if _CARRIAGE_RETURN not in content or b"\0" in content:  # CRLF, or UTF-16, which has its own message
        return
    count = sum(1 for segment in content.split(b"\r") if segment) - 1
    if count > _MAX_STRAY_CARRIAGE_RETURNS or (count >= line_number and _is_at_end(stream)):
        raise UserError(
            f"{name}, line {line_number}: there are carriage returns but no newline between {count + 1} segments; "
            "save it with LF or CRLF line endings, or replace the carriage returns with spaces"
        )


def _is_at_end(stream: BinaryIO) -> bool:
    """Return whether only whitespace remains, without consuming input or blocking on an open pipe."""
    if stream.seekable():
        remainder = stream.read(4096)
        stream.seek(-len(remainder), os.SEEK_CUR)
        return not remainder.strip()
    is_readable = bool(select.select([stream], [], [], _PIPE_TIMEOUT_SECONDS)[0])
    return is_readable and not cast(BufferedReader, stream).peek().strip()


def require_aligned(first: object, first_count: int, second: object, second_count: int) -> None:
    if first_count != second_count:
        raise UserError(f"{first} has {first_count} lines but {second} has {second_count}; they must be aligned")


def chunk_by_size(lines: Iterable[str], max_characters: int = 1 << 18) -> Iterator[list[str]]:
    """Group `lines` into chunks of about `max_characters`, so that memory use does not depend on line length."""
    chunk: list[str] = []
    size = 0
    for line in lines:
        chunk.append(line)
        size += len(line) + 16  # short lines have a fixed cost
        if size >= max_characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def require_text_lines(lines: Iterable[str]) -> list[str]:
    """Return `lines` as a list. Raise UserError if an item is not a string of valid Unicode."""
    lines = list(lines)
    for line_number, line in enumerate(lines, 1):
        if not isinstance(line, str) or re.search("[\\ud800-\\udfff]", line):
            raise UserError(f"sentence {line_number} is not Unicode text: {line!r:.60}")
    return lines
