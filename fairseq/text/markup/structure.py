"""Deciding which elements of a fragment are not translated, and which tags are sentence boundaries."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fairseq.text.markup.tokens import Kind, Token, join_tokens, pair_tags

_XML_BLOCKS = set("br div li ol p pre ul".split())
_HTML_BLOCKS = _XML_BLOCKS | set(
    """address article aside blockquote body button caption center col colgroup datalist dd details dialog dl dt
    fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 head header hgroup hr html iframe label legend link main
    menu meta nav noscript optgroup option section select summary table tbody td template textarea tfoot th thead
    title tr""".split()
)
# Elements that may divide a sentence among themselves, with no text between them.
_FORMATTING_ELEMENTS = set("b big del em font g hi i ins mark mrk pc s small span strike strong sub sup u".split())
_VERBATIM_ELEMENTS = set("code kbd math pre samp svg var".split())
_HTML_VERBATIM_ELEMENTS = _VERBATIM_ELEMENTS | {"textarea", "tt"}
# XLIFF and TMX elements that represent the start and the end tag of another format.
_START_CODES, _END_CODES = {"bpt", "bx", "sc", "sm"}, {"ept", "ex", "ec", "em"}
_CODE_ID_ATTRIBUTES = "startref", "rid", "i", "id"
_NATIVE_CODE_ELEMENTS = {"bpt", "ept", "it", "ut"}


@dataclass
class _Scope:
    """The content of an inline element, or the content between two block-level tags."""

    parent: "_Scope | None" = None
    has_text: bool = False


def collapse_elements(tokens: Sequence[Token], is_html: bool, ignored_names: Collection[str]) -> Iterator[Token]:
    """Yield `tokens` with one token for each element that is empty or is not translated."""
    end_indices, index = pair_tags(tokens), 0
    verbatim_names = {*(_HTML_VERBATIM_ELEMENTS if is_html else _VERBATIM_ELEMENTS), *ignored_names}
    while index < len(tokens):
        token, last_index = tokens[index], index
        if token.kind is Kind.START:
            if end_indices.get(index) == index + 1:
                token, last_index = token._replace(kind=Kind.EMPTY), index + 1
            elif token.name in verbatim_names or _is_marked_verbatim(tokens, index, is_html):
                last_index = end_indices.get(index) or _find_implied_end(tokens, index, is_html)
                token = token._replace(kind=Kind.VERBATIM)
            token = token._replace(text=join_tokens(tokens[index : last_index + 1]))
        if not is_html and token.kind in (Kind.EMPTY, Kind.VERBATIM):
            token = _convert_paired_code(token, tokens[index])
        yield token
        index = last_index + 1


def _is_marked_verbatim(tokens: Sequence[Token], index: int, is_html: bool) -> bool:
    name, attributes = tokens[index].name, tokens[index].parse_attributes()
    if not is_html and name in _NATIVE_CODE_ELEMENTS:
        return True
    if not is_html and name == "ph":  # native code in XLIFF and TMX, but a translatable phrase in DITA
        has_escaped_tag = any(token.text.startswith("&lt;") for token in tokens[index + 1 : index + 2])
        return has_escaped_tag or not attributes.keys().isdisjoint(("id", "x", "type", "assoc"))
    return (
        attributes.get("translate", attributes.get("its:translate", "")).lower() == "no"
        or "notranslate" in attributes.get("class", "").split()
        or attributes.get("mtype") == "protected"
    )


def _find_implied_end(tokens: Sequence[Token], start_index: int, is_html: bool) -> int:
    """Return the index of the last token of an element without an end tag: the last before a block-level tag."""
    indices = range(start_index + 1, len(tokens))
    return next((index for index in indices if _is_block(tokens[index], is_html)), len(tokens)) - 1


def _convert_paired_code(element: Token, start_tag: Token) -> Token:
    """Return an element such as `<bpt>` or `<ec/>` as the tag that it represents, and any other unchanged."""
    if element.name not in _START_CODES and element.name not in _END_CODES:
        return element
    attributes = start_tag.parse_attributes()
    code_id = next((attributes[name] for name in _CODE_ID_ATTRIBUTES if name in attributes), "")
    return Token(Kind.START if element.name in _START_CODES else Kind.END, element.text, f"#{code_id}")


def _is_block(token: Token, is_html: bool) -> bool:
    return token.name in (_HTML_BLOCKS if is_html else _XML_BLOCKS)


def find_boundaries(tokens: Sequence[Token], is_html: bool) -> set[int]:
    """Return the indices of block-level tags, and of elements and CDATA sections that are not part of a sentence.

    An element is part of a sentence if it has text beside it or beside an inline ancestor, or if it is formatting.
    """
    end_indices = pair_tags(tokens)
    paired_ends, boundaries = set(end_indices.values()), set()
    scopes, candidates = [_Scope()], []
    for index, token in enumerate(tokens):
        if index in paired_ends:
            scopes.pop()
        if _is_block(token, is_html):
            boundaries.add(index)
            scopes[-1] = _Scope()
        elif token.kind is Kind.TEXT:
            scopes[-1].has_text |= any(map(str.isalnum, token.text))
        elif token.kind is Kind.CDATA or index in end_indices:
            candidates.append((index, scopes[-1]))
        if index in end_indices:
            scopes.append(_Scope(None if index in boundaries else scopes[-1]))
    for index, scope in candidates:  # an ancestor precedes its descendants
        scope.has_text |= bool(scope.parent and scope.parent.has_text)
        name = tokens[index].name
        if not (scope.has_text or name in _FORMATTING_ELEMENTS or name.startswith("#")):
            boundaries |= {index, end_indices.get(index, index)}
    return boundaries
