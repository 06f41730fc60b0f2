"""Reading translation memories in TMX 1.1 to 1.4."""

import logging
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.documents.inline_text import extract_text
from fairseq.documents.pairs import RawPair, Rejection, create_language_error, format_candidates
from fairseq.documents.xml_reader import XML_LANG, Element, iterate_elements
from fairseq.errors import UserError
from fairseq.text.language_codes import find_matching_codes, infer_script

logger = logging.getLogger(__name__)


def read_tmx_pairs(path: Path, pair: LangPair) -> Iterator[RawPair]:
    """Yield one pair for each translation unit, whichever language the unit declares as its source."""
    selector = _VariantSelector(path, pair)
    select_indices, variant_tag, segment_tag = lru_cache(maxsize=4096)(selector.select_indices), "", ""
    for unit in iterate_elements(path, ["tu"]):
        if not variant_tag:
            variant_tag, segment_tag = (unit.tag.removesuffix("tu") + name for name in ("tuv", "seg"))
        codes, variants = [], []
        for child in unit[:]:
            if child.tag == variant_tag:
                variants.append(child)
                codes.append(child.get(XML_LANG) or child.get("lang") or "")
        try:
            source_index, target_index = select_indices(tuple(codes))
        except UserError as error:
            raise UserError(f"{path}, line {unit.sourceline}: {error}") from None
        source = "" if source_index is None else _extract_segment(variants[source_index], segment_tag)
        if target_index is None:
            yield unit.sourceline, source, "", Rejection.UNTRANSLATED
        else:
            yield unit.sourceline, source, _extract_segment(variants[target_index], segment_tag), None
    selector.report_languages()


def _extract_segment(variant: Element, segment_tag: str) -> str:
    for child in variant[::-1]:  # any notes and properties precede the segment
        if child.tag == segment_tag:
            return extract_text(child)
    return ""


class _VariantSelector:
    """Selects a unit's source and target among its languages, and records which codes the file uses."""

    def __init__(self, path: Path, pair: LangPair) -> None:
        self._path, self._pair = path, pair
        self._all_codes: set[str] = set()
        self._selected_codes: dict[str, set[str]] = {language: set() for language in pair.languages}

    def select_indices(self, raw_codes: tuple[str, ...]) -> tuple[int | None, int | None]:
        codes = [code.strip().lower().replace("_", "-") for code in raw_codes]
        self._all_codes.update(filter(None, codes))
        sources, targets = (find_matching_codes(language, codes) for language in self._pair.languages)
        # With -s en-US -t en, the more specific code takes precedence.
        if len(self._pair.source) >= len(self._pair.target):
            targets = find_matching_codes(self._pair.target, (code for code in codes if code not in sources[:1]))
        else:
            sources = find_matching_codes(self._pair.source, (code for code in codes if code not in targets[:1]))
        if sources and targets:
            for language, matches in zip(self._pair.languages, (sources, targets), strict=True):
                selected_codes = self._selected_codes[language]
                selected_codes.update(matches)
                if len(matches) > 1 or len(set(map(infer_script, selected_codes))) > 1:
                    candidates = format_candidates(selected_codes)
                    raise UserError(f"{language} could be any of {candidates}; choose one with -s or -t")
        return codes.index(sources[0]) if sources else None, codes.index(targets[0]) if targets else None

    def report_languages(self) -> None:
        if self._all_codes and not self._selected_codes[self._pair.source]:
            raise create_language_error(self._path, self._pair, self._all_codes)
        for language, codes in self._selected_codes.items():
            if len(codes) > 1:
                logger.warning(
                    f"{self._path}: reading {format_candidates(codes)} as {language}; -s and -t can select one of them"
                )
