"""Extracting the spans that a model cannot encode, and restoring them in its output."""

import unicodedata

import pytest

from fairseq.text.characters import ADDRESS, has_words
from fairseq.text.dictionary import SPECIAL_SYMBOLS, Dictionary
from fairseq.text.source_spans import SpanFinder
from fairseq.text.span_restoration import UNKNOWN, fill_unknowns, restore_spans


def split_into_characters(texts):
    return [" ".join(text) for text in texts]


@pytest.mark.parametrize(
    ("source", "model_input", "model_output", "expected"),
    [
        ("Ein Hund 🐕 läuft.", "Ein Hund läuft.", "A dog runs.", "A dog 🐕 runs."),
        ("Ein Hund läuft 🐕.", "Ein Hund läuft.", "A dog runs.", "A dog runs 🐕."),
        ("Er zahlt 50 € ein.", "Er zahlt 50 ein.", "He pays in 50 now.", "He pays in 50 € now."),
        ("Er sah Dvořák.", "Er sah Dvořák.", "He saw Dvo?ák.", "He saw Dvořák."),
        ("Er sah Dvořák.", "Er sah Dvořák.", "He saw Dvoák.", "He saw Dvořák."),
        ("Er sah Dvořák.", "Er sah Dvořák.", "He saw Dvořák's.", "He saw Dvořák's."),
        ("Er sah Pferde.", "Er sah Pferde.", "He saw horses.", "He saw horses."),
        ("Er sah Peter.", "Er sah Peter.", "He saw ?eter.", "He saw Peter."),
        ("Er sah 北京 nie.", "Er sah nie.", "He never saw ?.", "He never saw 北京."),
        ("Er sagt „ja“ dazu.", 'Er sagt "ja" dazu.', 'To that he says "yes".', "To that he says „yes“."),
        ("Er läuft！", "Er läuft.", "He runs.", "He runs！"),
        ("Er läuft...", "Er läuft...", "He runs.", "He runs..."),
        ("So geht’s.", "So geht's.", "Like this.", "Like this."),
        (unicodedata.normalize("NFD", "Er läuft."), "Er läuft.", "He runs.", "He runs."),
        ("Er läuft.", "Er läuft.", "He ? runs ?.", "He runs."),
        ("Er sah Dš.", "Er sah Dš.", "He saw D?.", "He saw Dš."),
        ("Er sah Dvořák.", "Er sah Dvořák.", "He saw Dvo? ák.", "He saw Dvořák."),
        ("Er sah Hořa nie.", "Er sah Hořa nie.", "He never saw Ho?a there.", "He never saw Hořa there."),
        ("Er sagt «ja» dazu.", 'Er sagt "ja" dazu.', 'He says "yes".', "He says «yes»."),
        ("Er sah 200 von 200½.", "Er sah 200 von.", "He saw 200 of.", "He saw 200 of 200½."),
        ("Er läuft ™ © ½.", "Er läuft.", "He runs.", "He runs ™ © ½."),
        ("Er zahlt 5 €", "Er zahlt 5", "He pays 5.", "He pays 5 €"),
        ("Er sagt:", "Er sagt", "He says.", "He says:"),
        ("Er zahlt 4,50 ein.", "Er zahlt ein.", "He pays in.", "He pays 4,50 in."),
        ("„Er läuft.“", "Er läuft.", "He runs.", "„He runs.“"),
    ],
)
def test_unknown_spans_are_extracted_and_restored(source, model_input, model_output, expected):
    """The vocabulary consists of single characters. In `model_output`, ? represents <unk>."""
    characters = "abcdefghijklmnopqrstuvwxyzäáDEHS0123456789.'\"«"
    dictionary = Dictionary([*SPECIAL_SYMBOLS, *characters, *(f"▁{character}" for character in characters)])
    finder = SpanFinder(split_into_characters, dictionary, "de", "", False)
    text, spans = finder.extract_spans(source)
    assert text == model_input
    assert restore_spans(model_output.replace("?", UNKNOWN), source, spans) == expected


def test_unknowns_are_filled_with_source_characters_missing_from_target_vocabulary():
    target_characters = set("abcdefghijklmnopqrstuvwxyzáD5.")
    source = "Dvořák zahlt 5 €."
    assert fill_unknowns(f"Dvo{UNKNOWN}ák pays {UNKNOWN}5.", source, target_characters) == "Dvořák pays €5."
    assert fill_unknowns(f"pays {UNKNOWN}5.", source, target_characters) == f"pays {UNKNOWN}5."


@pytest.mark.parametrize("address", ["anna@example.com", "https://example.com/Straße"])
def test_address_pattern_excludes_adjacent_chinese_text(address):
    text = f"请联系{address}谢谢"
    assert ADDRESS.findall(text) == [address]
    assert has_words(text)
