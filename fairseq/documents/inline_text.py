"""The plain text of a segment that has inline elements, or HTML tags in its text."""

import html
import re

from fairseq.documents.xml_reader import Element, get_local_name, get_text
from fairseq.text.placeholders import mask_items, may_have_items

# In TMX and XLIFF 1.2, these contain the original format's code, and not text.
NATIVE_CODE_ELEMENTS = frozenset({"bpt", "ept", "it", "ph", "ut"})
_STANDALONE_ELEMENTS = frozenset({"ph", "x", "cp"})
_SEPARATOR = "\0"  # of a removed tag that may have separated two words; XML cannot contain it
_SEPARATOR_BETWEEN_WORDS = re.compile(r"(?<=[\w.,:;!?])\0+(?=[^\W\u2e80-\ud7ff])")

HTML_TAG = re.compile(
    r"""<(/?)([A-Za-z][\w:.-]*+)((?:\s+[\w:-]++(?:\s*=\s*(?:"[^"<]*"|'[^'<]*'|[^\s"'<>]++))?)*+)\s*(/?)>"""
)
_LINE_BREAKING_TAGS = frozenset("br hr p div li ul ol td th tr h1 h2 h3 h4 h5 h6".split())
# Tags that occur without an end tag, including OmegaT's numbered ones. Another, as in "Press <Enter>", is text.
_UNPAIRED_TAG_NAME = re.compile(r"[biu]|em|strong|span|font|img|wbr|[a-z]{1,2}\d+")
CHARACTER_REFERENCE = re.compile(r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")


def extract_text(segment: Element) -> str:
    """Return the text of a TMX or XLIFF segment, without its inline elements and their native code."""
    return _replace_separators(get_text(segment, _replace_code)) if len(segment) else segment.text or ""


def _replace_code(element: Element) -> str | None:
    """Return what replaces an inline element, or None if its content is text."""
    name = get_local_name(element)
    if name in _STANDALONE_ELEMENTS:
        return _get_variable(element) or _SEPARATOR
    is_deleted = name == "mrk" and element.get("mtype") == "x-sdl-deleted"  # by Trados' change tracking
    return "" if is_deleted or name in NATIVE_CODE_ELEMENTS else None


def _get_variable(element: Element) -> str | None:
    """Return the variable, such as `%s` or `{name}`, for which a standalone element stands."""
    code = element.get("equiv-text") or element.get("equiv") or element.get("disp") or get_text(element)
    return code if may_have_items(code) and len(mask_items(code, [])) == 1 < len(code) else None


def _replace_separators(text: str) -> str:
    return _SEPARATOR_BETWEEN_WORDS.sub(" ", text).replace(_SEPARATOR, "") if _SEPARATOR in text else text


def find_html_tags(text: str) -> list[re.Match[str]]:
    """Return the tags in text that may or may not be HTML."""
    tags = list(HTML_TAG.finditer(text))
    closed_names = {tag[2].lower() for tag in tags if tag[1]} | _LINE_BREAKING_TAGS
    return [
        tag
        for tag in tags
        if tag[2].lower() in closed_names or tag[4] or "=" in tag[3] or _UNPAIRED_TAG_NAME.fullmatch(tag[2].lower())
    ]


def remove_html(text: str) -> str:
    """Remove the tags from `text`, and replace its character references."""
    parts, position = [], 0
    for tag in find_html_tags(text):
        parts += [text[position : tag.start()], _SEPARATOR if tag[4] or tag[2].lower() in _LINE_BREAKING_TAGS else ""]
        position = tag.end()
    text = _replace_separators("".join(parts) + text[position:])
    return CHARACTER_REFERENCE.sub(lambda match: html.unescape(match[0]), text)
