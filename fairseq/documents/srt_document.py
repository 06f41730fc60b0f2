"""Translating SubRip subtitles. Cue numbers, timings and blank lines are copied."""

import re
from itertools import groupby
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.documents.rewriting import Document, Translate, decode_document, detect_line_ending, split_lines
from fairseq.documents.streams import detect_encoding
from fairseq.documents.wrapped_text import group_lines, remove_markup, translate_lines
from fairseq.errors import UserError
from fairseq.text.characters import has_words

_TIMING = re.compile(r"[\ufeff\s]*+-?\d[\d:.,\s]*+-+>\s*-?\d")
_DASH = r"[-‐–—](?!\d)\s*|>>\s*"
_LEADING_MARKUP = re.compile(r"^(?:\s|<[^<>]*>|\{\\[^{}]*\})*+")
_SPEAKER_PREFIX = re.compile(rf"{_LEADING_MARKUP.pattern}(?:{_DASH})")
_UTTERANCE_START = re.compile(rf"{_DASH}|[\[(♪♫]|[A-Z]{{2,}}:")
# After a terminator that does not end a title such as "Mr.", or after a sound description or a song.
_UTTERANCE_END = re.compile(r"""(?:(?<!\b[A-Z][a-z])(?<!\bMrs)\.|[!?。！？؟])["'”’»]?$|[\])♪♫]$""")


def rewrite_srt(path: Path, pair: LangPair, translate: Translate) -> Document:
    content = path.read_bytes()
    text = decode_document(content, encoding := detect_encoding(content), path)
    lines, line_ending = split_lines(text), detect_line_ending(text)
    is_timing = [bool(_TIMING.match(line)) for line in lines] + [False]
    if not any(is_timing) and text.strip("\ufeff \t\r\n"):
        raise UserError(f"{path} has no subtitle timing, such as 00:00:01,000 --> 00:00:02,000")
    first_index = is_timing.index(True) if any(is_timing) else len(lines)

    def is_cue_text(index: int) -> bool:
        is_cue_number = is_timing[index + 1] and lines[index].strip().lstrip("\ufeff").isdecimal()
        return index > first_index and not (is_timing[index] or is_cue_number or lines[index].isspace())

    parts = []
    for is_text, group in groupby(range(len(lines)), is_cue_text):
        indices = list(group)
        block = [lines[index] for index in indices]
        if is_text:
            cue_lines = [line.rstrip("\r\n") for line in block]
            translated_lines = _translate_cue(cue_lines, translate, indices[0] + 1)
            if translated_lines != cue_lines:
                block = [line_ending.join(translated_lines), block[-1][len(cue_lines[-1]) :]]
        parts += block
    return Document("".join(parts), encoding)


def _translate_cue(lines: list[str], translate: Translate, line_number: int) -> list[str]:
    translated_lines = []
    for first_line, *other_lines in group_lines(lines, _is_continuation):
        prefix = match[0] if (match := _SPEAKER_PREFIX.match(first_line)) else ""
        utterance = [first_line[len(prefix) :], *other_lines]
        first_line, *other_lines = translate_lines(utterance, translate, line_number) or utterance
        translated_lines += [prefix + first_line, *other_lines]
    return translated_lines


def _is_continuation(previous_line: str, line: str) -> bool:
    previous_text, text = remove_markup(previous_line), remove_markup(line)
    if not (has_words(previous_text) and any(map(str.isalnum, text))) or _UTTERANCE_START.match(text):
        return False
    has_same_style = _LEADING_MARKUP.findall(previous_line)[0] == _LEADING_MARKUP.findall(line)[0]
    is_style_open = previous_line.count("<") > 2 * previous_line.count("</")
    return text[0].islower() or ((has_same_style or is_style_open) and not _UTTERANCE_END.search(previous_text))
