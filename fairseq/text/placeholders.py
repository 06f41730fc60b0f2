"""Masking URLs, e-mail addresses and placeholders, so that no later step can change them.

Each item becomes one private-use character, its marker. `SpanFinder` gives the model a substitute for each marker.
"""

import re

import regex

from fairseq.errors import UserError
from fairseq.text.characters import ADDRESS, MARKERS, is_unspaced

MARKER = re.compile(f"[{MARKERS}]")
_FIRST_MARKER, _MAX_ITEM_COUNT = ord(MARKERS[0]), ord(MARKERS[-1]) - ord(MARKERS[0]) + 1

_CONVERSION = r"[-+#0]?(?:\d{1,3}|\*)?(?:\.(?:\d{1,3}|\*))?(?:hh|ll|[hlzjtL])?[A-Za-z@]"
_PATH_NAME = r"[\w.$~*()%{}-]{1,255}"
# printf's space flag is excluded, because `50% sure` would match.
_PLACEHOLDER_PATTERNS = (
    rf"%(?:\d{{1,2}}\$|\([\w.-]++\)){_CONVERSION}",  # %1$s, %(name)d
    r"%%|%[A-Z_]{2,}+%",
    rf"(?<!\d)%{_CONVERSION}(?![\p{{Latin}}])|(?<!\d ?)%[sd]|%[sd]\b",  # %.2f and %dpx, but not 50%off or 5 %ige
    r"(?<!\d)%[1-9](?![.,]?\d)",  # Qt's %1
    r"\$?\{\{\{?[^{}\n]{0,200}+\}\}\}?|\{%[^{}\n]{0,200}%\}|[$%#]\{[^{}\n]{1,200}+\}",  # {{x}}, {% x %}, ${x}
    r"\{ ?[\w$.\[\]-]*+(?:[!:][^{}\n]{1,40}+|, ?(?:number|date|time)\b[^{}\n]{0,40}+)? ?\}",  # {}, {0:.2f}, {name}
    # Windows paths. A name can have spaces only if a backslash follows it, as in C:\Program Files\App.
    r"(?:\b[A-Za-z]:|\\\\[\w.$-]++|\bHK[A-Z_]++)\\"
    rf"(?:{_PATH_NAME}(?: [\p{{Lu}}(]{_PATH_NAME}){{0,3}}\\)*+(?:{_PATH_NAME}(?<=[\w*]))?",
    r"\\[nrt]",  # escape sequences
)
_ITEM = regex.compile("|".join([f"(?P<address>{ADDRESS.pattern})", *_PLACEHOLDER_PATTERNS, MARKER.pattern]))
_POSITIONAL_ARGUMENT = re.compile(rf"%{_CONVERSION}|\{{(?:[!:].*)?\}}")  # %s and {}, but neither %1$s nor {0}
# A numeric conversion, or a field with a name such as `count` or `num_files`.
_NUMERIC_ITEM = re.compile(
    r"%.*[diuf]|\{[^{}:,]*(?::[^{}%]*[df]\}|, ?number\b.*)"
    r"|\W+(?:n|num(?:_\w+)?|number|total|(?:\w+_)?count|\w+Count)\W+s?"
)
_NON_LATIN_PATH = regex.compile(r"(?:(?<=[/=_])|[#-])\p{L}(?:[\w!#-;=?-~]*[\w/=])?")
_BRACKETS = {")": "(", "]": "[", "}": "{"}


def may_have_items(text: str) -> bool:
    """A fast prefilter for `mask_items`."""
    if "%" in text or "{" in text or "://" in text or "www." in text or "\\" in text:
        return True
    return "@" in text and "@" in text.replace("@@", "")  # @@ is BPE's marker


def create_marker(item: str, items: list[str]) -> str:
    """Append `item` to `items`, and return its marker."""
    if len(items) == _MAX_ITEM_COUNT:
        raise UserError(f"a paragraph has more than {_MAX_ITEM_COUNT:,} placeholders and addresses")
    items.append(item)
    return chr(_FIRST_MARKER + len(items) - 1)


def mask_items(text: str, items: list[str], is_subwords: bool = False) -> str:
    """Return `text` with a marker for each item, which is appended to `items`. A literal marker is also an item.

    With `is_subwords`, an item must be a whole token.
    """
    parts, offset = list[str](), 0
    while match := _ITEM.search(text, offset):
        start, end = match.span()
        if match["address"]:
            start, end = _extend_address(text, start, end)
        item = text[start:end]
        is_partial_token = is_subwords and (text[start - 1 : start] + text[end : end + 1]).strip()
        parts += text[offset:start], item if is_partial_token and len(item) > 1 else create_marker(item, items)
        offset = end
    return "".join([*parts, text[offset:]])


def remove_generated_items(translation: str, source: str) -> str:
    """Remove the items of `translation` that its masked `source` does not contain."""
    return _ITEM.sub(lambda match: match[0] if match[0] in source else "", translation)


def get_numeric_markers(items: list[str]) -> frozenset[str]:
    """Return the markers of the `items` that stand for a number."""
    return frozenset(chr(_FIRST_MARKER + index) for index, item in enumerate(items) if _NUMERIC_ITEM.fullmatch(item))


def has_reordered_arguments(translation: str, items: list[str]) -> bool:
    """Whether the masked `translation` changes the order of the items that have neither a name nor a number."""
    indices = [ord(marker) - _FIRST_MARKER for marker in MARKER.findall(translation)]
    indices = [index for index in indices if index < len(items) and _POSITIONAL_ARGUMENT.fullmatch(items[index])]
    return indices != sorted(indices)


def unmask_items(text: str, items: list[str]) -> str:
    """Replace each marker with its item. A marker that the model generated has none, and is removed."""
    return MARKER.sub(lambda match: items[i] if (i := ord(match[0]) - _FIRST_MARKER) < len(items) else "", text)


def _extend_address(text: str, start: int, end: int) -> tuple[int, int]:
    """Return the range of the address `text[start:end]` with a path in another script, and with its brackets."""
    if not is_unspaced(text[start - 1 : start]) and (path := _NON_LATIN_PATH.match(text, end)):
        end = path.end()
    open_counts = {
        closer: text.count(opener, start, end) - text.count(closer, start, end) for closer, opener in _BRACKETS.items()
    }
    while open_counts.get(closer := text[end : end + 1], 0) > 0:
        open_counts[closer] -= 1
        end += 1
    return (start - 1, end + 1) if text[start - 1 : start] + text[end : end + 1] == "<>" else (start, end)
