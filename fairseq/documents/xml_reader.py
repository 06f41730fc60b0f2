"""Streaming XML parsing. A DOCTYPE is accepted, but no DTD is loaded and no entity is resolved."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from html.entities import html5
from itertools import pairwise
from pathlib import Path

from lxml import etree

from fairseq.documents.streams import detect_encoding, open_binary
from fairseq.errors import UserError

type Element = etree._Element

_DELETION_INTERVAL = 64  # in elements; deleting them one at a time is slower
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

_MAX_REFERENCE_BYTES = 24  # in UTF-16
# A reference to a control character other than a tab or a line break. `~` stands for the zero byte of UTF-16.
_CONTROL_REFERENCE = rb"&~#~(?:x~(?:0~){0,3}([1-8bcef]|1~[0-9a-f])|(?:0~){0,3}([1-8]|1~[124-9]|2~[0-9]|3~[01]))~;"
_CONTROL_REPLACEMENTS = {0x1E: b"-", 0x1F: b"&#xAD;"}  # Word's non-breaking and optional hyphens


class _ControlReferenceFilter:
    """Replaces references such as `&#x1E;`, which XML 1.0 forbids, but which CAT tools export from Word documents."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._pending_bytes = stream, b""
        self._padding = b"\0" if detect_encoding(stream.peek(4)).startswith("utf-16") else b""
        self._pattern = re.compile(_CONTROL_REFERENCE.replace(b"~", rb"\x00" * len(self._padding)), re.IGNORECASE)

    def read(self, size: int) -> bytes:
        chunk, self._pending_bytes = self._pending_bytes + self._stream.read(size), b""
        if (index := chunk.rfind(b"&", -_MAX_REFERENCE_BYTES)) > 0:  # the reference may end in the next chunk
            chunk, self._pending_bytes = chunk[:index], chunk[index:]
        return self._pattern.sub(self._replace_reference, chunk)

    def _replace_reference(self, match: re.Match[bytes]) -> bytes:
        code_point = int((match[1] or match[2]).replace(b"\0", b""), 16 if match[1] else 10)
        return self._padding.join(bytes([byte]) for byte in _CONTROL_REPLACEMENTS.get(code_point, b" "))


def iterate_elements(path: Path, names: Sequence[str]) -> Iterator[Element]:
    """Yield each complete element whose local name is in `names`, in any namespace. Such elements must not nest.

    An element's ancestors are available, with their attributes. Earlier elements are deleted from the tree, so memory
    use does not grow with the file.
    """
    for count, element in enumerate(_parse_elements(path, "end", [f"{{*}}{name}" for name in names]), 1):
        yield element
        if count % _DELETION_INTERVAL == 0:
            for node, parent in pairwise([element, *element.iterancestors()]):
                del parent[: parent.index(node)]


def read_root_name(path: Path) -> str:
    """Return the local name of the root element, without parsing the whole file."""
    return get_local_name(next(_parse_elements(path, "start", None)))


def parse_root(path: Path) -> Element:
    """Return the root element of the whole file."""
    (root,) = deque(_parse_elements(path, "end", None), maxlen=1)
    return root


def _parse_elements(path: Path, event: str, tags: Sequence[str] | None) -> Iterator[Element]:
    with open_binary(path) as stream:
        events = etree.iterparse(
            _ControlReferenceFilter(stream),
            (event,),
            tag=tags,
            resolve_entities=False,
            load_dtd=False,
            no_network=True,
            remove_comments=True,
            remove_pis=True,
            collect_ids=True,  # without it, libxml2 requests the external DTD
            huge_tree=True,  # Trados embeds the original document as one text node
        )
        try:
            for _, element in events:
                yield element
        except etree.XMLSyntaxError as error:
            first_error = next(iter(events.error_log.filter_from_fatals()), None)
            line_number, message = (first_error.line, first_error.message) if first_error else (error.lineno, error.msg)
            cause = re.sub(r", line \d+, column \d+$", "", message.strip())
            raise UserError(f"{path}, line {line_number or 1}: not well-formed XML: {cause}") from None


def get_local_name(element: Element) -> str:
    """Return the tag without its namespace, or an empty string for an entity reference."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def get_text(element: Element, replace_element: Callable[[Element], str | None] = lambda _: None) -> str:
    """Return the text of `element` and its descendants, except those for which `replace_element` returns a string.

    A standard HTML entity, such as `&nbsp;`, becomes its character. Any other reference remains literal.
    """
    parts, stack = [element.text or ""], [(iter(element), "")]  # the remaining children and the tail of each ancestor
    while stack:
        if (child := next(stack[-1][0], None)) is None:
            parts.append(stack.pop()[1])
        elif not isinstance(child.tag, str):
            parts += html5.get(f"{child.name};", child.text), child.tail or ""
        elif (replacement := replace_element(child)) is not None:
            parts += replacement, child.tail or ""
        else:
            parts.append(child.text or "")
            stack.append((iter(child), child.tail or ""))
    return "".join(parts)
