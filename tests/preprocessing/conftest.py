"""Fixtures for the tests of fairseq-preprocess."""

import pytest
from helpers import write_lines


@pytest.fixture
def corpus_flags(tmp_path):
    """Write a tokenized corpus to `tmp_path/train.{de,en}`, and return its --trainpref and --destdir flags."""
    write_lines(tmp_path / "train.de", ["ein Hund", "ein Haus .", "die Katze"])
    write_lines(tmp_path / "train.en", ["a dog", "a house .", "the cat"])
    return f"--trainpref {tmp_path}/train --destdir {tmp_path}/bin"


@pytest.fixture
def bilingual_flags(corpus_flags):
    """All flags that binarize the corpus of `corpus_flags` with word dictionaries."""
    return f"-s de -t en {corpus_flags}"
