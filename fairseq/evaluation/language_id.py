"""The percentage of lines that are not in the expected language, according to Lingua."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from fairseq.errors import UserError, import_optional_library
from fairseq.text.sentences import get_iso_code

logger = logging.getLogger(__name__)


class LanguageIdentifier:
    def __init__(self, codes: Iterable[str]) -> None:
        """Detect only `codes` and English, since a model's off-target output is in a language that it knows."""
        lingua = import_optional_library("lingua", "evaluate")
        self._language_by_code: dict[str, Any] = {
            get_iso_code(language.iso_code_639_1.name): language for language in lingua.Language.all()
        }
        self._candidates = set(filter(None, map(self._get_language, [*codes, "en"])))
        self._detector = lingua.LanguageDetectorBuilder.from_languages(*self._candidates).build()

    def _get_language(self, code: str) -> Any:
        return self._language_by_code.get(get_iso_code(code))

    def compute_error_percentage(self, lines: Sequence[str], code: str) -> float | None:
        """Return the percentage of `lines` that are not in the language `code`, or None if Lingua cannot detect it.

        An empty line counts as an error. Any other line without a letter counts as correct.
        """
        if (language := self._get_language(code)) is None or len(self._candidates) < 2:
            return None
        checked_lines = [line for line in lines if not line.strip() or any(map(str.isalpha, line))]
        detected_languages = self._detector.detect_languages_in_parallel_of(checked_lines)
        return 100 * sum(detected != language for detected in detected_languages) / len(lines)


def create_language_identifier(codes: Iterable[str]) -> LanguageIdentifier | None:
    """Return None, after a warning, if Lingua is not installed."""
    try:
        return LanguageIdentifier(codes)
    except UserError:
        has_build = sys.version_info < (3, 15)  # as in setup.py
        remedy = "pip install '.[evaluate]' adds it" if has_build else "it needs Python 3.14 or earlier"
        logger.warning(f"lines in the wrong language are not counted: Lingua is not installed; {remedy}")
        return None
