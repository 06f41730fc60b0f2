"""Splitting a line into sentences, for the language codes of pretrained models."""

import pytest

from fairseq.text.sentences import join_sentences, split_line


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("deu_Latn", ["Der 1. FC Köln spielt im 21. Jahrhundert.", "Dr. Müller kam 1984.", "Wann?"]),
        ("pes_Arab", ["سلام.", "خوبی؟"]),
        ("zh_CN", ["你好。", "再见。"]),
        ("src", ["No rules."]),
    ],
)
def test_split_line_recovers_joined_sentences(language, sentences):
    assert split_line(join_sentences(sentences, language), language) == sentences
