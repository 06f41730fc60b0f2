"""Translating an HTML page: the text between block-level tags, and the attributes that a reader sees."""

import codecs
import html
import re
from collections.abc import Collection
from itertools import groupby
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.documents.inline_text import CHARACTER_REFERENCE
from fairseq.documents.rewriting import (
    Document,
    Translate,
    Unit,
    decode_document,
    iterate_attributes,
    set_attributes,
)
from fairseq.documents.streams import detect_declared_encoding
from fairseq.text.language_codes import format_language_tag, get_base_language
from fairseq.text.markup.structure import collapse_elements, find_boundaries
from fairseq.text.markup.tokens import Kind, Token, pair_tags, tokenize_fragment

_CHARSET = re.compile(rb"""<(?:meta\s[^<>]*?charset|\?xml\s[^<>]*?encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_TEXT_ATTRIBUTES = set(
    """alt title placeholder aria-label aria-description aria-placeholder aria-roledescription aria-valuetext""".split()
)
_TEXT_ATTRIBUTES_BY_ELEMENT = {
    "th": "abbr",
    "option": "label",
    "optgroup": "label",
    "track": "label",
    "table": "summary",
}
_TEXT_META_NAMES = set(
    "description keywords og:title og:description og:image:alt twitter:title twitter:description".split()
)
_LANGUAGE_ATTRIBUTES = "lang", "xml:lang"
# Inserted after the name of an element in another language for the duration of the translation.
_FOREIGN_MARK = ' data-fairseq-foreign translate="no"'


def rewrite_html(path: Path, pair: LangPair, translate: Translate, ignored_names: Collection[str] = ()) -> Document:
    content = path.read_bytes()
    encoding = detect_declared_encoding(content, _CHARSET, path)
    if codecs.lookup(encoding).name == "iso8859-1":  # browsers read this label as Windows-1252
        encoding = "cp1252"
    text = decode_document(content, encoding, path)
    byte_order_mark = "\ufeff" * text.startswith("\ufeff")
    rewriter = _PageRewriter(pair, translate, [name.lower() for name in ignored_names])
    return Document(byte_order_mark + rewriter.rewrite_page(text.removeprefix(byte_order_mark)), encoding)


def _parse_attributes(start_tag: str) -> dict[str, str]:
    """Return the unescaped values, by name as it is written."""
    values = {match["name"]: match["value"] or "" for match in iterate_attributes(start_tag)}
    return {name: html.unescape(value[1:-1] if value[:1] in ("'", '"') else value) for name, value in values.items()}


def _get_language(token: Token) -> str | None:
    if token.kind is not Kind.START or "lang" not in token.text.lower():
        return None
    attributes = token.parse_attributes()
    return get_base_language(attributes.get("lang") or attributes.get("xml:lang") or "")


class _PageRewriter:
    def __init__(self, pair: LangPair, translate: Translate, ignored_names: Collection[str]) -> None:
        self._translate, self._ignored_names = translate, ignored_names
        self._target_tag = format_language_tag(pair.target)
        self._source_languages = {get_base_language(pair.source)}

    def rewrite_page(self, text: str) -> str:
        tokens = list(tokenize_fragment(text, is_html=True))
        # A page's own declaration is often a template's default, so it cannot exclude the whole page.
        self._source_languages.update(_get_language(token) for token in tokens if token.name in ("html", "body"))
        for index, token in enumerate(tokens):
            if (language := _get_language(token)) and language not in self._source_languages:
                name_end = len(token.name) + 1
                tokens[index] = token._replace(text=token.text[:name_end] + _FOREIGN_MARK + token.text[name_end:])
        return self._rewrite_tokens(tokens, 1).replace(_FOREIGN_MARK, "")

    def _rewrite_tokens(self, tokens: list[Token], line_number: int) -> str:
        parts = []
        elements = list(collapse_elements(tokens, True, self._ignored_names))
        boundaries = find_boundaries(elements, True)
        for is_boundary, indices in groupby(range(len(elements)), boundaries.__contains__):
            run = [elements[index] for index in indices]
            fragment = "".join(token.text for token in run)
            translation = fragment
            if not is_boundary and any(token.kind is Kind.TEXT and not token.text.isspace() for token in run):
                first_line_number = line_number + fragment.count("\n", 0, len(fragment) - len(fragment.lstrip()))
                translation = self._translate(Unit(fragment, "html"), first_line_number) or fragment
            if translation != fragment:
                run = list(collapse_elements(list(tokenize_fragment(translation, True)), True, self._ignored_names))
                run = _restore_references(run, fragment)
            parts += [self._rewrite_token(token, line_number) for token in run]
            line_number += fragment.count("\n")
        return "".join(parts)

    def _rewrite_token(self, token: Token, line_number: int) -> str:
        """Translate the attributes of a tag, or what is translatable in an element that is otherwise copied."""
        if token.kind not in (Kind.START, Kind.EMPTY, Kind.VERBATIM) or "=" not in token.text:
            return token.text
        start_tag, *content = tokenize_fragment(token.text, True)
        parts = [self._rewrite_attributes(start_tag, line_number)]
        end_indices, index = pair_tags(content), 0
        while index < len(content):
            if index in end_indices and content[index].parse_attributes().get("translate", "").lower() == "yes":
                parts.append(self._rewrite_attributes(content[index], line_number))
                parts.append(self._rewrite_tokens(content[index + 1 : end_indices[index]], line_number))
                index = end_indices[index]
            parts.append(content[index].text)
            index += 1
        return "".join(parts)

    def _rewrite_attributes(self, tag: Token, line_number: int) -> str:
        attributes = _parse_attributes(tag.text)
        lowered = {name.lower(): value.lower() for name, value in attributes.items()}
        if lowered.get("translate") == "no" or "notranslate" in lowered.get("class", "").split():
            return tag.text
        values = {}
        for name, value in attributes.items():
            if name.lower() in _LANGUAGE_ATTRIBUTES:
                if value and get_base_language(value) in self._source_languages:
                    values[name] = self._target_tag
            elif value.strip() and _is_text_attribute(tag.name, name.lower(), lowered):
                text = " ".join(value.split())
                if (translation := self._translate(Unit(text), line_number)) and translation != text:
                    values[name] = translation
        return set_attributes(tag.text, values)


def _is_text_attribute(element_name: str, name: str, attributes: dict[str, str]) -> bool:
    if element_name == "meta":
        return name == "content" and (attributes.get("name") or attributes.get("property")) in _TEXT_META_NAMES
    if element_name == "input" and name == "value":  # the server receives the value of a named submit button
        input_type = attributes.get("type")
        return input_type in ("button", "reset") or (input_type == "submit" and "name" not in attributes)
    return element_name != "link" and (
        name in _TEXT_ATTRIBUTES or name == _TEXT_ATTRIBUTES_BY_ELEMENT.get(element_name)
    )


def _restore_references(tokens: list[Token], source: str) -> list[Token]:
    """Write a character as `source` does, if that has it only as a reference such as `&copy;`."""
    references = {html.unescape(reference): reference for reference in CHARACTER_REFERENCE.findall(source)}
    table = {
        ord(character): reference
        for character, reference in references.items()
        if len(character) == 1 and not character.isascii() and character not in source
    }
    return [token._replace(text=token.text.translate(table)) if token.kind is Kind.TEXT else token for token in tokens]
