"""Translating the text of subtitles and PO messages, which may have HTML tags, and line breaks within a sentence."""

import html
import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from fairseq.documents.inline_text import CHARACTER_REFERENCE, HTML_TAG, find_html_tags
from fairseq.documents.rewriting import Translate, Unit
from fairseq.text.characters import is_unspaced

# The override codes of subtitles, such as {\an8}. The model's input has an empty element for each.
_OVERRIDE_CODE = re.compile(r"\{\\[^{}]*\}")
_CODE_ELEMENT = re.compile(r'<wbr data-fairseq-code="(\d+)">')
_UNBREAKABLE = re.compile(rf"{HTML_TAG.pattern}|\{{[^{{}}]*\}}")


def remove_markup(text: str) -> str:
    return _OVERRIDE_CODE.sub("", HTML_TAG.sub("", text)).strip()


def group_lines(lines: Sequence[str], is_continuation: Callable[[str, str], bool]) -> list[list[str]]:
    """Group the lines of each sentence. `is_continuation` gets a line's predecessor and the line."""
    groups = [list(lines[:1])]
    for previous, line in pairwise(lines):
        if is_continuation(previous, line):
            groups[-1].append(line)
        else:
            groups.append([line])
    return groups


def translate_lines(lines: Sequence[str], translate: Translate, line_number: int) -> list[str] | None:
    """Translate `lines` as one text, and wrap it into as many lines if it has enough words.

    Each line keeps its indentation, and the last one its trailing whitespace.
    """
    if not (text := " ".join(line.strip() for line in lines).strip()):
        return list(lines)
    if (translation := _translate_text(text, translate, line_number)) is None:
        return None
    if translation == text:
        return list(lines)
    wrapped = _wrap_text(translation, len(lines))
    wrapped = [line[: len(line) - len(line.lstrip())] + part for line, part in zip(lines, wrapped, strict=False)]
    return [*wrapped[:-1], wrapped[-1] + lines[-1][len(lines[-1].rstrip()) :]]


def _translate_text(text: str, translate: Translate, line_number: int) -> str | None:
    codes = _OVERRIDE_CODE.findall(text)
    if not codes and CHARACTER_REFERENCE.search(text):
        return translate(Unit(text, "html"), line_number)
    if not codes and not find_html_tags(text):
        return translate(Unit(text), line_number)
    # Outside its tags, the text is literal, as in "<i>Tom & Jerry</i>".
    code_indices = iter(range(len(codes)))
    fragment = _OVERRIDE_CODE.sub(lambda _: f'<wbr data-fairseq-code="{next(code_indices)}">', text)
    fragment = _convert_text(fragment, lambda part: html.escape(part, quote=False))
    if (translation := translate(Unit(fragment, "html"), line_number)) is None:
        return None
    codes_by_index = {str(index): code for index, code in enumerate(codes)}
    return _CODE_ELEMENT.sub(
        lambda match: codes_by_index.get(match[1], match[0]), _convert_text(translation, html.unescape)
    )


def _convert_text(fragment: str, convert: Callable[[str], str]) -> str:
    """Apply `convert` to the text between the tags."""
    parts, offset = list[str](), 0
    for tag in HTML_TAG.finditer(fragment):
        parts += convert(fragment[offset : tag.start()]), tag[0]
        offset = tag.end()
    return "".join([*parts, convert(fragment[offset:])])


def _wrap_text(text: str, line_count: int) -> list[str]:
    """Break `text` into at most `line_count` lines of similar visible length."""
    if line_count == 1:
        return [text]
    is_visible = [True] * len(text)
    for match in _UNBREAKABLE.finditer(text):
        is_visible[match.start() : match.end()] = [False] * len(match[0])
    indices = [index for index in range(len(text)) if is_visible[index]]
    lines, start = list[str](), 0
    line_length = len(indices) / line_count
    breaks = [(column, index) for column, index in enumerate(indices) if _can_break_before(text, index)]
    for (column, index), (next_column, _) in pairwise([*breaks, (2 * len(text), 0)]):
        is_nearest = column + next_column >= 2 * line_length * (len(lines) + 1)
        if is_nearest and len(lines) < line_count - 1 and text[start:index].strip() and text[index:].strip():
            lines.append(text[start:index].strip())
            start = index
    return [*lines, text[start:].strip()]


def _can_break_before(text: str, index: int) -> bool:
    """A space before punctuation, as in French, is not a break."""
    if text[index] == " ":
        return text[index + 1 : index + 2] not in "!?:;»"
    return index > 0 and text[index].isalpha() and is_unspaced(text[index]) and not text[index - 1].isascii()
