"""Selecting the reader for each file of --corpus, and the readers of tables, JSON Lines and aligned text."""

import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from fairseq.config.documents import SUFFIXES_BY_FORMAT
from fairseq.config.lang_pair import LangPair
from fairseq.documents.columns import find_columns
from fairseq.documents.pairs import RawPair, Rejection, format_candidates
from fairseq.documents.po import read_po_pairs
from fairseq.documents.streams import get_format_suffix, open_binary, read_text_lines
from fairseq.documents.tables import read_column_pairs
from fairseq.documents.tmx import read_tmx_pairs
from fairseq.documents.xliff import read_xliff_pairs
from fairseq.documents.xml_reader import read_root_name
from fairseq.errors import UserError, format_list
from fairseq.text.language_codes import find_matching_codes
from fairseq.utils.text_files import decode_lines, require_aligned

_XML_SUFFIXES = (".tmx", ".xml", *SUFFIXES_BY_FORMAT["xliff"])
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".tsv", ".csv", ".tab")
_SIDE_NAMES = (("src", "source"), ("tgt", "trg", "target"))
_REMEDY = "choose them with --columns SOURCE,TARGET"


class CorpusReader(NamedTuple):
    path: Path  # of aligned text, the source's
    read_pairs: Callable[[], Iterator[RawPair]]


def create_readers(paths: Sequence[Path], pair: LangPair, columns: Sequence[str]) -> list[CorpusReader]:
    """Return a reader for each file or pair of aligned files, in order. No file is parsed yet."""
    readers: list[CorpusReader] = []
    aligned_paths: dict[Path, dict[int, Path]] = {}  # by stem, and then by side
    for path in dict.fromkeys(file for prefix in paths for file in _expand_prefix(prefix, pair)):
        suffix = get_format_suffix(path)
        if suffix in _XML_SUFFIXES:
            readers.append(CorpusReader(path, partial(_read_xml_pairs, path, pair)))
        elif suffix in SUFFIXES_BY_FORMAT["po"]:
            readers.append(CorpusReader(path, partial(read_po_pairs, path, pair)))
        elif suffix in _JSON_SUFFIXES:
            readers.append(CorpusReader(path, partial(_read_json_pairs, path, pair, columns)))
        elif suffix not in _TABLE_SUFFIXES and (name_parts := _parse_aligned_name(path, pair)):
            stem, side = name_parts
            paths_by_side = aligned_paths.setdefault(stem, {})
            if paths_by_side.setdefault(side, path) != path:
                raise UserError(f"{pair.languages[side]} could be {paths_by_side[side]} or {path}; give only one")
            if side == 0:
                readers.append(CorpusReader(path, partial(_read_aligned_pairs, paths_by_side)))
        elif suffix in (*_TABLE_SUFFIXES, ".txt"):
            readers.append(CorpusReader(path, partial(_read_table_pairs, path, pair, columns)))
        else:
            raise UserError(
                f"cannot tell the format of {path}: use the suffix .tmx, .xlf, .po, .tsv, .csv or .jsonl, "
                f"or .{pair.source} and .{pair.target} for aligned text"
            )
    for paths_by_side in aligned_paths.values():
        if len(paths_by_side) == 1:
            ((side, path),) = paths_by_side.items()
            raise UserError(f"{path} is aligned text: also give the file of that name in {pair.languages[1 - side]}")
    return readers


def _expand_prefix(path: Path, pair: LangPair) -> list[Path]:
    """`path` is a file, or the common prefix of two aligned files."""
    if path.is_file():
        return [path]
    if path.exists():
        raise UserError(f"{path} is not a regular file; give --corpus the names of files")
    candidates = sorted(path.parent.glob(f"{glob.escape(path.name)}.*"))
    if files := [file for file in candidates if (_parse_aligned_name(file, pair) or [None])[0] == path]:
        return files
    raise UserError(f"{path} does not exist")


def _parse_aligned_name(path: Path, pair: LangPair) -> tuple[Path, int] | None:
    """Return the stem and the side (0 for the source) of a name such as train.en, train_en.txt.gz or source.txt."""
    name = re.sub(r"(\.txt)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)
    if re.search(rf"(?<![^._-]){re.escape(pair.source)}[_-]{re.escape(pair.target)}$", name, re.IGNORECASE):
        return None  # a table, as in memory_en-de.txt
    for separator in "._-":
        stem, _, code = name.rpartition(separator)
        sides = [
            side
            for side in (0, 1)
            if code.lower() in _SIDE_NAMES[side] or find_matching_codes(pair.languages[side], [code])
        ]
        if len(sides) == 1:
            return path.parent / stem, sides[0]
    return None


def _read_xml_pairs(path: Path, pair: LangPair) -> Iterator[RawPair]:
    root_name = read_root_name(path)
    if root_name not in ("tmx", "xliff"):
        raise UserError(f"{path} is neither TMX nor XLIFF: its root element is <{root_name:.40}>")
    return read_tmx_pairs(path, pair) if root_name == "tmx" else read_xliff_pairs(path, pair)


def _read_table_pairs(path: Path, pair: LangPair, columns: Sequence[str]) -> Iterator[RawPair]:
    for line_number, source, target, has_extra_cells in read_column_pairs(path, pair, columns, _REMEDY):
        yield line_number, source, target, Rejection.MALFORMED if has_extra_cells else None


def _read_aligned_pairs(paths_by_side: dict[int, Path]) -> Iterator[RawPair]:
    source_path, target_path = paths_by_side[0], paths_by_side[1]
    source_count = target_count = 0
    for source, target in zip_longest(_read_plain_lines(source_path), _read_plain_lines(target_path)):
        if source is not None and target is not None:
            yield source_count + 1, source, target, None
        elif source_count == target_count and not (source or target or "").strip():
            continue  # a blank line at the end of one file
        source_count, target_count = source_count + (source is not None), target_count + (target is not None)
    require_aligned(source_path, source_count, target_path, target_count)


def _read_plain_lines(path: Path) -> Iterator[str]:
    with open_binary(path) as stream:
        yield from decode_lines(stream, str(path))


def _read_json_pairs(path: Path, pair: LangPair, columns: Sequence[str]) -> Iterator[RawPair]:
    @lru_cache(maxsize=1024)
    def find_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(keys[index] for index in find_columns(keys, pair, columns, str(path), _REMEDY) or ())

    unmatched_keys: set[str] | None = set()  # None after the first object with both keys
    for line_number, line in enumerate(read_text_lines(path), 1):
        if line.isspace():
            continue
        record = _parse_json_record(line, f"{path}, line {line_number}")
        if not (keys := find_keys(tuple(record))):
            if unmatched_keys is not None and len(unmatched_keys) < 1000:
                unmatched_keys.update(record)
            yield line_number, line, "", Rejection.UNTRANSLATED
            continue
        unmatched_keys = None
        source, target = ("" if record[key] is None else record[key] for key in keys)
        is_text = isinstance(source, str) and isinstance(target, str)
        yield line_number, str(source), str(target), None if is_text else Rejection.MALFORMED
    if unmatched_keys:
        raise UserError(
            f"{path}: cannot tell which keys are {format_list(columns or pair.languages)} "
            f"among {format_candidates(unmatched_keys)}; {_REMEDY}"
        )


def _parse_json_record(line: str, location: str) -> dict[str, Any]:
    """Return the line's object. Hugging Face's data sets nest the languages in `translation`, which is flattened."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "a value is too large"
        raise UserError(f"{location}: expected one JSON object on each line: {cause}") from None
    if not isinstance(record, dict):
        raise UserError(f"{location}: expected one JSON object on each line, not {line.strip()!r:.40}")
    if isinstance(record.get("translation"), dict):
        record.update(record.pop("translation"))
    return record
