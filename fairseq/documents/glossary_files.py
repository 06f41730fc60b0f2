"""Reading glossaries: TSV, CSV, and TBX 2 and 3."""

import csv
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq.config.lang_pair import LangPair
from fairseq.documents.streams import get_format_suffix
from fairseq.documents.tables import read_column_pairs
from fairseq.documents.xml_reader import XML_LANG, Element, get_text, iterate_elements
from fairseq.errors import UserError, format_list
from fairseq.text.glossary import MAX_TERM_LENGTH, Glossary
from fairseq.text.language_codes import find_matching_codes

logger = logging.getLogger(__name__)

_TBX_SUFFIXES = (".tbx", ".tbxm", ".xml")
_TBX_STATUS_NAMES = ("administrativeStatus", "normativeAuthorization", "usageStatus", "termStatus")
_REJECTED_STATUSES = ("deprecated", "superseded", "notrecommended", "obsolete", "forbidden")

type _Concept = dict[str, list[tuple[str, str]]]  # by language code: each term, and its status in lower case


def read_glossary(path: Path, pair: LangPair) -> Glossary:
    """Return the file's entries for the languages of `pair`."""
    read_pairs = _read_tbx if get_format_suffix(path) in _TBX_SUFFIXES else _read_table
    if not (glossary := Glossary(read_pairs(path, pair))):
        raise UserError(f"{path} has no entry with both a term in {pair.source} and a term in {pair.target}")
    return glossary


def parse_glossary(text: str, delimiter: str, name: str) -> Glossary:
    """Parse TSV or CSV rows that start with a source term and a target term. Messages call `text` by `name`."""
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text.removeprefix("\ufeff"), newline=""), delimiter=delimiter, quoting=quoting)
    pairs = []
    try:
        for row in reader:
            if not any(cells := [cell.strip() for cell in row]):
                continue
            if len(cells) < 2 or not all(cells[:2]):
                raise UserError(f"{name}, line {reader.line_num}: expected a source term and a target term")
            pairs.append(_check_length(cells[0], cells[1], f"{name}, line {reader.line_num}"))
    except csv.Error as error:
        raise UserError(f"{name}, line {reader.line_num}: {error}") from None
    return Glossary(pairs)


def _check_length(source: str, target: str, location: str) -> tuple[str, str]:
    if max(len(source), len(target)) > MAX_TERM_LENGTH:
        raise UserError(f"{location}: a term has more than {MAX_TERM_LENGTH:,} characters")
    return source, target


def _read_table(path: Path, pair: LangPair) -> Iterator[tuple[str, str]]:
    incomplete_line_numbers = []
    for line_number, source, target, has_extra_cells in read_column_pairs(path, pair):
        if has_extra_cells and get_format_suffix(path) == ".csv":  # after a tab, it is a comment
            raise UserError(f"{path}, line {line_number}: too many cells; quote a term that contains the delimiter")
        if source and target:
            yield _check_length(source, target, f"{path}, line {line_number}")
        elif source or target:
            incomplete_line_numbers.append(line_number)
    if incomplete_line_numbers:
        logger.warning(
            f"{path}: skipped {len(incomplete_line_numbers):,} rows without a source term or a target term, "
            f"the first at line {incomplete_line_numbers[0]}"
        )


def _read_tbx(path: Path, pair: LangPair) -> Iterator[tuple[str, str]]:
    """Every source term of a concept maps to its target terms, preferred ones first, except those that it rejects."""
    concepts = list(map(_parse_concept, iterate_elements(path, ["termEntry", "conceptEntry"])))
    if not (codes := list(dict.fromkeys(code for concept in concepts for code in concept))):
        raise UserError(f"{path} has no TBX termEntry or conceptEntry with a language")
    source_code, target_code = (_select_code(language, codes, path) for language in pair.languages)
    for concept in concepts:
        targets = sorted(concept.get(target_code, ()), key=lambda term: not term[1].startswith("preferred"))
        for source, _ in concept.get(source_code, ()):
            for target, status in targets:
                if not status.startswith(_REJECTED_STATUSES):
                    yield _check_length(source, target, f"{path}, term {source[:40]!r}")


def _parse_concept(element: Element) -> _Concept:
    concept: _Concept = {}
    for section in element.iter("{*}langSet", "{*}langSec"):
        terms = concept.setdefault((section.get(XML_LANG) or section.get("lang") or "").lower(), [])
        for term in section.iter("{*}term"):
            if text := get_text(term).strip():
                terms.append((text, _find_status(term)))
    concept.pop("", None)
    return concept


def _find_status(term: Element) -> str:
    """A status is the type of a termNote or, in TBX 3's DCT style, the name of an element."""
    for note in term.getparent().iter("{*}termNote", *(f"{{*}}{name}" for name in _TBX_STATUS_NAMES)):
        if not note.tag.endswith("termNote") or note.get("type") in _TBX_STATUS_NAMES:
            return "".join(get_text(note).lower().split())
    return ""


def _select_code(language: str, codes: list[str], path: Path) -> str:
    matches = find_matching_codes(language, codes)
    if not matches:
        raise UserError(f"{path} has no terms in {language}; its languages are {format_list(codes)}")
    if len(matches) > 1:
        raise UserError(f"{path}: {language} could be any of {format_list(matches)}; export only one of them")
    return matches[0]
