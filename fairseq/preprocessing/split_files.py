"""fairseq-preprocess --hold-out: splitting the training files into training, validation and test files."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from fairseq.config.lang_pair import LangPair
from fairseq.data.overlap import find_members
from fairseq.errors import UserError
from fairseq.preprocessing.binarize import map_chunks
from fairseq.preprocessing.holdout import HoldoutRule, hash_sentence
from fairseq.preprocessing.raw_files import TextFile
from fairseq.utils.text_files import read_lines

logger = logging.getLogger(__name__)

_LARGE_SET_LINES = 10_000


@dataclass(frozen=True)
class _Corpus:
    """Aligned files, which one or more directions share. One language's text determines the split of each line."""

    paths: dict[str, Path]  # by language
    pairs: list[LangPair]
    directory: Path  # for its splits

    def get_split_path(self, split: str, language: str) -> Path:
        return self.directory / split / self.paths[language].name


def split_training_files(files: list[TextFile], fraction: float, directory: Path, worker_count: int) -> list[TextFile]:
    """Hold out the splits that `files` lack. Return `files` with those splits, which are written into `directory`."""
    explicit_splits = {file.split for file in files}
    rule = HoldoutRule(fraction, tuple(split for split in ("valid", "test") if split not in explicit_splits))
    corpora = _group_into_corpora([file for file in files if file.split == "train"], directory)
    corpus_counts = Counter(language for corpus in corpora for language in corpus.paths)
    key_languages: dict[Path, str] = {}
    for corpus in corpora:
        # A source language that several corpora share gives a sentence the same split in all of them.
        key_language = max((pair.source for pair in corpus.pairs), key=corpus_counts.__getitem__)
        key_languages[corpus.directory] = key_language
        _write_splits(corpus, key_language, rule, worker_count)
    result = [file for file in files if file.split != "train"]
    for language in dict.fromkeys(pair.source for corpus in corpora for pair in corpus.pairs):
        language_corpora = [corpus for corpus in corpora if language in corpus.paths]
        # Where `language` determines every split, its held-out sentences cannot be in the training text.
        is_disjoint = all(key_languages[corpus.directory] == language for corpus in language_corpora)
        leaked_hashes = (
            np.empty(0, np.uint64)
            if is_disjoint
            else _find_leaked_hashes(language_corpora, language, rule, worker_count)
        )
        for corpus in language_corpora:
            for pair in (pair for pair in corpus.pairs if pair.source == language):
                pair_files = [file for file in files if (file.split, file.pair) == ("train", pair)]
                result += [replace(file, path=corpus.get_split_path("train", file.language)) for file in pair_files]
                for split in rule.splits:
                    result += _write_held_out_set(corpus, pair_files, split, leaked_hashes, fraction)
    pair_order = list(dict.fromkeys(file.pair for file in files))
    return sorted(result, key=lambda file: (pair_order.index(file.pair), file.split != "train"))


def _group_into_corpora(training_files: list[TextFile], directory: Path) -> list[_Corpus]:
    by_stem: dict[str, list[TextFile]] = defaultdict(list)
    for file in training_files:
        by_stem[str(file.path).removesuffix(file.language)].append(file)
    return [
        _Corpus(
            {file.language: file.path for file in files},
            list(dict.fromkeys(file.pair for file in files)),
            directory / str(index),
        )
        for index, files in enumerate(by_stem.values())
    ]


def _hash_lines(language: str, lines: Iterable[str]) -> np.ndarray:
    return np.fromiter((hash_sentence(line, language) for line in lines), np.uint64)


def _hash_file(path: Path, language: str, worker_count: int) -> Iterator[np.ndarray]:
    return map_chunks(partial(_hash_lines, language), path, worker_count)


def _write_splits(corpus: _Corpus, key_language: str, rule: HoldoutRule, worker_count: int) -> None:
    hashes = chain.from_iterable(
        map(np.ndarray.tolist, _hash_file(corpus.paths[key_language], key_language, worker_count))
    )
    rows = zip(*map(read_lines, corpus.paths.values()), strict=True)
    splits = map(rule.choose_split, hashes)
    outputs = {
        split: [corpus.get_split_path(split, language) for language in corpus.paths]
        for split in ("train", *rule.splits)
    }
    line_counts = _write_rows(zip(splits, rows, strict=True), outputs)
    if not line_counts["train"]:
        raise UserError(f"--hold-out {rule.fraction:g} leaves no training line in {corpus.paths[key_language]}")


def _write_rows(rows: Iterable[tuple[str, Sequence[str]]], outputs: dict[str, list[Path]]) -> Counter[str]:
    """Write each (split, aligned lines) of `rows` to that split's `outputs`, and return the splits' line counts."""
    line_counts: Counter[str] = Counter()
    with ExitStack() as stack:
        for paths in outputs.values():
            paths[0].parent.mkdir(parents=True, exist_ok=True)
        streams = {
            split: [stack.enter_context(path.open("w", encoding="utf-8")) for path in paths]
            for split, paths in outputs.items()
        }
        for split, lines in rows:
            line_counts[split] += 1
            for stream, line in zip(streams[split], lines, strict=True):
                stream.write(line.replace("\r", " ") + "\n")  # in a short file, CR would be detected as a line ending
    return line_counts


def _find_leaked_hashes(corpora: list[_Corpus], language: str, rule: HoldoutRule, worker_count: int) -> np.ndarray:
    """Return the hashes of the held-out sentences of `language` that also occur in its training text."""

    def hash_splits(splits: Sequence[str]) -> Iterator[np.ndarray]:
        paths = [corpus.get_split_path(split, language) for corpus in corpora for split in splits]
        return chain.from_iterable(_hash_file(path, language, worker_count) for path in paths)

    held_out = np.concatenate([np.empty(0, np.uint64), *hash_splits(rule.splits)])
    return held_out[find_members(held_out, hash_splits(["train"]))]


def _write_held_out_set(
    corpus: _Corpus, pair_files: list[TextFile], split: str, leaked_hashes: np.ndarray, fraction: float
) -> list[TextFile]:
    """Write one direction's `split`, without the lines whose source has one of `leaked_hashes`."""
    pair, inputs = (
        pair_files[0].pair,
        {file.language: corpus.get_split_path(split, file.language) for file in pair_files},
    )
    outputs = {language: path.parent / str(pair) / path.name for language, path in inputs.items()}
    is_leaked = np.isin(_hash_lines(pair.source, read_lines(inputs[pair.source])), leaked_hashes)
    rows = zip(is_leaked, zip(*map(read_lines, inputs.values()), strict=True), strict=True)
    retained_rows = ((split, lines) for is_row_leaked, lines in rows if not is_row_leaked)
    line_count = _write_rows(retained_rows, {split: [*outputs.values()]})[split]
    message = f"[{pair}] held out {line_count} lines of {corpus.paths[pair.source]} as the {split} set"
    if leaked_count := int(is_leaked.sum()):
        message += f", without {leaked_count} more whose source is also in the training text"
    if not line_count:
        raise UserError(f"{message}; raise --hold-out from {fraction:g}, or pass --{split}pref")
    logger.info(message)
    if line_count > _LARGE_SET_LINES:
        logger.warning(f"[{pair}] --hold-out {fraction * 2000 / line_count:.1g} would give about 2,000 {split} lines")
    return [replace(file, split=split, path=outputs[file.language]) for file in pair_files]
