"""A lossless tokenizer for XML and HTML fragments, which need not be well formed."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

CDATA_START, CDATA_END = "<![CDATA[", "]]>"

_VOID_ELEMENTS = set("area base br col embed hr img input link meta param source track wbr".split())
_RAW_TEXT_ENDS = {name: re.compile(rf"</{name}\s*>|\Z", re.IGNORECASE) for name in ("script", "style")}
# An unterminated comment or CDATA section extends to the end of the fragment.
_MARKUP = re.compile(
    r"(?P<cdata><!\[CDATA\[.*?(?:\]\]>|\Z))"
    r"|<!--.*?(?:-->|\Z)|<\?(?:[^<?]|\?(?!>))*+\?>|<!(?i:DOCTYPE)[^<>\[]*+\[[^\[\]]*+\]\s*>|<[!?][^<>]*+>"
    r"""|<(?P<slash>/)?(?P<name>[^\W\d][\w:.-]*+)(?=[\s/>])(?:=\s*+"[^"]*+"|=\s*+'[^']*+'|[^<>])*+>""",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""(?<![\w:.-])([\w:.-]++)\s*+=\s*+(?:"([^"]*)"|'([^']*)'|([^\s>]*))""")


class Kind(Enum):
    TEXT = auto()
    START = auto()
    END = auto()
    EMPTY = auto()  # an element without content
    COMMENT = auto()  # also a processing instruction, a declaration, or a whole script or style element
    CDATA = auto()
    VERBATIM = auto()  # a whole element whose content is not translated


class Token(NamedTuple):
    kind: Kind
    text: str  # as in the fragment
    name: str = ""  # in lower case, for HTML

    def parse_attributes(self) -> dict[str, str]:
        """Return the attributes of a start tag, by lower-case name."""
        return {name.lower(): "".join(values) for name, *values in _ATTRIBUTE.findall(self.text)}


def tokenize_fragment(fragment: str, is_html: bool) -> Iterator[Token]:
    """The texts of the tokens concatenate to `fragment`. A `<` that starts no tag is text."""
    offset = 0
    while match := _MARKUP.search(fragment, offset):
        if match.start() > offset:
            yield Token(Kind.TEXT, fragment[offset : match.start()])
        name, offset = match["name"] or "", match.end()
        name = name.lower() if is_html else name
        if not name:
            kind = Kind.CDATA if match["cdata"] else Kind.COMMENT
        elif match["slash"]:
            kind = Kind.END
        elif match[0].endswith("/>") or (is_html and name in _VOID_ELEMENTS):
            kind = Kind.EMPTY
        elif name in _RAW_TEXT_ENDS and (end_tag := _RAW_TEXT_ENDS[name].search(fragment, offset)):
            kind, offset = Kind.COMMENT, end_tag.end()
        else:
            kind = Kind.START
        yield Token(kind, fragment[match.start() : offset], name)
    if offset < len(fragment):
        yield Token(Kind.TEXT, fragment[offset:])


def join_tokens(tokens: Sequence[Token]) -> str:
    return "".join(token.text for token in tokens)


def pair_tags(tokens: Sequence[Token]) -> dict[int, int]:
    """Return the index of each start tag's end tag. The pairs are well nested, and other tags are omitted."""
    end_indices, open_indices = {}, []
    open_counts: Counter[str] = Counter()
    for index, (kind, _, name) in enumerate(tokens):
        if kind is Kind.START:
            open_indices.append(index)
            open_counts[name] += 1
        elif kind is Kind.END and open_counts[name]:
            while (open_name := tokens[start_index := open_indices.pop()].name) != name:
                open_counts[open_name] -= 1
            open_counts[name] -= 1
            end_indices[start_index] = index
    return end_indices
