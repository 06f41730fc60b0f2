"""The segments of XLIFF 1.2 and 2, including Trados' SDLXLIFF, and reading them as a corpus."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fairseq.config.lang_pair import LangPair
from fairseq.documents.inline_text import extract_text
from fairseq.documents.pairs import DeclaredLanguages, RawPair, Rejection, create_language_error, matches_pair
from fairseq.documents.xml_reader import XML_LANG, Element, get_local_name, iterate_elements

UNIT_NAMES = ("trans-unit", "unit")  # of versions 1.2 and 2
MACHINE_SUBSTATE = "fairseq:machine-translation"
UNTRANSLATED_STATES = ("new", "needs-translation", "initial")
_SDL_SEGMENT = "{http://sdl.com/FileTypes/SdlXliff/1.0}seg"
APPROVED_STATES = ("final", "signed-off", "reviewed")
_SUGGESTION_QUALIFIERS = ("mt-suggestion", "leveraged-mt", "fuzzy-match", "tm-suggestion")


class Segment(NamedTuple):
    container: Element  # the <trans-unit> of version 1.2, or the <segment> of version 2
    source: Element  # a <source>, or a <mrk> in a <seg-source>
    target: Element | None  # a <target>, or a <mrk> in it
    state_element: Element | None  # whose attributes hold the state: a <target> or a <segment>
    trados_definition: Element | None = None  # an <sdl:seg>

    @property
    def state(self) -> str | None:
        """The declared state, in XLIFF's terms."""
        if self.container.get("approved") == "yes":
            return "final"
        if self.trados_definition is not None:
            status, origin = self.trados_definition.get("conf", ""), self.trados_definition.get("origin")
            if status.startswith(("Draft", "Rejected")) or (not status and origin in ("mt", "nmt")):
                return "new" if origin == "source" else "needs-review-translation"
            if status or origin == "source":
                return "final" if status else "new"
        return None if self.state_element is None else self.state_element.get("state")

    @property
    def is_fuzzy(self) -> bool:
        """Whether the target is a draft or a suggestion that no translator has confirmed."""
        state, element = self.state or "", self.state_element
        if state in APPROVED_STATES:
            return False
        if state in UNTRANSLATED_STATES or state.startswith("needs-"):
            return True
        if element is None:
            return False
        is_suggestion = not state and element.get("state-qualifier") in _SUGGESTION_QUALIFIERS
        return is_suggestion or element.get("subState") == MACHINE_SUBSTATE


def find_child(element: Element, name: str) -> Element | None:
    return next(element.iterchildren(f"{{*}}{name}"), None)


def list_segment_markers(element: Element | None) -> list[Element]:
    return [] if element is None else [marker for marker in element.iter("{*}mrk") if marker.get("mtype") == "seg"]


def list_segments(unit: Element) -> list[Segment]:
    """Return the segments of a <trans-unit> or a <unit>, without alternative translations."""
    if get_local_name(unit) == "unit":
        return [
            Segment(segment, source, find_child(segment, "target"), segment)
            for segment in unit.iterchildren("{*}segment")
            if (source := find_child(segment, "source")) is not None
        ]
    children = {get_local_name(child): child for child in unit}
    source, target = children.get("source"), children.get("target")
    source_markers = list_segment_markers(children.get("seg-source"))
    target_markers = {marker.get("mid"): marker for marker in list_segment_markers(target)} if source_markers else {}
    if not source_markers or (target is not None and not target_markers and extract_text(target).strip()):
        return [] if source is None else [Segment(unit, source, target, target)]
    definitions = {definition.get("id"): definition for definition in unit.iter(_SDL_SEGMENT)}
    return [
        # Trados escapes the space in the id of a split segment, as in "3_x0020_a".
        Segment(unit, marker, target_markers.get(mid), target, definitions.get((mid or "").replace("_x0020_", " ")))
        for marker in source_markers
        for mid in [marker.get("mid")]
    ]


def is_translatable(unit: Element) -> bool:
    """The nearest `translate` attribute of the unit, its groups and its file applies."""
    values = (element.get("translate") for element in (unit, *unit.iterancestors()))
    return next(filter(None, values), "yes") != "no"


def get_language_element(unit: Element) -> tuple[Element, str, str]:
    """Return the element that declares the languages of `unit`, and the names of its two attributes for them."""
    if get_local_name(unit) == "unit":
        return unit.getroottree().getroot(), "srcLang", "trgLang"
    return next(unit.iterancestors("{*}file"), unit), "source-language", "target-language"


def get_languages(unit: Element) -> DeclaredLanguages:
    element, source_attribute, target_attribute = get_language_element(unit)
    target_code = element.get(target_attribute)
    if not target_code and (target := find_child(unit, "target")) is not None:
        target_code = target.get(XML_LANG)
    return element.get(source_attribute), target_code


def read_xliff_pairs(path: Path, pair: LangPair) -> Iterator[RawPair]:
    """Yield the segments of each <file> that has the languages of `pair`, in either direction."""
    directions: dict[DeclaredLanguages, LangPair | None] = {}
    for unit in iterate_elements(path, UNIT_NAMES):
        if (languages := get_languages(unit)) not in directions:
            matches = (direction for direction in (pair, pair.reversed) if matches_pair(direction, *languages))
            directions[languages] = next(matches, None)
        if (direction := directions[languages]) is None:
            continue
        for segment in list_segments(unit):
            source = extract_text(segment.source)
            target = "" if segment.target is None else extract_text(segment.target)
            if target.strip():
                rejection = Rejection.FUZZY if segment.is_fuzzy else None
            elif is_translatable(unit):
                rejection = Rejection.UNTRANSLATED if source.strip() else Rejection.EMPTY
            else:
                continue
            line_number = segment.source.sourceline
            yield (
                (line_number, source, target, rejection)
                if direction is pair
                else (line_number, target, source, rejection)
            )
    if directions and not any(directions.values()):
        raise create_language_error(path, pair, directions)
