"""Reading TSV and CSV files, as spreadsheets and scripts write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fairseq.config.lang_pair import LangPair
from fairseq.documents.columns import find_columns, has_column_names
from fairseq.documents.streams import get_format_suffix, read_text_lines
from fairseq.errors import UserError

_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 2000
_MAX_TITLE_ROWS = 20
_DELIMITER_DIRECTIVE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_QUOTED_TSV_CELL = re.compile(rf'(?:{_QUOTED_CELL}|[^"\t\r\n]*+)(?:[\t\r\n]|\Z)')


class Row(NamedTuple):
    line_number: int
    cells: list[str]


class ColumnPair(NamedTuple):
    line_number: int
    source: str
    target: str
    has_extra_cells: bool = False  # more than the table has columns, as after an unquoted delimiter


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows that are not blank, with stripped cells. The delimiter is a tab, semicolon, comma or `|`."""
    lines = read_text_lines(path)
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (directive := _DELIMITER_DIRECTIVE.fullmatch(sample[0])) and directive[1] in _DELIMITERS:
        delimiter, sample[0] = directive[1], ""
    else:
        delimiter = _detect_delimiter(sample, prefers_tab=get_format_suffix(path) != ".csv")
    is_quoted = delimiter != "\t" or _is_quoted_tsv("".join(sample))
    rows = _parse_quoted(chain(sample, lines), delimiter, path) if is_quoted else _split_at_tabs(chain(sample, lines))
    for line_number, cells in rows:
        if any(cells := [cell.strip() for cell in cells]):
            yield Row(line_number, cells)


def read_column_pairs(
    path: Path, pair: LangPair, columns: Sequence[str] = (), remedy: str = "name them in a header row"
) -> Iterator[ColumnPair]:
    """Yield the source and the target cell of each row below the header. A missing cell is empty.

    `columns` has the two columns' names, or their numbers from 1. Without it, the header selects them by language or
    as source and target, and a table without a header must have two columns. `remedy` ends the error message otherwise.
    """
    rows = read_rows(path)
    sample = list(islice(rows, _SAMPLE_LINES))
    if not sample:
        return
    first_index, has_header, (source_index, target_index) = _locate_columns(path, sample, pair, columns, remedy)
    header = sample[first_index].cells if has_header else None
    width = max(len(header) if header else _get_common_width(sample), source_index + 1, target_index + 1)
    for line_number, cells in chain(sample[first_index:], rows):
        if cells != header:  # concatenated files repeat the header
            cells += [""] * (width - len(cells))
            yield ColumnPair(line_number, cells[source_index], cells[target_index], any(cells[width:]))


def _locate_columns(
    path: Path, rows: list[Row], pair: LangPair, columns: Sequence[str], remedy: str
) -> tuple[int, bool, Sequence[int]]:
    """Return the index of the first row after any title, whether it is a header, and the two column indices."""
    width = _get_common_width(rows)
    first_index = next((index for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if _count_values(row) > 1), 0)
    first_row = rows[first_index]
    if columns and all(column.isdecimal() for column in columns):
        indices = [int(column) - 1 for column in columns]
        if not all(0 <= index < width for index in indices):
            raise UserError(f"{path} has columns 1 to {width}, not {' and '.join(columns)}")
        return first_index, has_column_names(first_row.cells, pair), indices
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if found := find_columns(row.cells, pair, columns, f"{path}, line {row.line_number}", remedy):
            return index, True, found
    if 2 * sum(len(row.cells) > 1 for row in rows[first_index:]) <= len(rows) - first_index:
        raise UserError(f"{path} has one column; separate the source from the target with a tab or a comma")
    value_counts = Counter(index for row in rows for index, cell in enumerate(row.cells) if cell)
    used_indices = sorted(index for index, count in value_counts.items() if 4 * count > len(rows))
    used_indices = [0, 1] if width == 2 else used_indices
    if len(used_indices) == 2 and not columns and not has_column_names(first_row.cells, pair):
        return first_index, False, used_indices
    candidates = ", ".join(f"{number} ({cell!r:.40})" for number, cell in enumerate(first_row.cells[:50], 1))
    raise UserError(
        f"{path}, line {first_row.line_number}: cannot tell which columns are {' and '.join(columns or pair.languages)}"
        f" among {candidates}; {remedy}"
    )


def _count_values(row: Row) -> int:
    return sum(map(bool, row.cells))


def _get_common_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (width > 1, widths[width], -width))


def _detect_delimiter(sample: list[str], prefers_tab: bool) -> str:
    """Return the delimiter that splits the most lines of `sample` into the same number of cells."""
    if prefers_tab and 2 * sum("\t" in line for line in sample) >= sum(not line.isspace() for line in sample):
        return "\t"

    def count_consistent_rows(delimiter: str) -> int:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # with another delimiter, a quoted cell does not end correctly
            for cells in csv.reader(sample, delimiter=delimiter, skipinitialspace=True, strict=delimiter != "\t"):
                widths[len(cells)] += len(cells) > 1
        return max(widths.values(), default=0)

    return max(_DELIMITERS, key=count_consistent_rows)


def _is_quoted_tsv(sample: str) -> bool:
    """Whether every quotation mark is part of CSV's quoting, as in a spreadsheet's export. Scripts do not quote."""
    position = 0
    while position < len(sample) and (cell := _QUOTED_TSV_CELL.match(sample, position)):
        position = cell.end()
    return '"' in sample and position == len(sample)


def _split_at_tabs(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(lines, 1):
        cells = line.rstrip("\r\n").split("\t")
        if '""' in line:  # the first quoted cell may follow the sample
            cells = [cell[1:-1].replace('""', '"') if re.fullmatch(_QUOTED_CELL, cell) else cell for cell in cells]
        yield line_number, cells


def _parse_quoted(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line_number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line_number}: a quoted cell is malformed ({error}); write a quotation mark in it as ""'
        ) from None
