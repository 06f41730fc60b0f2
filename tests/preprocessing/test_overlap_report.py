"""The warning about test sources that also occur in the training set."""

import tracemalloc

import numpy as np
import pytest
from helpers import run_command, write_lines
from preprocessing_support import write_corpus

from fairseq.data.data_bin import DataBin
from fairseq.data.indexed import write_sentences
from fairseq.data.overlap import report_overlap
from fairseq.utils.ragged import Ragged


@pytest.mark.parametrize("is_added_later", [False, True])
def test_overlap_between_test_and_training_sets_is_reported(tmp_path, is_added_later):
    train_prefix = write_corpus(tmp_path / "train", [("ein Hund", "a dog"), ("", ""), ("die Katze", "the cat")])
    test_rows = [("Hund ein", "a dog"), ("", ""), (" die  Katze", "cat"), ("ein", "a")]
    test_prefix = write_corpus(tmp_path / "test", test_rows)
    flags = f"-s de -t en --destdir {tmp_path}/bin"
    if is_added_later:
        assert run_command("preprocess", flags, "--trainpref", train_prefix).stderr == ""
        result = run_command("preprocess", flags, "--testpref", test_prefix)
    else:
        result = run_command("preprocess", flags, "--trainpref", train_prefix, "--testpref", test_prefix)
    (warning,) = result.stderr.splitlines()
    assert "test.de-en.de: 1 of 4 sources (25.0%) overlap with the training text, the first at line 3" in warning


def test_overlap_check_does_not_load_training_set_into_memory(tmp_path, caplog):
    train_set = Ragged(np.random.default_rng(0).integers(4, 1000, 5_000_000), np.full(500_000, 10))
    test_set = Ragged(train_set.tokens[-35:-5], np.array([5, 10, 10, 5]))
    write_sentences(tmp_path / "train.de-en.de", [train_set], 1000)
    write_sentences(tmp_path / "test.de-en.de", [test_set], 1000)
    write_lines(tmp_path / "dict.de.txt", [])
    tracemalloc.start()
    try:
        report_overlap(DataBin(tmp_path), {"test.de-en.de"})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "2 of 4 sources" in caplog.text
    assert peak_bytes < 3_000_000
