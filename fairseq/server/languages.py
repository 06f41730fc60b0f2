"""The languages that a model offers, under the codes that clients use, and identifying a text's language."""

import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from babel import Locale, UnknownLocaleError

from fairseq.config.data import DirectionConfig
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, format_list
from fairseq.evaluation.language_id import LanguageIdentifier
from fairseq.tasks.task import Task
from fairseq.text.characters import has_words
from fairseq.text.language_codes import find_equivalent_code, find_matching_codes, format_language_tag

_LANGUAGE_CODE = re.compile(r"\w[\w+@-]{0,39}", re.ASCII)
_TAG = re.compile(r"<[^<>]*>")
_MAX_LISTED_CODES = 30
_DETECTION_CHARACTERS = 2000  # of a text, that identify its language

get_public_code = lru_cache(maxsize=4096)(format_language_tag)


class Detection(NamedTuple):
    language: str
    confidence: float  # from 0 to 100


class LanguageTable:
    """The languages of a task, in the model's codes. -s and -t replace those of their side."""

    def __init__(self, task: Task, config: DirectionConfig) -> None:
        self._task = task
        sources, targets = task.list_languages("encoder"), task.list_languages("decoder")
        if task.pretrained and not task.pretrained.source_languages:  # it accepts any source language
            sources = sorted({*sources, *targets})
        self.sources = (config.source_lang,) if config.source_lang else tuple(sources)
        self.targets = (config.target_lang,) if config.target_lang else tuple(targets)

    def resolve_source(self, code: str) -> str:
        return _resolve_code(code, self.sources, "source")

    def resolve_target(self, code: str) -> str:
        return _resolve_code(code, self.targets, "target")

    @cached_property
    def public_pairs(self) -> list[LangPair]:
        pairs = (LangPair(source, target) for source, target in product(self.sources, self.targets) if source != target)
        public_pairs = (LangPair(*map(get_public_code, pair.languages)) for pair in pairs if self._can_translate(pair))
        return [pair for pair in dict.fromkeys(public_pairs) if pair.source != pair.target]

    def _can_translate(self, pair: LangPair) -> bool:
        try:
            if not self._task.pretrained:  # a pretrained model translates between all its languages
                self._task.require_translatable(pair)
        except UserError:
            return False
        registry = self._task.adapters
        return any(registry.describe_missing(pair, domain) is None for domain in registry.file_domains or (None,))


def validate_language_code(code: str) -> str:
    if not _LANGUAGE_CODE.fullmatch(code):
        raise UserError(f"{code[:40]!r} is not a language code")
    return code


@lru_cache(maxsize=4096)
def _resolve_code(code: str, known_codes: tuple[str, ...], side_name: str) -> str:
    """`EN-US` and `en_GB` select `en` or `eng_Latn`, unless the model has that variant."""
    folded_code = validate_language_code(code).lower()
    matches = [known for known in known_codes if known.lower() == folded_code]
    matches += [known for known in known_codes if get_public_code(known).lower() == folded_code]
    if match := matches[0] if matches else find_equivalent_code(code, known_codes):
        return match
    if len(public_matches := set(map(get_public_code, matches := find_matching_codes(code, known_codes)))) == 1:
        return matches[0]
    choices = sorted(public_matches or set(map(get_public_code, known_codes)))
    hint = f"; choose from {format_list(choices)}" if len(choices) <= _MAX_LISTED_CODES else ""
    raise UserError(f"the {side_name} language {code} is {'ambiguous' if matches else 'not supported'}{hint}")


@cache
def get_language_name(public_code: str) -> str:
    """Return the English name, or `public_code` if there is none."""
    try:
        return Locale.parse(public_code, sep="-", resolve_likely_subtags=False).english_name or public_code
    except (ValueError, UnknownLocaleError):
        return Locale("en").languages.get(public_code.partition("-")[0], public_code)


class _SourceIdentifier(LanguageIdentifier):
    def __init__(self, codes: Sequence[str]) -> None:
        super().__init__(codes)
        self._codes = {language: code for code in reversed(codes) if (language := self._get_language(code))}

    def detect_language(self, text: str) -> Detection | None:
        for result in self._detector.compute_language_confidence_values(text):  # the most probable is first
            if result.value and result.language in self._codes:
                return Detection(self._codes[result.language], round(100 * result.value, 1))
        return None


_get_identifier = lru_cache(maxsize=64)(_SourceIdentifier)


def detect_language(text: str, codes: tuple[str, ...]) -> Detection:
    """Choose among `codes`. A text without words needs no translation, so it gets the first, with confidence 0."""
    if len(codes) == 1:
        return Detection(codes[0], 100.0)
    if not has_words(sample := _TAG.sub(" ", text).strip()[:_DETECTION_CHARACTERS]):
        return Detection(codes[0], 0.0)
    try:
        identifier = _get_identifier(codes)
    except UserError:
        raise UserError("name the source language: this server lacks Lingua, which identifies languages") from None
    if (detection := identifier.detect_language(sample)) is None:
        raise UserError("name the source language: the text is not identified as any that the model supports")
    return detection
