"""fairseq-preprocess --corpus: cleaning translation memories, and splitting them into aligned text files.

The first pass parses the files into a spool file, and selects the held-out sources. The second pass drops duplicates
and writes the splits. Only one 64-bit hash for each pair is kept in memory.
"""

import logging
import math
import re
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairseq.config.lang_pair import LangPair
from fairseq.config.preprocessing import CorpusFilesConfig
from fairseq.data.data_bin import TEXT_SUFFIX
from fairseq.documents.corpus_files import CorpusReader, create_readers
from fairseq.documents.pairs import Rejection
from fairseq.errors import UserError, format_list
from fairseq.preprocessing.cleaning import clean_text, find_rejection
from fairseq.preprocessing.holdout import HoldoutRule
from fairseq.preprocessing.near_duplicates import NeighborIndex, create_key, hash_key
from fairseq.preprocessing.raw_files import TextFile
from fairseq.results import CorpusSummary
from fairseq.text.language_codes import is_same_language
from fairseq.utils.text_files import read_lines

logger = logging.getLogger(__name__)

_DEFAULT_FRACTION = 0.05
_MAX_DEFAULT_SOURCES = 3000  # of a held-out set, without --hold-out
_MAX_INDEXED_SOURCES = 20_000  # bounds the memory of `NeighborIndex`
_MAX_PAIRS_PER_SOURCE = 3  # of a held-out set, so that one template does not dominate the score
_MAX_QUOTED_LENGTH = 4000  # of a rejected text; spreadsheets limit a cell's length
_SPREADSHEET_SYNTAX = re.compile(rb"[=+@-]")
_REJECTED_HEADER = b"reason\tfile\tline\tsource\ttarget\n"


class _HeldOutSources:
    """Assigns sources to the held-out sets by their hash.

    With a size limit, a set takes the first eligible sources, so that appending to the corpus changes nothing.
    """

    def __init__(self, rule: HoldoutRule, max_count: float) -> None:
        self._rule, self._max_count = rule, max_count
        self._offered_keys: dict[str, set[bytes]] = {split: set() for split in rule.splits}
        self.is_full = not rule.splits
        self.splits_by_letters: dict[bytes, str] = {}  # by key, without its spaces
        self.indexed_keys: list[bytes] = []  # those whose neighbors are rejected

    def offer_key(self, key: bytes) -> None:
        """Hold out a source of the corpus, if the hash selects it and its set is not full."""
        split = self._rule.choose_split(hash_key(key))
        if split != "train" and len(self._offered_keys[split]) < self._max_count:
            self._offered_keys[split].add(self.add_key(key, split))
            self.is_full = all(len(keys) >= self._max_count for keys in self._offered_keys.values())

    def add_key(self, key: bytes, split: str) -> bytes:
        """Hold out a source regardless of the size limit, and return its key without spaces."""
        if (letters := key.translate(None, b" ")) and letters not in self.splits_by_letters:
            self.splits_by_letters[letters] = split
            if len(self.indexed_keys) < _MAX_INDEXED_SOURCES:
                self.indexed_keys.append(key)
        return letters


@dataclass(frozen=True)
class SplitCorpus:
    """The splits of a corpus, as text files in a scratch directory."""

    directory: Path
    split_sizes: dict[str, int]
    rejection_counts: dict[str, int]

    def get_text_path(self, split: str, side: int) -> Path:
        return self.directory / f"{split}.{('source', 'target')[side]}"

    def list_files(self, pair: LangPair) -> list[TextFile]:
        """Return the splits that are not empty. `pair` has the codes that the data-bin uses."""
        return [
            TextFile(self.get_text_path(split, side), split, pair, language)
            for split, size in self.split_sizes.items()
            for side, language in enumerate(pair.languages)
            if size
        ]

    def commit_summary(self, pair: LangPair, destdir: Path) -> CorpusSummary:
        """Move the file of rejected pairs into the finished data-bin."""
        rejected_path = (self.directory / "rejected").replace(destdir / f"rejected.{pair}.tsv")
        logger.info(f"the rejected pairs are in {rejected_path}")
        paths = {(file.split, file.language): destdir / f"{file.name}{TEXT_SUFFIX}" for file in self.list_files(pair)}
        held_out_paths = {
            split: (paths[split, pair.source], paths[split, pair.target]) for split, _ in paths if split != "train"
        }
        return CorpusSummary(*pair.languages, self.split_sizes, self.rejection_counts, rejected_path, held_out_paths)


def split_corpus(config: CorpusFilesConfig, pair: LangPair, directory: Path) -> SplitCorpus:
    """Read --corpus, and write its splits and its rejected pairs into `directory`."""
    readers = create_readers(config.corpus, pair, config.columns)
    splits = tuple(split for split, prefix in (("valid", config.validpref), ("test", config.testpref)) if not prefix)
    rule = HoldoutRule(config.hold_out or _DEFAULT_FRACTION, splits)
    held_out = _HeldOutSources(rule, math.inf if config.hold_out else _MAX_DEFAULT_SOURCES)
    for split in () if config.hold_out else splits:
        for source in _read_previous_sources(config.destdir, split, pair.source):
            held_out.add_key(create_key(source, pair.source), split)
    is_duplicate = _find_duplicates(_write_spool(readers, pair, config.keep_fuzzy, held_out, directory / "spool"))
    arguments = directory, readers, splits, is_duplicate
    corpus = _write_splits(*arguments, held_out.splits_by_letters, held_out.indexed_keys)
    if corpus.rejection_counts[Rejection.NEAR_HELD_OUT] > corpus.split_sizes["train"]:
        train_size, corpus = corpus.split_sizes["train"], _write_splits(*arguments, held_out.splits_by_letters, [])
        if corpus.split_sizes["train"] > train_size:
            logger.warning("most sources are one word away from a held-out one; they are kept, which inflates scores")
    if held_out.indexed_keys and not corpus.split_sizes["train"]:
        corpus = _write_splits(*arguments, {}, [])
    (directory / "spool").unlink()
    _report_counts(corpus, config.corpus)
    return corpus


def _read_previous_sources(destdir: Path, split: str, language: str) -> Iterator[str]:
    """Yield the sources of the data-bin's existing `split`, which stay in it even if the corpus was reordered."""
    for path in sorted(destdir.glob(f"{split}.*{TEXT_SUFFIX}")):
        pair_name, _, code = path.stem.removeprefix(f"{split}.").rpartition(".")
        if pair_name.startswith(f"{code}-") and is_same_language(language, code):
            yield from read_lines(path)


def _write_spool(
    readers: Sequence[CorpusReader], pair: LangPair, keeps_fuzzy: bool, held_out: _HeldOutSources, path: Path
) -> array:
    """Write a line for each pair: key, rejection, reader index, line number, source and target, separated by tabs.

    Return the hash of each pair that is not rejected.
    """
    pair_hashes, language = array("q"), pair.source
    with path.open("wb") as spool:
        for reader_index, reader in enumerate(readers):
            start_time, pair_count = time.perf_counter(), 0
            pairs = tqdm(reader.read_pairs(), reader.path.name, unit=" pairs", leave=False, disable=None)
            for line_number, raw_source, raw_target, rejection in pairs:
                pair_count += 1
                source, target, key = clean_text(raw_source), clean_text(raw_target), b""
                if keeps_fuzzy and rejection is Rejection.FUZZY:
                    rejection = None
                if not (rejection := find_rejection(source, target, rejection)):
                    key = create_key(source, language)
                    pair_hashes.append(hash((source, target)))
                    if not held_out.is_full:
                        held_out.offer_key(key)
                spool.write(key + f"\t{rejection or ''}\t{reader_index}\t{line_number}\t{source}\t{target}\n".encode())
            logger.info(f"read {pair_count:,} pairs from {reader.path} in {time.perf_counter() - start_time:.1f} s")
    return pair_hashes


def _find_duplicates(pair_hashes: array) -> np.ndarray:
    """Return whether each hash has occurred earlier. `pair_hashes` is sorted in place, to save memory."""
    hashes = np.frombuffer(pair_hashes, np.int64)
    order = hashes.argsort(kind="stable")
    hashes.sort()
    is_duplicate = np.zeros(len(hashes), bool)
    is_duplicate[order[1:]] = hashes[1:] == hashes[:-1]
    return is_duplicate


def _write_splits(
    directory: Path,
    readers: Sequence[CorpusReader],
    held_out_splits: Sequence[str],
    is_duplicate: np.ndarray,
    splits_by_letters: Mapping[bytes, str],
    held_out_keys: Sequence[bytes],
) -> SplitCorpus:
    """Distribute the spool's lines. A training pair is rejected if it is a neighbor of one of `held_out_keys`."""
    corpus = SplitCorpus(
        directory, dict.fromkeys(["train", *held_out_splits], 0), dict.fromkeys(map(str, Rejection), 0)
    )
    neighbors, duplicate_flags = NeighborIndex(held_out_keys), iter(is_duplicate.data)
    file_names = [_format_cell(clean_text(str(reader.path)).encode()) for reader in readers]
    held_out_counts: Counter[bytes] = Counter()
    with ExitStack() as stack:
        streams = {
            split: [stack.enter_context(corpus.get_text_path(split, side).open("wb")) for side in (0, 1)]
            for split in corpus.split_sizes
        }
        rejected = stack.enter_context((directory / "rejected").open("wb"))
        rejected.write(_REJECTED_HEADER)
        for line in stack.enter_context((directory / "spool").open("rb")):
            key, declared_rejection, reader_index, line_number, source, target_line = line.split(b"\t")
            split, rejection = "train", ""
            if declared_rejection:
                rejection = declared_rejection.decode()
            elif next(duplicate_flags):
                rejection = Rejection.DUPLICATE
            elif (letters := key.translate(None, b" ")) in splits_by_letters:
                split = splits_by_letters[letters]
                held_out_counts[letters] += 1
                rejection = Rejection.NEAR_HELD_OUT if held_out_counts[letters] > _MAX_PAIRS_PER_SOURCE else ""
            elif neighbors.has_neighbor(key):
                rejection = Rejection.NEAR_HELD_OUT
            if rejection:
                corpus.rejection_counts[rejection] += 1
                texts = _format_cell(source), _format_cell(target_line[:-1])
                rejected.write(
                    b"\t".join([rejection.encode(), file_names[int(reader_index)], line_number, *texts]) + b"\n"
                )
            else:
                corpus.split_sizes[split] += 1
                source_stream, target_stream = streams[split]
                source_stream.write(source + b"\n")
                target_stream.write(target_line)
    return corpus


def _format_cell(text: bytes) -> bytes:
    """Return a TSV cell that a spreadsheet reads as text, and never as a formula."""
    if len(text) > _MAX_QUOTED_LENGTH:
        text = text[:_MAX_QUOTED_LENGTH].decode(errors="ignore").encode() + b"..."
    if _SPREADSHEET_SYNTAX.match(text):
        text = b"'" + text
    return b'"' + text.replace(b'"', b'""') + b'"' if b'"' in text else text


def _report_counts(corpus: SplitCorpus, paths: Sequence[Path]) -> None:
    counts = format_list(f"{count:,} {reason}" for reason, count in corpus.rejection_counts.items() if count)
    if not corpus.split_sizes["train"]:
        remedy = "; --keep-fuzzy accepts fuzzy pairs" if corpus.rejection_counts[Rejection.FUZZY] else ""
        names = format_list([*paths[:3], *["..."] * (len(paths) > 3)])
        raise UserError(f"there is no usable pair in {names} (rejected: {counts}){remedy}")
    logger.info(f"rejected: {counts}")
    logger.info(f"kept: {format_list(f'{size:,} {split}' for split, size in corpus.split_sizes.items())}")
    for split in (split for split, size in corpus.split_sizes.items() if not size):
        logger.warning(
            f"the corpus has too few distinct sources for a {split} set; raise --hold-out, or give --{split}pref"
        )
