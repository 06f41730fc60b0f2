"""Translating an XLIFF file. Segments without a translation get one, which is marked as machine output."""

import html
import re
from collections.abc import Sequence
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.documents.inline_text import NATIVE_CODE_ELEMENTS, extract_text, find_html_tags
from fairseq.documents.pairs import create_language_error, matches_pair
from fairseq.documents.rewriting import Document, Translate, Unit, get_tag_name, set_attributes
from fairseq.documents.xliff import (
    APPROVED_STATES,
    MACHINE_SUBSTATE,
    UNIT_NAMES,
    UNTRANSLATED_STATES,
    Segment,
    find_child,
    get_language_element,
    get_languages,
    is_translatable,
    list_segment_markers,
    list_segments,
)
from fairseq.documents.xml_editor import XmlEditor
from fairseq.documents.xml_reader import XML_LANG, Element, get_local_name
from fairseq.errors import UserError
from fairseq.text.language_codes import format_language_tag
from fairseq.text.markup.structure import collapse_elements
from fairseq.text.markup.tokens import Kind, tokenize_fragment

_MACHINE_MARKS = {
    "trans-unit": {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"},
    "segment": {"state": "translated", "subState": MACHINE_SUBSTATE},
    "seg": {"conf": "Draft", "origin": "mt", "origin-system": "fairseq"},
}
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_INDENTED_LINE_BREAK = re.compile(r"(?<=\S)[ \t]*+(?:\r\n|\r|\n)[ \t]++(?=\S)")
_ESCAPED_TAG = re.compile(r"&lt;(?:[^&<>]|&(?!lt;|gt;))*+(?:&gt;|>)")
_CODE_WRAPPER = re.compile(r'<(bpt|ept|ph) id="fairseq-[^"]*">([^<]*)</\1>')


def rewrite_xliff(path: Path, pair: LangPair, translate: Translate) -> Document:
    editor = XmlEditor(path)
    if (root_name := get_local_name(editor.root)) != "xliff":
        raise UserError(f"{path} is not XLIFF: its root element is <{root_name:.40}>")
    all_units = list(editor.root.iter(*(f"{{*}}{name}" for name in UNIT_NAMES)))
    units = [unit for unit in all_units if matches_pair(pair, *get_languages(unit))]
    if all_units and not units:
        raise create_language_error(path, pair, map(get_languages, all_units))
    segments_by_unit = {unit: list_segments(unit) for unit in units if is_translatable(unit)}
    replaces_copies = _is_filled_with_copies([segment for group in segments_by_unit.values() for segment in group])
    for unit, segments in segments_by_unit.items():
        translations = {}
        for segment in segments:
            if _needs_translation(segment, replaces_copies) and (
                text := _translate_segment(editor, segment, translate)
            ):
                translations[segment] = text
        if translations:
            language_element, _, attribute_name = get_language_element(unit)
            target_tag = get_languages(unit)[1] or format_language_tag(pair.target)
            if not language_element.get(attribute_name):
                editor.set_attributes(language_element, {attribute_name: target_tag})
            if unit.get("approved") == "yes":
                editor.set_attributes(unit, {"approved": "no"})
            _write_translations(editor, segments, translations, target_tag)
    return editor.create_document()


def _is_copy(segment: Segment) -> bool:
    return segment.target is not None and extract_text(segment.target).split() == extract_text(segment.source).split()


def _has_target(segment: Segment) -> bool:
    return segment.target is not None and bool(extract_text(segment.target).strip())


def _is_filled_with_copies(segments: Sequence[Segment]) -> bool:
    """Whether a tool has copied the sources into the targets, without a state that says so."""
    is_copy = [_is_copy(segment) for segment in segments if _has_target(segment) and not segment.state]
    return sum(is_copy) > max(2, 0.9 * len(is_copy), 0.5 * sum(map(_has_target, segments)))


def _needs_translation(segment: Segment, replaces_copies: bool) -> bool:
    is_locked = segment.trados_definition is not None and segment.trados_definition.get("locked") == "true"
    if is_locked or not extract_text(segment.source).strip():
        return False
    if not _has_target(segment):
        return segment.target is None or segment.state not in APPROVED_STATES
    return _is_copy(segment) and (segment.state in UNTRANSLATED_STATES if segment.state else replaces_copies)


def _translate_segment(editor: XmlEditor, segment: Segment, translate: Translate) -> str | None:
    spaces = (element.get(_XML_SPACE) for element in (segment.source, *segment.source.iterancestors()))
    fragment = editor.get_content(segment.source)
    if next(filter(None, spaces), None) != "preserve" and "<![CDATA[" not in fragment:
        fragment = _INDENTED_LINE_BREAK.sub(" ", fragment)
    translation = translate(Unit(_wrap_escaped_tags(fragment), "xml"), segment.source.sourceline)
    return translation and _CODE_WRAPPER.sub(r"\2", translation)


def _wrap_escaped_tags(fragment: str) -> str:
    """Put each HTML tag that is escaped in the text into a native-code element, so that it is placed like a tag."""
    if "&lt;" not in fragment:
        return fragment
    tags = {tag[0]: tag for tag in find_html_tags(" ".join(map(html.unescape, _ESCAPED_TAG.findall(fragment))))}
    closed_names = {tag[2].lower() for tag in tags.values() if tag[1]}

    def wrap_tag(match: re.Match[str]) -> str:
        if not (tag := tags.get(html.unescape(match[0]))):
            return match[0]
        name = "ept" if tag[1] else "bpt" if tag[2].lower() in closed_names else "ph"
        return f'<{name} id="fairseq-{tag[2].lower()}">{match[0]}</{name}>'

    tokens = collapse_elements(list(tokenize_fragment(fragment, False)), False, NATIVE_CODE_ELEMENTS)
    return "".join(_ESCAPED_TAG.sub(wrap_tag, text) if kind is Kind.TEXT else text for kind, text, _ in tokens)


def _write_translations(
    editor: XmlEditor, segments: list[Segment], translations: dict[Segment, str], target_tag: str
) -> None:
    """Write `translations`, which are those of some of one unit's `segments`."""
    if get_local_name(segments[0].source) == "mrk":
        _write_marked_segments(editor, segments, translations, target_tag)
        return
    for segment, translation in translations.items():
        marks = _MACHINE_MARKS[get_local_name(segment.container)]
        if get_local_name(segment.container) == "segment":
            editor.set_attributes(segment.container, marks)
            marks = {}
        _write_target(editor, segment.container, translation, marks, target_tag)


def _write_marked_segments(
    editor: XmlEditor, segments: list[Segment], translations: dict[Segment, str], target_tag: str
) -> None:
    """Write the <mrk> segments of a unit with a <seg-source>."""
    unit, target = segments[0].container, segments[0].state_element
    definitions = [segment.trados_definition for segment in translations if segment.trados_definition is not None]
    for definition in definitions:
        editor.set_attributes(definition, _MACHINE_MARKS["seg"])
    marks = {} if definitions else _MACHINE_MARKS["trans-unit"]
    if not list_segment_markers(target):
        replacements = {segment.source: translation for segment, translation in translations.items()}
        _write_target(editor, unit, editor.get_content(find_child(unit, "seg-source"), replacements), marks, target_tag)
        return
    editor.set_attributes(target, marks)
    offset = editor.spans[target].content_start
    for segment in segments:
        if segment.target is not None:
            offset = editor.spans[segment.target].end
            if segment in translations:
                editor.set_content(segment.target, translations[segment])
        elif segment in translations:
            start_tag = editor.get_start_tag(segment.source)
            editor.insert_text(offset, f"{start_tag}{translations[segment]}</{get_tag_name(start_tag)}>")


def _write_target(editor: XmlEditor, container: Element, content: str, marks: dict[str, str], target_tag: str) -> None:
    if (target := find_child(container, "target")) is not None:
        editor.set_attributes(target, marks)
        editor.set_content(target, content)
        return
    *_, source = sources = list(container.iterchildren("{*}source", "{*}seg-source"))
    name = f"{source.prefix}:target" if source.prefix else "target"
    attributes = {"xml:lang": target_tag} if sources[0].get(XML_LANG) else {}
    attributes |= {"xml:space": space} if (space := source.get(_XML_SPACE)) else {}
    start_tag = set_attributes(f"<{name}>", attributes | marks)
    editor.insert_text(editor.spans[source].end, f"{editor.get_indentation(source)}{start_tag}{content}</{name}>")
