"""Reading input lines in windows. The lines of a window are sorted into batches together, and output in order."""

import os
import queue
import stat
import threading
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import BinaryIO

from fairseq.utils.text_files import decode_lines

WINDOW_SIZE = 10_000
# How long to wait for more lines from a pipe before translating those that have been received.
_PIPE_TIMEOUT_SECONDS = 0.02


def is_regular_file(file: BinaryIO) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def read_file_windows(file: BinaryIO, input_name: str, window_size: int) -> Iterator[Sequence[str]]:
    return batched(decode_lines(file, input_name), window_size)


def read_pipe_windows(pipe: BinaryIO, input_name: str, window_size: int) -> Iterator[list[str]]:
    """Yield a window when it is full or when reading times out, so that an interactive client gets its response."""
    messages: queue.Queue[str | Exception | None] = queue.Queue(window_size)  # None marks the end of the input

    def enqueue_lines() -> None:
        try:
            for line in decode_lines(pipe, input_name):
                messages.put(line)
            messages.put(None)
        except Exception as error:
            messages.put(error)

    threading.Thread(target=enqueue_lines, daemon=True).start()
    lines: list[str] = []
    while True:
        try:
            message = messages.get(timeout=_PIPE_TIMEOUT_SECONDS if lines else None)
        except queue.Empty:
            yield lines
            lines = []
            continue
        if not isinstance(message, str):
            break
        lines.append(message)
        if len(lines) == window_size:
            yield lines
            lines = []
    if lines:
        yield lines
    if message is not None:
        raise message
