"""Opening a file that may be gzipped, as bytes or as lines of text."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from fairseq.errors import UserError
from fairseq.utils.text_files import MAX_LINE_BYTES, require_uncompressed

MAX_DECLARATION_OFFSET = 1 << 16  # of a file's encoding
_GZIP_MAGIC_NUMBER = b"\x1f\x8b"


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path` before any `.gz`, as `.tmx` for `memory.TMX.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    with path.open("rb") as file:
        try:
            is_gzipped = file.peek(2).startswith(_GZIP_MAGIC_NUMBER)
            stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if is_gzipped else file
            require_uncompressed(stream.peek(16), str(path))
            yield stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file: {error}") from None


def detect_encoding(head: bytes) -> str:
    """Return the Unicode encoding that a file's first bytes imply. Its decoder keeps a byte order mark."""
    encoding = json.detect_encoding(head)
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if head.startswith(codecs.BOM_LE) else 'be'}"
    return encoding.removesuffix("-sig")


def detect_declared_encoding(content: bytes, declaration: re.Pattern[bytes], path: Path) -> str:
    """Return the encoding that the group of `declaration` names. A byte order mark takes precedence."""
    match = declaration.search(content, 0, MAX_DECLARATION_OFFSET)
    if not match or content.startswith(codecs.BOM_UTF8):
        return detect_encoding(content)
    name = match[1].decode()
    try:
        # The declaration was legible as ASCII, so one of UTF-16 is wrong.
        return name if "<a>".encode(name) == b"<a>" else "utf-8"
    except (LookupError, UnicodeError):
        raise UserError(f"{path} declares the unknown encoding {name:.40}") from None


def read_text_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines with their line endings. By default, the file is UTF-8 or UTF-16."""
    line_number = 0
    with (
        open_binary(path) as stream,
        io.TextIOWrapper(stream, encoding or detect_encoding(stream.peek(4)), newline="") as text,
    ):
        try:
            while line := text.readline(MAX_LINE_BYTES + 1):
                line_number += 1
                if len(line) > MAX_LINE_BYTES:
                    raise UserError(f"{path}, line {line_number}: longer than {MAX_LINE_BYTES:,} characters")
                if "\0" in line:
                    raise UserError(f"{path}, line {line_number}: a NUL character, as in a binary file")
                yield line.removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise create_decoding_error(path, error, line_number) from None


def create_decoding_error(path: Path, error: UnicodeDecodeError, previous_line_count: int = 0) -> UserError:
    line_number = previous_line_count + error.object[: error.start].count(b"\n") + 1
    return UserError(f"{path}, line {line_number}: not {error.encoding.upper()}; save the file as UTF-8")
