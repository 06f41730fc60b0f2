"""Parsing gettext's PO files, and reading them as a corpus.

The parser keeps each entry's line numbers and accepts repeated messages. Babel's does neither, and does not stream.
"""

import gettext
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.documents.pairs import DeclaredLanguages, RawPair, Rejection, create_language_error, matches_pair
from fairseq.documents.streams import MAX_DECLARATION_OFFSET, detect_declared_encoding, open_binary, read_text_lines
from fairseq.errors import UserError

_MAX_PLURAL_FORMS = 10
_CHARSET = re.compile(rb'"Content-Type:[^"\n]*charset=(?!CHARSET)([\w-]+)', re.IGNORECASE)
_STRING_LINE = re.compile(r'(msgctxt|msgid|msgid_plural|msgstr(?:\[\d{1,2}\])?)?\s*"((?:[^"\\]++|\\.)*+)"')
_ESCAPE = re.compile(r"\\(?:([0-7]{1,3})|x([\da-fA-F]{1,2})|(.))")
_ESCAPED_CHARACTERS = dict(zip('ntrabfv"\\', '\n\t\r\a\b\f\v"\\', strict=True))
_ESCAPE_TABLE = str.maketrans({character: f"\\{name}" for name, character in _ESCAPED_CHARACTERS.items()})


@dataclass
class Entry:
    """A message. Lines are indexed from 0."""

    strings: dict[str, str] = field(default_factory=dict)  # by keyword, as "msgid" or "msgstr[0]"
    line_ranges: dict[str, range] = field(default_factory=dict)  # by keyword
    flags: list[str] = field(default_factory=list)
    flags_index: int | None = None  # of the `#,` line
    previous_index: int | None = None  # of the first `#|` line

    @property
    def is_header(self) -> bool:
        return not self.strings["msgid"] and "msgctxt" not in self.strings

    def get_header_field(self, name: str) -> str | None:
        match = re.search(rf"^{name}:(.*)", self.strings.get("msgstr", ""), re.MULTILINE | re.IGNORECASE)
        return match[1].strip() if match else None

    def get_languages(self) -> DeclaredLanguages:
        """Return the source and target language of a header, without a modifier such as `@latin`."""
        source, target = (self.get_header_field(name) or "" for name in ("X-Source-Language", "Language"))
        return None if source in ("", "C") else source, target.partition("@")[0] or None


@dataclass(frozen=True)
class PluralForms:
    count: int = 2
    singular_index: int = 0
    plural_index: int = 1  # of the form for 5 items

    @classmethod
    def parse(cls, header_value: str | None) -> "PluralForms | None":
        """Return None for a missing or invalid value, such as a template's."""
        if not (match := re.search(r"nplurals\s*=\s*(\d{1,2})\s*;\s*plural\s*=([^;]+)", header_value or "")):
            return None
        try:
            get_index = gettext.c2py(match[2].strip())
            forms = cls(int(match[1]), get_index(1), get_index(5))
        except (ValueError, ZeroDivisionError):
            return None
        return forms if max(forms.singular_index, forms.plural_index) < forms.count <= _MAX_PLURAL_FORMS else None

    def get_source_keyword(self, index: int) -> str:
        return "msgid" if index == self.singular_index != self.plural_index else "msgid_plural"


def detect_po_encoding(path: Path) -> str:
    with open_binary(path) as stream:
        return detect_declared_encoding(stream.read(MAX_DECLARATION_OFFSET), _CHARSET, path)


def parse_entries(lines: Iterable[str], path: Path) -> Iterator[Entry]:
    """Yield the entries, except obsolete ones."""
    entry, keyword = Entry(), ""
    for index, raw_line in enumerate(lines):
        if not (line := raw_line.strip(" \t\r\n\ufeff")):
            continue
        match = _STRING_LINE.fullmatch(line)
        if not line.startswith("#") and not (match and (match[1] or keyword)):
            raise UserError(
                f"{path}, line {index + 1}: expected a comment, or a keyword and a quoted string: {line!r:.60}"
            )
        starts_entry = match[1] in ("msgctxt", "msgid") if match else keyword.startswith("msgstr")
        if starts_entry and "msgid" in entry.strings:
            yield entry
            entry, keyword = Entry(), ""
        if match:
            keyword = match[1] or keyword
            if match[1] and (
                keyword in entry.strings or (keyword not in ("msgctxt", "msgid") and "msgid" not in entry.strings)
            ):
                raise UserError(f"{path}, line {index + 1}: {keyword} has no msgid of its own")
            entry.strings[keyword] = entry.strings.get(keyword, "") + _ESCAPE.sub(_replace_escape, match[2])
            entry.line_ranges[keyword] = range(index if match[1] else entry.line_ranges[keyword].start, index + 1)
        elif line.startswith("#~") and not entry.strings:
            entry = Entry()
        elif line.startswith("#,"):
            entry.flags += [flag.strip() for flag in line[2:].split(",")]
            entry.flags_index = index
        elif line.startswith("#|") and entry.previous_index is None:
            entry.previous_index = index
    if "msgid" in entry.strings:
        yield entry


def _replace_escape(match: re.Match[str]) -> str:
    if match[3]:
        return _ESCAPED_CHARACTERS.get(match[3], match[0])
    return chr(int(match[1], 8) if match[1] else int(match[2], 16))


def quote_string(text: str) -> str:
    return f'"{text.translate(_ESCAPE_TABLE)}"'


def read_po_pairs(path: Path, pair: LangPair) -> Iterator[RawPair]:
    """Yield one pair for a message, and a second one for its plural. A catalog in `pair.source` is read in reverse."""
    forms, is_reversed = PluralForms(), False
    for entry in parse_entries(read_text_lines(path, detect_po_encoding(path)), path):
        if entry.is_header:
            forms, languages = PluralForms.parse(entry.get_header_field("Plural-Forms")) or forms, entry.get_languages()
            is_reversed = not matches_pair(pair, *languages)
            # Without a declaration, only English, which gettext recommends for msgid, is assumed to be the source.
            if is_reversed and not matches_pair(pair.reversed, languages[0] or "en", languages[1]):
                raise create_language_error(path, pair, [languages])
            continue
        keywords = {"msgstr": "msgid"}
        if "msgid_plural" in entry.strings:
            indices = forms.singular_index, forms.plural_index
            keywords = {f"msgstr[{index}]": forms.get_source_keyword(index) for index in indices}
        for target_keyword, source_keyword in keywords.items():
            source, target = entry.strings[source_keyword], entry.strings.get(target_keyword, "")
            rejection = Rejection.UNTRANSLATED if not target else Rejection.FUZZY if "fuzzy" in entry.flags else None
            line_number = entry.line_ranges[source_keyword].start + 1
            yield (line_number, target, source, rejection) if is_reversed else (line_number, source, target, rejection)
