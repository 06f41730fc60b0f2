"""Creating validation and test sets with `fairseq-preprocess --hold-out`."""

import random

import pytest
from helpers import get_error_message, read_directory, read_lines, run_command, write_lines
from preprocessing_support import read_binarized_lines, write_corpus

from fairseq.preprocessing.holdout import HoldoutRule, hash_sentence

HELD_OUT_SPLITS = ("valid", "test")
SPLITS = ("train", *HELD_OUT_SPLITS)
NUMBERS = [" ".join(str(number)) for number in range(600)]  # one token per digit, so that no held-out token is <unk>


def read_splits(data_bin, pair="de-en"):
    """Map each split to its list of (source, target) rows."""
    source, target = pair.split("-")
    rows_by_split = {}
    for split in SPLITS:
        source_lines = read_binarized_lines(data_bin, f"{split}.{pair}.{source}")
        target_lines = read_binarized_lines(data_bin, f"{split}.{pair}.{target}")
        rows_by_split[split] = list(zip(source_lines, target_lines, strict=True))
    return rows_by_split


def split_corpus(directory, rows, flags="-s de -t en --hold-out 0.1"):
    prefix = write_corpus(directory / "corpus", rows)
    result = run_command("preprocess", flags, f"--trainpref {prefix} --destdir {directory}/bin")
    assert "overlap" not in result.stderr
    return read_splits(directory / "bin")


def test_duplicates_share_split_and_no_row_is_dropped(tmp_path):
    source_templates = ("Hund {}", "hund {} .") * 2
    rows = [(template.format(number), f"dog {number}") for number in NUMBERS[:200] for template in source_templates]
    splits = split_corpus(tmp_path, rows)
    assert sorted(row for split in SPLITS for row in splits[split]) == sorted(rows)
    distinct_target_counts = {split: len({target for _, target in splits[split]}) for split in SPLITS}
    assert sum(distinct_target_counts.values()) == 200
    for split in HELD_OUT_SPLITS:
        assert 10 <= distinct_target_counts[split] <= 30
    assert not list((tmp_path / "bin").glob(".*"))


def test_split_assignment_is_stable_when_corpus_grows_and_is_shuffled(tmp_path):
    rows = [(f"Hund {number}", f"dog {number}") for number in NUMBERS]
    subset_splits = split_corpus(tmp_path / "subset", rows[:200])
    random.Random(0).shuffle(rows)
    full_splits = split_corpus(tmp_path / "full", rows)
    for split in SPLITS:
        assert set(subset_splits[split]) < set(full_splits[split])


def test_split_assignment_is_stable_across_releases():
    splits = [HoldoutRule(0.25).choose_split(hash_sentence(f"Satz {index}", "de")) for index in range(12)]
    assert " ".join(splits) == "train train valid test train train test valid train valid train train"


@pytest.mark.parametrize(
    ("language", "spellings"),
    [("de", ["Müller läuft.", "mu\u0308ller  LÄUFT", "▁Mül ler ▁läuft ."]), ("fa", ["علي كتاب", "علی\u200cکتاب"])],
)
def test_spelling_variants_have_same_hash(language, spellings):
    assert len({hash_sentence(spelling, language) for spelling in spellings}) == 1


def test_held_out_sources_are_absent_from_training_data_of_all_directions(tmp_path):
    write_corpus(tmp_path / "corpus.de-en", [(f"Hund {index % 250}", f"dog {index}") for index in range(300)])
    write_corpus(tmp_path / "corpus.fr-en", [(f"chien {index}", f"dog {index}") for index in range(300)], ("fr", "en"))
    pairs = ["de-en", "en-de", "fr-en", "en-fr"]
    flags = f"--lang-pairs {','.join(pairs)} --trainpref {tmp_path}/corpus --vocab-size 320 --hold-out 0.1"
    result = run_command("preprocess", flags, "--destdir", tmp_path / "bin")
    assert "more whose source is also in the training text" in result.stdout
    assert "overlap" not in result.stderr

    splits_by_pair = {pair: read_splits(tmp_path / "bin", pair) for pair in pairs}
    training_lines = set()
    for splits in splits_by_pair.values():
        training_lines.update(*splits["train"])
    for splits in splits_by_pair.values():
        for split in HELD_OUT_SPLITS:
            assert len(splits[split]) > 10
            assert training_lines.isdisjoint(source for source, _ in splits[split])
    expected_references = [target for _, target in splits_by_pair["en-fr"]["test"]]
    assert read_lines(tmp_path / "bin/test.en-fr.fr.txt") == expected_references


def test_only_missing_split_is_held_out(tmp_path):
    test_prefix = write_corpus(tmp_path / "test", [("Hund Hund", "dog dog")])
    rows = [(f"Hund {index}", f"dog {index}") for index in range(200)]
    splits = split_corpus(tmp_path, rows, f"-s de -t en --testpref {test_prefix} --hold-out")
    assert splits["test"] == [("Hund Hund", "dog dog")]
    assert len(splits["train"]) + len(splits["valid"]) == 200


@pytest.mark.parametrize(
    ("source_count", "flags", "expected_message"),
    [
        (99, "", "has 99 lines but"),
        (100, "0.0001", "raise --hold-out from 0.0001"),
        (100, "2000", "--hold-out must be at most 0.4"),
        (100, "--validpref a --testpref b", "makes only the sets that --validpref and --testpref omit"),
    ],
)
def test_invalid_hold_out_is_rejected_without_output(tmp_path, source_count, flags, expected_message):
    write_lines(tmp_path / "corpus.de", range(source_count))
    write_lines(tmp_path / "corpus.en", range(100))
    original_files = read_directory(tmp_path)
    arguments = f"-s de -t en --trainpref {tmp_path}/corpus --destdir {tmp_path}/bin --hold-out {flags}"
    assert expected_message in get_error_message("preprocess", arguments)
    assert read_directory(tmp_path) == original_files
