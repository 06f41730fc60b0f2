"""Splitting lines into sentences, sentences into clauses, and affixes from sentences."""

import pytest

from fairseq.text.sentences import bisect_sentence, split_affixes, split_line


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("en", ["We wait at platform 12.", "The house is old.", "Ms. Smith told me.", "Peter left."]),
        ("fr", ["M. Dupont est arrivé.", "Il dit : « Bonjour.", "Ça va ? »", "« Non. »"]),
        ("de", ["Am 3. Tag kam John F. Kennedy.", "Er war 12.", "Das ist vorbei.", "1994 kam er z. B. nicht."]),
        ("de", ["„Der Hund schläft.", "Die Katze auch.“", "„Wer?“, fragte sie.", "„Komm!“ sagte er."]),
        ("de", ["der hund ist müde.", "er kennt dr. meier bzw. die frau .", "wir nicht ."]),
        ("cs", ["Přijel 19. května.", "Bylo mu 12.", "Dům je starý."]),
        ("de", ["Er wartet auf Gleis 12.", "Morgen ist sein 12. Geburtstag."]),
        ("de", ["Der Hund läuft.[1]", "**Peter singt.**", "Die Frau liest 😀", "Der Mann auch |", "Das ist gut."]),
        ("en", ["I ❤ The Beatles.", "<p>See Vol. 2 first.</p>", "<p>Peter left.</p>"]),
        ("el", ["Τι κάνεις;", "Καλά."]),
        ("khm_Khmr", ["ខ្ញុំស្រលាញ់អ្នក។", "អ្នកសុខសប្បាយទេ?"]),
        ("en", ["See www.example.com/Index.Html or write to first.Last@example.com.", "Thanks."]),
    ],
)
def test_split_line_applies_language_specific_rules(language, expected):
    assert split_line(" ".join(expected), language) == expected


@pytest.mark.parametrize(
    "expected",
    [
        ("", "« Non. »", ""),
        ("", "Ça va ?", " »"),
        ("", 'He said "no."', " 😀"),
        ('- "', "Yes.", ""),
        ("", "$ 5 each", ""),
    ],
)
def test_split_affixes_keeps_paired_punctuation_in_the_sentence(expected):
    assert split_affixes("".join(expected)) == expected


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("One two three, four five six; seven eight.", ["One two three, four five six;", "seven eight."]),
        ("一二三四五六", ["一二三", "四五六"]),
        ("Unsplittable", ["Unsplittable"]),
    ],
)
def test_bisect_sentence_splits_at_clause_or_character_boundaries(sentence, expected):
    assert bisect_sentence(sentence) == expected
