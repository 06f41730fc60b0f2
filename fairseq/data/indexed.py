"""Binarized sentences: a `.bin` file of token ids and an `.idx` file with each sentence's length and offset.

The index is a header (magic, version, type code, sentence count), int32 lengths, and int64 byte offsets.
"""

import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairseq.errors import UserError
from fairseq.utils.ragged import Ragged, compute_offsets, compute_positions

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQ")
_TYPE_CODES: dict[int, type] = {
    1: np.uint8,
    2: np.int8,
    3: np.int16,
    4: np.int32,
    5: np.int64,
    8: np.uint16,
    9: np.uint32,
}


def append_suffix(prefix: Path, suffix: str) -> Path:
    """Unlike `Path.with_suffix`, this keeps the language of `train.de-en.de`."""
    return prefix.with_name(prefix.name + suffix)


@dataclass(frozen=True, eq=False)
class IndexedSentences:
    """One side of a corpus. The token ids are memory-mapped."""

    path: Path
    tokens: np.ndarray
    lengths: np.ndarray  # [sentences], </s> included
    offsets: np.ndarray  # [sentences], in bytes
    vocabulary_size: int

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: np.ndarray) -> Ragged:
        lengths = self.lengths[indices].astype(np.int64)
        token_indices = np.repeat(self.offsets[indices] // self.tokens.itemsize, lengths) + compute_positions(lengths)
        tokens = self.tokens[token_indices].astype(np.int64)
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.vocabulary_size:
            raise UserError(
                f"{self.path} contains token id {tokens.max()}, but its dictionary has {self.vocabulary_size} symbols: "
                "it is damaged, or was binarized with another dictionary"
            )
        return Ragged(tokens, lengths)

    @classmethod
    def open(cls, prefix: Path, vocabulary_size: int) -> "IndexedSentences":
        index_path, data_path = append_suffix(prefix, ".idx"), append_suffix(prefix, ".bin")
        index, data = _map_file(index_path), _map_file(data_path)
        dtype, sentence_count = _read_header(index_path)
        lengths = np.frombuffer(index, "<i4", sentence_count, _HEADER.size)
        offsets = np.frombuffer(index, "<i8", sentence_count, _HEADER.size + 4 * sentence_count)
        if lengths.min(initial=1) < 1 or not np.array_equal(offsets, compute_offsets(lengths) * dtype.itemsize):
            raise UserError(f"{index_path} is damaged: its lengths and offsets disagree; run fairseq-preprocess again")
        _require_size(data_path, len(data), int(lengths.sum(dtype=np.int64)) * dtype.itemsize)
        return cls(data_path, data.view(dtype), lengths, offsets, vocabulary_size)


def _read_header(index_path: Path) -> tuple[np.dtype, int]:
    """Return the token dtype and the sentence count."""
    with index_path.open("rb") as index:
        magic, version, type_code, sentence_count = _HEADER.unpack(index.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version != 1 or type_code not in _TYPE_CODES:
        raise UserError(f"{index_path} is damaged, or not in the mmap format; run fairseq-preprocess again")
    _require_size(index_path, index_path.stat().st_size, _HEADER.size + 12 * sentence_count)
    return np.dtype(_TYPE_CODES[type_code]), sentence_count


def read_sentence_blocks(prefix: Path, block_tokens: int = 1 << 15) -> Iterator[Ragged]:
    """Yield all sentences in order, about `block_tokens` at a time. Unlike a memory map, it keeps none resident."""
    index_path, data_path = append_suffix(prefix, ".idx"), append_suffix(prefix, ".bin")
    dtype, sentence_count = _read_header(index_path)
    with index_path.open("rb") as index, data_path.open("rb") as data:
        index.seek(_HEADER.size)
        for start in range(0, sentence_count, block_tokens):
            all_lengths = np.frombuffer(index.read(4 * min(block_tokens, sentence_count - start)), "<i4")
            block_starts = np.flatnonzero(np.diff(compute_offsets(all_lengths) // block_tokens)) + 1
            for lengths in np.split(all_lengths, block_starts):
                size = int(lengths.sum()) * dtype.itemsize
                if lengths.min() < 1 or size > data_path.stat().st_size - data.tell():
                    raise UserError(f"{data_path} disagrees with its index; run fairseq-preprocess again")
                yield Ragged(np.frombuffer(data.read(size), dtype), lengths)


def write_sentences(prefix: Path, chunks: Iterable[Ragged], vocabulary_size: int) -> None:
    type_code = 8 if vocabulary_size < 65500 else 9
    dtype: np.dtype = np.dtype(_TYPE_CODES[type_code])
    sentence_count = 0
    with (
        append_suffix(prefix, ".bin").open("wb") as data,
        append_suffix(prefix, ".idx").open("wb") as index,
        tempfile.TemporaryFile(dir=prefix.parent) as offsets,  # appended to the index after all lengths
    ):
        index.seek(_HEADER.size)
        for tokens, lengths in chunks:
            index.write(lengths.astype("<i4").tobytes())
            offsets.write((data.tell() + compute_offsets(lengths) * dtype.itemsize).astype("<i8").tobytes())
            data.write(tokens.astype(dtype).tobytes())
            sentence_count += len(lengths)
        offsets.seek(0)
        shutil.copyfileobj(offsets, index)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, type_code, sentence_count))


def _map_file(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)


def _require_size(path: Path, size: int, expected: int) -> None:
    if size != expected:
        raise UserError(
            f"{path} is damaged: it has {size:,} bytes instead of {expected:,}; run fairseq-preprocess again"
        )
