"""Editing the text of an XML file at the offsets of its parsed elements, so that all other bytes are kept."""

import re
from pathlib import Path
from typing import NamedTuple

from lxml import etree

from fairseq.documents.rewriting import Document, Edit, apply_edits, decode_document, get_tag_name, set_attributes
from fairseq.documents.streams import detect_declared_encoding
from fairseq.documents.xml_reader import Element, parse_root

_ENCODING = re.compile(rb"""\A<\?xml\s[^<>]*?encoding\s*=\s*["']([\w.-]+)""")
# In well-formed XML. A DOCTYPE matches up to its internal subset, and each declaration in that matches separately.
_MARKUP = re.compile(
    r"""<!--.*?-->|<!\[CDATA\[.*?\]\]>|<\?.*?\?>|<!(?:[^"'>\[]++|"[^"]*+"|'[^']*+')*+"""
    r"""|(?P<tag><(?:[^"'>]++|"[^"]*+"|'[^']*+')*+>)""",
    re.DOTALL,
)


class Span(NamedTuple):
    start: int
    content_start: int
    content_end: int
    end: int  # equals `content_start` for an element such as <target/>


class XmlEditor:
    def __init__(self, path: Path) -> None:
        self.root = parse_root(path)
        content = path.read_bytes()
        self._encoding = detect_declared_encoding(content, _ENCODING, path)
        self.text = decode_document(content, self._encoding, path)
        self.spans = dict(zip(self.root.iter(etree.Element), _find_spans(self.text), strict=True))
        self._attributes: dict[Element, dict[str, str]] = {}
        self._contents: dict[Element, str] = {}
        self._insertions: list[Edit] = []

    def get_start_tag(self, element: Element) -> str:
        return self.text[self.spans[element].start : self.spans[element].content_start]

    def get_content(self, element: Element, replacements: dict[Element, str] | None = None) -> str:
        """Return the original content, in which `replacements` has new content for some descendants."""
        span = self.spans[element]
        edits = [
            edit for child, content in (replacements or {}).items() for edit in self._create_edits(child, {}, content)
        ]
        return apply_edits(self.text, edits, span.content_start, span.content_end)

    def get_indentation(self, element: Element) -> str:
        """Return the whitespace before `element`, from its last line ending."""
        start = self.spans[element].start
        preceding_text = self.text[self.text.rfind(">", 0, start) + 1 : start]
        return match[0] if (match := re.search(r"(?:\r\n|\r|\n)[ \t]*\Z", preceding_text)) else ""

    def set_attributes(self, element: Element, values: dict[str, str]) -> None:
        self._attributes.setdefault(element, {}).update(values)

    def set_content(self, element: Element, content: str) -> None:
        self._contents[element] = content

    def insert_text(self, offset: int, text: str) -> None:
        self._insertions.append(Edit(offset, offset, text))

    def create_document(self) -> Document:
        edits = list(self._insertions)
        for element in self._attributes.keys() | self._contents.keys():
            edits += self._create_edits(element, self._attributes.get(element, {}), self._contents.get(element))
        return Document(apply_edits(self.text, edits), self._encoding)

    def _create_edits(self, element: Element, attributes: dict[str, str], content: str | None) -> list[Edit]:
        span, start_tag = self.spans[element], set_attributes(self.get_start_tag(element), attributes)
        if content is None:
            return [Edit(span.start, span.content_start, start_tag)]
        if span.end == span.content_start:
            return [Edit(span.start, span.end, f"{start_tag[:-2].rstrip()}>{content}</{get_tag_name(start_tag)}>")]
        return [Edit(span.start, span.content_end, start_tag + content)]


def _find_spans(text: str) -> list[Span]:
    """Return the span of each element, in document order."""
    spans: list[Span] = []
    open_indices: list[int] = []
    for match in _MARKUP.finditer(text):
        if not (tag := match["tag"]):
            continue
        if tag.startswith("</"):
            index = open_indices.pop()
            spans[index] = spans[index]._replace(content_end=match.start(), end=match.end())
            continue
        if not tag.endswith("/>"):
            open_indices.append(len(spans))
        spans.append(Span(match.start(), match.end(), match.end(), match.end()))
    return spans
