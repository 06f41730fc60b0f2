"""Splitting a fragment into runs of text with inline tags, and markup that is copied."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html.entities import html5
from itertools import groupby

from fairseq.config.markup import MarkupConfig
from fairseq.errors import UserError
from fairseq.text.characters import count_visible_characters, has_words
from fairseq.text.markup.structure import collapse_elements, find_boundaries
from fairseq.text.markup.tokens import CDATA_END, CDATA_START, Kind, Token, join_tokens, pair_tags, tokenize_fragment
from fairseq.text.placeholders import create_marker, mask_items, unmask_items

MAX_INLINE_DEPTH = 100

_ENTITY = re.compile(r"(&(?:#[0-9]{1,8}|#[xX][0-9a-fA-F]{1,8}|[^\W\d][\w.-]*+);)")
# The entities that HTML also accepts without a semicolon, as in `&copy 2020`, but not in a URL's `&copy=1`.
_UNTERMINATED_ENTITY = re.compile(r"&(?:[A-Za-z]++[1-4]*+|#[0-9]{1,8}+)(?![\w;=])")
_LINE_BREAK = re.compile(r"(\r\n?|\n)")
_EDGE_SPACE = re.compile(r"(?:\s|&nbsp;|&#160;|&#[xX][aA]0;)++")
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0e-\x1b\ufffe\uffff]")  # XML does not allow them


@dataclass(eq=False)
class Element:
    """An inline element. A comment, an empty element or an unpaired tag has only a `start_tag`."""

    start_tag: str
    start: int  # `start` and `end` count the non-whitespace characters of the run's text before its tags
    end: int
    end_tag: str = ""
    children: list["Element"] = field(default_factory=list)
    precedes_word: bool = False  # for an element without text: whether it belongs to the next word or to the previous


@dataclass
class Run:
    """The text between two boundaries, which is translated without its tags."""

    text: str  # unescaped, with markers
    items: list[str]  # of the markers, escaped
    root: Element
    ordered_tags: list[str] | None  # if a tag is unpaired: all tags, which must keep this order
    is_cdata: bool

    def list_tag_offsets(self) -> list[int]:
        """Return the `start` and `end` of all elements, sorted."""
        elements = list(self.root.children)
        for element in elements:
            elements += element.children
        return sorted(offset for element in elements for offset in (element.start, element.end))

    def encode_text(self, text: str) -> str:
        """Return a part of the translation escaped, and with the items of its markers."""
        text = _CONTROL_CHARACTERS.sub("", text)
        return unmask_items(text.replace(CDATA_END, "]] >") if self.is_cdata else html.escape(text, False), self.items)


def parse_fragment(fragment: str, config: MarkupConfig, is_cdata: bool = False) -> Iterator[Run | str]:
    """Yield the runs of `fragment`, and the markup and whitespace between them."""
    is_html = config.tag_handling == "html"
    ignored_names = [name.lower() if is_html else name for name in config.ignore_tags]
    tokens = list(collapse_elements(list(tokenize_fragment(fragment, is_html)), is_html, ignored_names))
    if is_html and not is_cdata and "&" in fragment:
        tokens = list(map(_terminate_entities, tokens))
    boundaries = find_boundaries(tokens, is_html)
    for is_boundary, group in groupby(enumerate(tokens), lambda entry: entry[0] in boundaries):
        group_tokens = [token for _, token in group]
        if not is_boundary:
            for line_tokens in [group_tokens] if is_html else _split_lines(group_tokens):
                yield from _parse_inline_content(line_tokens, is_cdata)
            continue
        for kind, text, _ in group_tokens:
            if kind is Kind.CDATA and text.endswith(CDATA_END):
                content = text[len(CDATA_START) : -len(CDATA_END)]
                yield from (CDATA_START, *parse_fragment(content, config, is_cdata=True), CDATA_END)
            else:
                yield text


def _split_lines(tokens: Sequence[Token]) -> list[list[Token]]:
    """Split `tokens` after each line break in their text."""
    lines: list[list[Token]] = [[]]
    for token in tokens:
        for index, text in enumerate(_LINE_BREAK.split(token.text) if token.kind is Kind.TEXT else [token.text]):
            if text:
                lines[-1].append(token._replace(text=text))
            if index % 2:
                lines.append([])
    return lines


def _parse_inline_content(tokens: Sequence[Token], is_cdata: bool) -> Iterator[Run | str]:
    """Yield the run of `tokens`, if it has words. The whitespace and tags around all of its text are copied."""
    tokens = [part for token in tokens for part in _split_edge_spaces(token)]
    end_indices, start, end = pair_tags(tokens), 0, len(tokens)
    paired_indices = {*end_indices, *end_indices.values()}

    def is_copied(index: int) -> bool:
        if tokens[index].kind is Kind.TEXT:
            return bool(_EDGE_SPACE.fullmatch(tokens[index].text))
        return index not in paired_indices and not _is_word(tokens, index)

    while start < end:
        if is_copied(start):
            start += 1
        elif is_copied(end - 1):
            end -= 1
        elif end_indices.get(start) == end - 1:
            start, end = start + 1, end - 1
        else:
            break
    run = _create_run(tokens[start:end], is_cdata)
    if has_words(run.text):
        yield from (join_tokens(tokens[:start]), run, join_tokens(tokens[end:]))
    else:
        yield join_tokens(tokens)


def _split_edge_spaces(token: Token) -> list[Token]:
    if token.kind is not Kind.TEXT:
        return [token]
    text, spaces = token.text, list(_EDGE_SPACE.finditer(token.text))
    start = spaces[0].end() if spaces and spaces[0].start() == 0 else 0
    end = max(spaces[-1].start(), start) if spaces and spaces[-1].end() == len(text) else len(text)
    return [Token(Kind.TEXT, part) for part in (text[:start], text[start:end], text[end:]) if part]


def _is_word(tokens: Sequence[Token], index: int) -> bool:
    """Return whether the markup at `index` functions as a word.

    An empty element does, unless it touches a word on only one side, as a start or end tag would.
    """
    if tokens[index].kind is not Kind.EMPTY:
        return tokens[index].kind in (Kind.VERBATIM, Kind.CDATA)
    follows_word = index > 0 and tokens[index - 1].text[-1].isalnum()
    precedes_word = index + 1 < len(tokens) and tokens[index + 1].text[0].isalnum()
    return follows_word == precedes_word and tokens[index].name != "wbr"


def _create_run(tokens: Sequence[Token], is_cdata: bool) -> Run:
    end_indices = pair_tags(tokens)
    paired_ends, is_balanced = set(end_indices.values()), True
    parts, items, tags = list[str](), list[str](), list[str]()
    open_elements, offset = [Element("", 0, 0)], 0
    for index, token in enumerate(tokens):
        if token.kind is Kind.TEXT or _is_word(tokens, index):
            is_text = token.kind is Kind.TEXT
            parts.append(_decode_text(token.text, items, is_cdata) if is_text else create_marker(token.text, items))
            offset += count_visible_characters(parts[-1])
            continue
        tags.append(token.text)
        if index in paired_ends:
            element = open_elements.pop()
            element.end, element.end_tag = offset, token.text
            continue
        follows_space = not parts or parts[-1][-1:].isspace()
        element = Element(token.text, offset, offset, precedes_word=follows_space)
        open_elements[-1].children.append(element)
        if index in end_indices:
            open_elements.append(element)
            if len(open_elements) > MAX_INLINE_DEPTH + 1:
                raise UserError(f"inline elements are nested more than {MAX_INLINE_DEPTH} levels deep")
        elif token.kind in (Kind.START, Kind.END):
            is_balanced = False
    open_elements[0].end = offset
    return Run("".join(parts), items, open_elements[0], None if is_balanced else tags, is_cdata)


def _terminate_entities(token: Token) -> Token:
    def add_semicolon(match: re.Match[str]) -> str:
        return f"{match[0]};" if match[0][1] == "#" or match[0][1:] in html5 else match[0]

    return (
        token._replace(text=_UNTERMINATED_ENTITY.sub(add_semicolon, token.text)) if token.kind is Kind.TEXT else token
    )


def _decode_text(text: str, items: list[str], is_cdata: bool) -> str:
    """Return `text` unescaped, with markers for its placeholders, its addresses and its undefined entities."""
    parts, decoded_parts = list[str](), list[str]()

    def flush_text() -> None:
        first_index = len(items)
        parts.append(mask_items("".join(decoded_parts), items))
        if not is_cdata:
            items[first_index:] = [html.escape(item, False) for item in items[first_index:]]
        decoded_parts.clear()

    for index, part in enumerate(_ENTITY.split(text)):
        if index % 2 and (is_cdata or not (part[1] == "#" or part[1:] in html5)):
            flush_text()
            parts.append(create_marker(part, items))
        else:
            decoded_parts.append(html.unescape(part) if index % 2 else part)
    flush_text()
    return "".join(parts)
