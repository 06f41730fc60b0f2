"""Binarizing text files in chunks of lines, in parallel processes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from fairseq.data.indexed import write_sentences
from fairseq.distributed.pool import map_in_subprocesses
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.text.token_check import TokenCounts
from fairseq.utils.ragged import Ragged
from fairseq.utils.text_files import chunk_by_size, read_lines

logger = logging.getLogger(__name__)

# Below this many bytes, starting processes takes longer than the processing.
_MIN_PARALLEL_BYTES = 1 << 20


def map_chunks[Result](function: Callable[[list[str]], Result], path: Path, worker_count: int) -> Iterator[Result]:
    """Yield `function` of each chunk of `path`, in order. Few chunks are pending at once, so memory is bounded."""
    chunks = chunk_by_size(tqdm(read_lines(path), path.name, unit=" lines", leave=False, disable=None))
    if worker_count == 1 or path.stat().st_size < _MIN_PARALLEL_BYTES:
        return map(function, chunks)
    return map_in_subprocesses(function, chunks, worker_count)


def count_tokens(paths: Sequence[Path], worker_count: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in paths:
        for chunk_counts in map_chunks(lambda lines: Counter(" ".join(lines).split()), path, worker_count):
            counts.update(chunk_counts)
    return counts


def binarize_file(
    path: Path,
    prefix: Path,
    dictionary: Dictionary,
    pipeline: TextPipeline | None,
    language: str,
    is_target: bool,
    worker_count: int,
) -> None:
    """Write `prefix.bin` and `prefix.idx`. If `pipeline` is None, `path` must already be tokenized."""
    totals = TokenCounts()

    def encode_chunk(lines: list[str]) -> tuple[Ragged, TokenCounts]:
        subword_lines = pipeline.encode(lines, language, is_target) if pipeline else lines
        encoded = dictionary.encode(subword_lines)
        return encoded, TokenCounts.from_lines(lines, subword_lines, encoded, dictionary.specials.unk)

    def encode_and_validate_chunks() -> Iterator[Ragged]:
        nonlocal totals
        for encoded, counts in map_chunks(encode_chunk, path, worker_count):
            totals += counts
            totals.require_matching_text(path, dictionary, pipeline)
            yield encoded

    write_sentences(prefix, encode_and_validate_chunks(), len(dictionary))
    totals.warn_if_mostly_unknown(path)
    token_count = totals.token_count + totals.line_count
    logger.info(
        f"[{language}] {path}: {totals.line_count} sents, {token_count} tokens, "
        f"{totals.unknown_count / token_count:.3%} replaced by <unk>"
    )
