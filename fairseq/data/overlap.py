"""Finding validation and test sentences in a data-bin's training text, in memory independent of the training size."""

import logging
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from fairseq.data.data_bin import DataBin
from fairseq.data.indexed import read_sentence_blocks
from fairseq.utils.ragged import Ragged, compute_offsets, compute_positions

logger = logging.getLogger(__name__)

_EMPTY_SENTENCE_HASH = 0


def find_members(queries: np.ndarray, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return a mask of the `queries` that occur in any of `blocks`, of which one is in memory at a time."""
    if not len(queries):
        return np.zeros(0, bool)
    distinct, inverse = np.unique(queries, return_inverse=True)
    is_found = np.zeros(len(distinct), bool)
    for block in blocks:
        indices = np.searchsorted(distinct, block).clip(max=len(distinct) - 1)
        is_found[indices[distinct[indices] == block]] = True
    return is_found[inverse]


def hash_token_sequences(sentences: Ragged) -> np.ndarray:
    """Return a 64-bit hash of each sentence's ids. An empty sentence (only </s>) has `_EMPTY_SENTENCE_HASH`."""
    values = compute_positions(sentences.lengths).astype(np.uint64) << np.uint64(32)
    values |= sentences.tokens.astype(np.uint64)
    for _ in range(2):  # without this mixing, the sum would not depend on the order of the tokens
        values *= np.uint64(0x9E3779B97F4A7C15)
        values ^= values >> np.uint64(32)
    hashes = np.add.reduceat(values, compute_offsets(sentences.lengths))
    hashes[sentences.lengths == 1] = _EMPTY_SENTENCE_HASH
    return hashes


def report_overlap(data_bin: DataBin, written_names: Collection[str]) -> None:
    """Warn of each held-out set whose sources occur in a training file of their language, of any pair or side.

    Ids are compared, since a data-bin stores no training text. Files that are both absent from `written_names` were
    compared when they were written.
    """
    names = sorted(path.stem for path in data_bin.path.glob("*.*.*.idx"))
    for language in data_bin.list_languages():
        language_names = [name for name in names if name.endswith(f".{language}")]
        training = [name for name in language_names if name.startswith("train")]
        held_out = [
            name
            for name in language_names
            if name.startswith(("valid", "test"))
            and name.split(".")[1].startswith(f"{language}-")
            and any(other in written_names for other in (name, *training))
        ]
        if training and held_out:
            _compare_files(data_bin.path, held_out, training)


def _compare_files(directory: Path, held_out_names: list[str], training_names: list[str]) -> None:
    def hash_file(name: str) -> Iterator[np.ndarray]:
        return map(hash_token_sequences, read_sentence_blocks(directory / name))

    hashes = [np.concatenate([np.empty(0, np.uint64), *hash_file(name)]) for name in held_out_names]
    queries = np.concatenate(hashes)
    is_found = find_members(queries, chain.from_iterable(map(hash_file, training_names))) & (
        queries != _EMPTY_SENTENCE_HASH
    )
    for name, mask in zip(held_out_names, np.split(is_found, np.cumsum([*map(len, hashes)])[:-1]), strict=True):
        if count := int(mask.sum()):
            logger.warning(
                f"{name}: {count} of {len(mask)} sources ({count / len(mask):.1%}) overlap with the training text, the "
                f"first at line {mask.argmax() + 1}; scores on them are too high. Remove them, or split with --hold-out"
            )
