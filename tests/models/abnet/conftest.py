"""Tiny BERTs and an AB-Net that is trained on them. Nothing is downloaded."""

import pytest
from abnet_support import ABNET_FLAGS, LAST_CHECKPOINT, get_bert_flags, train_with_berts
from helpers import read_lines, run_command, write_lines
from tiny_berts import write_bert


@pytest.fixture(scope="session")
def berts(raw, cache_directory):
    """A directory with the BERTs `de` and `en`, a small corpus, and its data-bin, whose test set is the training set."""

    def write_berts_and_data(directory):
        directory.mkdir()
        for language, width in (("de", 32), ("en", 64)):
            lines = read_lines(raw / f"train.de-en.{language}")
            write_bert(directory / language, language, lines, lowercase=language == "en", width=width)
            write_lines(directory / f"train.{language}", lines[:24])
            write_lines(directory / f"valid.{language}", lines[24:40])
        prefixes = f"--trainpref {directory}/train --validpref {directory}/valid --testpref {directory}/train"
        run_command("preprocess", "-s de -t en", get_bert_flags(directory), prefixes, "--destdir", directory / "bin")

    return cache_directory("berts", write_berts_and_data)


@pytest.fixture(scope="session")
def abnet(berts, cache_directory):
    """The checkpoint of an AB-Net that has memorized its training set."""

    def train_abnet(directory):
        flags = "--dropout 0 --max-update 300 --disable-validation --save-interval 1000"
        train_with_berts(berts, ABNET_FLAGS, flags, "--save-dir", directory)

    return cache_directory("abnet", train_abnet) / LAST_CHECKPOINT
