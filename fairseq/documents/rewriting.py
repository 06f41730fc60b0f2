"""What the document formats share. A format is a function that calls `translate` for each unit of a file's text.

It has no side effects, so a first call can collect the units, and a second can insert their translations.
"""

import html
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fairseq.documents.streams import create_decoding_error

LINE_ENDING = re.compile(r"\r\n|\r|\n")
_ATTRIBUTE = re.compile(r"""[\s/]*+(?P<name>[^\s=/>]++)(?:\s*+=\s*+(?P<value>"[^"]*"|'[^']*'|[^\s>]*))?""")
_TAG_NAME = re.compile(r"<([^\s/>]+)")


class Unit(NamedTuple):
    text: str
    syntax: str | None = None  # "xml" or "html" for a fragment with tags and entities; None for plain text


# Takes a unit and its line number. Returns None if the unit was skipped.
type Translate = Callable[[Unit, int], str | None]


class Document(NamedTuple):
    text: str  # with any byte order mark
    encoding: str


class Edit(NamedTuple):
    start: int
    end: int
    replacement: str


def apply_edits(text: str, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
    """Return `text[start:end]` with `edits`, which must not overlap. Insertions at one offset keep their order."""
    parts: list[str] = []
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        parts += text[start : edit.start], edit.replacement
        start = edit.end
    return "".join([*parts, text[start:end]])


def decode_document(content: bytes, encoding: str, path: Path) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise create_decoding_error(path, error) from None


def split_lines(text: str) -> list[str]:
    """Return the lines with their endings. Unlike `str.splitlines`, only CR and LF end a line."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def detect_line_ending(text: str) -> str:
    return match[0] if (match := LINE_ENDING.search(text)) else "\n"


def get_tag_name(start_tag: str) -> str:
    """Return the name as it is written, with any namespace prefix."""
    return match[1] if (match := _TAG_NAME.match(start_tag)) else ""


def iterate_attributes(start_tag: str) -> Iterator[re.Match[str]]:
    """Yield matches with the groups `name` and `value`, which includes its quotation marks."""
    offset = len(get_tag_name(start_tag)) + 1
    while match := _ATTRIBUTE.match(start_tag, offset):
        yield match
        offset = match.end()


def set_attributes(start_tag: str, values: Mapping[str, str]) -> str:
    """Replace the attributes in `values`, or append them. The rest of `start_tag` is unchanged."""
    edits, missing_values, end = [], dict(values), len(get_tag_name(start_tag)) + 1
    for match in iterate_attributes(start_tag):
        end = match.end()
        if match["value"] is not None and match["name"] in missing_values:
            quote = "'" if match["value"].startswith("'") else '"'
            edits.append(Edit(*match.span("value"), _quote_value(missing_values.pop(match["name"]), quote)))
    edits += [Edit(end, end, f" {name}={_quote_value(value, '"')}") for name, value in missing_values.items()]
    return apply_edits(start_tag, edits)


def _quote_value(value: str, quote: str) -> str:
    return quote + html.escape(value, quote=False).replace(quote, html.escape(quote)) + quote
