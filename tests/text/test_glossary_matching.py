"""Finding a glossary's terms in sources and in translations."""

import random
import unicodedata

import pytest

from fairseq.text.glossary import Glossary, count_target_term

ENTRIES = [
    ("drive", "Laufwerk"),
    ("hard drive", "Festplatte"),
    ("IT", "EDV"),
    ("who", "wer"),
    ("Apple", "Apple"),
    ("C++", "C++"),
    ("café", "Kaffeehaus"),
    ("user's guide", "Handbuch"),
    ("硬盘", "Platte"),
]


def find_targets(entries, text):
    return [(text[match.start : match.end], match.entries[0].target) for match in Glossary(entries).find_terms(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Hard  Drive drives a drive.", [("Hard  Drive", "Festplatte"), ("drive", "Laufwerk")]),
        ("It is IT, WHO said. Who?", [("IT", "EDV"), ("Who", "wer")]),
        ("An apple from Apple", [("Apple", "Apple")]),
        ("WHO HAS A DRIVE", [("WHO", "wer"), ("DRIVE", "Laufwerk")]),
        ("C or C++, overdrive", [("C++", "C++")]),
        (unicodedata.normalize("NFD", "é café"), [(unicodedata.normalize("NFD", "café"), "Kaffeehaus")]),
        ("the user’s guide", [("user’s guide", "Handbuch")]),
        ("我的硬盘和drive坏了", [("硬盘", "Platte"), ("drive", "Laufwerk")]),
    ],
)
def test_source_terms_match_by_word_and_case(text, expected):
    assert find_targets(ENTRIES, text) == expected


def test_initial_capitals_are_ignored_if_all_entries_have_one():
    entries = [("Invoice", "Rechnung"), ("Apple", "Apple")]
    assert find_targets(entries, "an invoice for an apple") == [("invoice", "Rechnung")]


@pytest.mark.parametrize("seed", range(10))
def test_matches_equal_those_of_a_longest_first_scan(seed):
    rng = random.Random(seed)
    terms = {tuple(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(8)}
    words = rng.choices("abcd", k=60)
    remaining_words, expected = list(words), []
    for length in range(4, 0, -1):
        for index in range(len(words) - length + 1):
            if tuple(remaining_words[index : index + length]) in terms:
                remaining_words[index : index + length] = [None] * length
                expected.append((2 * index, 2 * (index + length) - 1))
    matches = Glossary((" ".join(term), "x") for term in terms).find_terms(" ".join(words))
    assert [(match.start, match.end) for match in matches] == sorted(expected)


@pytest.mark.parametrize(
    ("term", "translation", "expected_count"),
    [
        ("Brücke", "Brücken und eine Eisenbahnbrücke", 2),
        ("Ton", "in Washington", 0),
        ("IS", "Es ist der IS, nicht ISIL", 1),
        ("virtuelle Realität", "der virtuellen Realität", 1),
        ("biblioteka", "do biblioteki", 1),
        ("26", "126, 265 und 26.", 1),
        ("硬盘", "我的硬盘坏了", 1),
    ],
)
def test_target_terms_may_inflect_and_compound(term, translation, expected_count):
    assert count_target_term(term, translation) == expected_count
