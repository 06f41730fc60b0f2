"""The percentage of translations that are in the wrong language."""

import pytest
from helpers import read_lines

from fairseq.evaluation.language_id import LanguageIdentifier


def test_wrong_language_percentage(raw):
    pytest.importorskip("lingua", reason="Lingua has no build for this Python")
    identifier = LanguageIdentifier(["deu_Latn", "fr", "pes_Arab", "xx"])
    german = read_lines(raw / "test.de")
    assert identifier.compute_error_percentage(german, "deu_Latn") == 0
    assert identifier.compute_error_percentage(read_lines(raw / "test.fa"), "pes_Arab") == 0

    mixed_lines = [*german[:6], read_lines(raw / "test.fr")[0], read_lines(raw / "test.en")[0], "", "1984"]
    assert identifier.compute_error_percentage(mixed_lines, "deu_Latn") == 30
    assert identifier.compute_error_percentage(german, "xx") is None
