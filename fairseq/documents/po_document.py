"""Translating a PO file or template. Empty translations are filled in and flagged as fuzzy."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from babel.core import UnknownLocaleError
from babel.messages.plurals import get_plural

from fairseq.config.lang_pair import LangPair
from fairseq.documents.pairs import create_language_error, matches_pair
from fairseq.documents.po import Entry, PluralForms, detect_po_encoding, parse_entries, quote_string
from fairseq.documents.rewriting import (
    Document,
    Edit,
    Translate,
    apply_edits,
    decode_document,
    detect_line_ending,
    split_lines,
)
from fairseq.documents.wrapped_text import group_lines, remove_markup, translate_lines
from fairseq.errors import UserError
from fairseq.text.language_codes import format_language_tag, get_base_language


class _Editor:
    """Collects edits by line index."""

    def __init__(self, text: str) -> None:
        self.lines, self._text, self._line_ending = split_lines(text), text, detect_line_ending(text)
        self._offsets = [0, *accumulate(map(len, self.lines))]
        self._offsets[0] = int(text.startswith("\ufeff"))
        self._edits: list[Edit] = []

    def _get_line_end(self, index: int) -> int:
        return self._offsets[index + 1] - len(self.lines[index]) + len(self.lines[index].rstrip("\r\n"))

    def replace_lines(self, indices: range, lines: list[str]) -> None:
        start, end = self._offsets[indices.start], self._get_line_end(indices[-1])
        self._edits.append(Edit(start, end, self._line_ending.join(lines)))

    def delete_lines(self, indices: range) -> None:
        self._edits.append(Edit(self._get_line_end(indices.start - 1), self._get_line_end(indices[-1]), ""))

    def insert_before(self, index: int, line: str) -> None:
        self._edits.append(Edit(self._offsets[index], self._offsets[index], line + self._line_ending))

    def insert_after(self, index: int, lines: list[str]) -> None:
        end = self._get_line_end(index)
        self._edits.append(Edit(end, end, "".join(self._line_ending + line for line in lines)))

    def get_text(self) -> str:
        return apply_edits(self._text, self._edits)


def rewrite_po(path: Path, pair: LangPair, translate: Translate) -> Document:
    encoding = detect_po_encoding(path)
    editor = _Editor(decode_document(path.read_bytes(), encoding, path))
    entries = list(parse_entries(editor.lines, path))
    default_rule = _get_plural_rule(pair.target)
    forms = PluralForms.parse(default_rule) or PluralForms()
    has_plurals = any("msgid_plural" in entry.strings for entry in entries)
    for entry in entries:
        if not entry.is_header:
            _translate_entry(editor, entry, forms, translate)
            continue
        if not matches_pair(pair, *entry.get_languages()):
            raise create_language_error(path, pair, [entry.get_languages()])
        declared_forms = PluralForms.parse(entry.get_header_field("Plural-Forms"))
        forms = declared_forms or forms
        _complete_header(editor, entry, pair.target, default_rule if has_plurals and not declared_forms else None)
    text = editor.get_text()
    try:
        text.encode(encoding)
    except UnicodeEncodeError as error:
        raise UserError(
            f"{path}: its charset {encoding} cannot encode the translation's {text[error.start]!r}; "
            "convert the file with msgconv --to-code=UTF-8"
        ) from None
    return Document(text, encoding)


def _get_plural_rule(language: str) -> str:
    try:
        return get_plural(get_base_language(language) or "en").plural_forms
    except (UnknownLocaleError, ValueError):
        return get_plural("en").plural_forms


def _complete_header(editor: _Editor, header: Entry, language: str, plural_rule: str | None) -> None:
    """Fill in the placeholders of a template, without which gettext rejects the translations."""
    if not (indices := header.line_ranges.get("msgstr")):
        return
    replacements = {
        r"charset=CHARSET\b": "charset=UTF-8",
        r'(?<=")Language: *(?=\\n)': f"Language: {format_language_tag(language).replace('-', '_')}",
    }
    if plural_rule:
        replacements["nplurals=INTEGER; plural=EXPRESSION;"] = plural_rule
    lines = [editor.lines[index].rstrip("\r\n") for index in indices]
    for pattern, replacement in replacements.items():
        lines = [re.sub(pattern, replacement, line) for line in lines]
    for index, line in zip(indices, lines, strict=True):
        editor.replace_lines(range(index, index + 1), [line])
    if plural_rule and header.get_header_field("Plural-Forms") is None and header.strings["msgstr"].endswith("\n"):
        editor.insert_after(indices[-1], [quote_string(f"Plural-Forms: {plural_rule}\n")])


def _translate_entry(editor: _Editor, entry: Entry, forms: PluralForms, translate: Translate) -> None:
    translations = {
        keyword: _translate_message(entry.strings[source_keyword], translate, entry.line_ranges["msgid"].start + 1)
        for keyword, source_keyword in _list_missing_keywords(entry, forms)
    }
    if not any(translations.values()):
        return
    _write_translations(editor, entry, {keyword: text or "" for keyword, text in translations.items()}, forms)
    if "fuzzy" in entry.flags:
        return
    if (index := entry.flags_index) is not None:
        flags = editor.lines[index].strip("\ufeff \t\r\n").removeprefix("#,")
        editor.replace_lines(range(index, index + 1), [f"#, fuzzy,{flags}".rstrip(",")])
    else:
        first_index = min(indices.start for indices in entry.line_ranges.values())
        editor.insert_before(first_index if entry.previous_index is None else entry.previous_index, "#, fuzzy")


def _list_missing_keywords(entry: Entry, forms: PluralForms) -> Iterator[tuple[str, str]]:
    """Yield the keyword of each missing translation, and that of its source."""
    keywords = {"msgstr": "msgid"}
    if "msgid_plural" in entry.strings:
        keywords = {f"msgstr[{index}]": forms.get_source_keyword(index) for index in range(forms.count)}
    return ((keyword, source) for keyword, source in keywords.items() if not entry.strings.get(keyword))


def _write_translations(editor: _Editor, entry: Entry, translations: Mapping[str, str], forms: PluralForms) -> None:
    last_index = max(indices[-1] for indices in entry.line_ranges.values())
    for keyword, text in translations.items():
        parts = list(map(quote_string, re.findall(r"[^\n]*\n|[^\n]+", text) or [""]))
        lines = [f"{keyword} {parts[0]}"] if len(parts) == 1 else [f'{keyword} ""', *parts]
        if keyword in entry.line_ranges:
            editor.replace_lines(entry.line_ranges[keyword], lines)
        else:
            editor.insert_after(last_index, lines)
    # A template has two forms, and Japanese only one.
    if forms.count == 1 and entry.strings.get("msgstr[1]") == "":
        editor.delete_lines(entry.line_ranges["msgstr[1]"])


def _translate_message(message: str, translate: Translate, line_number: int) -> str | None:
    """Tabs, line breaks and the whitespace around the text are kept, as msgfmt requires of the first and last."""
    parts = re.split(r"(\t+|\r\n?)", message)
    for index in range(0, len(parts), 2):
        lines = []
        for group in group_lines(parts[index].split("\n"), _is_continuation):
            if (translated_lines := translate_lines(group, translate, line_number)) is None:
                return None
            lines += translated_lines
        parts[index] = "\n".join(lines)
    return "".join(parts)


def _is_continuation(previous_line: str, line: str) -> bool:
    """Whether a paragraph was wrapped between the lines. Short lines are items of a list."""
    previous_text = remove_markup(previous_line)
    return len(previous_text.split()) > 3 and remove_markup(line)[:1].islower() and previous_text[-1] not in ".:!?"
