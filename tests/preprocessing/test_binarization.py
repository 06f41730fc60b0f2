"""Binarization by fairseq-preprocess: dictionaries, existing data-bins, memory use and invalid flags."""

import sys
import tracemalloc

import numpy as np
import pytest
from helpers import (
    get_error_message,
    get_installed_command,
    read_directory,
    read_lines,
    run_command,
    run_process,
    write_lines,
)
from preprocessing_support import read_binarized_lines

PRINT_CHILD_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_peak_memory(directory, line_count):
    """Return the peak resident set size of a process that binarizes `line_count` lines."""
    write_lines(
        directory / "train.de", (f"w{index % 997} ein Hund läuft durch das Haus" for index in range(line_count))
    )
    flags = f"-s de --only-source --workers 1 --trainpref {directory}/train --destdir {directory}/bin"
    command = get_installed_command("preprocess", flags)
    return int(run_process([sys.executable, "-c", PRINT_CHILD_PEAK_MEMORY, *command]).last_line)


def test_memory_does_not_grow_with_line_count(tmp_path):
    small_corpus_peak = measure_peak_memory(tmp_path / "small", 60_000)
    large_corpus_peak = measure_peak_memory(tmp_path / "large", 600_000)
    assert large_corpus_peak < 1.1 * small_corpus_peak


def test_memory_does_not_grow_with_line_length(tmp_path):
    write_lines(tmp_path / "train.de", ["abcdefghi " * 1000] * 500)
    tracemalloc.start()
    try:
        run_command(
            "preprocess", f"-s de --only-source --workers 1 --trainpref {tmp_path}/train --destdir {tmp_path}/bin"
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000


def test_output_is_independent_of_worker_count(raw, tmp_path):
    for language in ("de", "en"):
        write_lines(tmp_path / f"train.{language}", read_lines(raw / f"train.de-en.{language}") * 60)
    for worker_count in (1, 2):
        flags = f"--lang-pairs de-en --vocab-size 400 --workers {worker_count} --trainpref {tmp_path}/train"
        run_process(get_installed_command("preprocess", flags, "--destdir", tmp_path / f"workers-{worker_count}"))
    assert read_directory(tmp_path / "workers-1") == read_directory(tmp_path / "workers-2")


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        (["a 1", "b"], "line 2: expected a token and a count"),
        (["a 1", "a 2"], "line 2: 'a' is already"),
        ([], "is empty"),
    ],
)
def test_malformed_dictionary_is_rejected(tmp_path, bilingual_flags, lines, expected_message):
    dictionary = write_lines(tmp_path / "dictionary", lines)
    assert expected_message in get_error_message("preprocess", bilingual_flags, "--srcdict", dictionary)
    assert not (tmp_path / "bin").exists()


def test_overwritten_symbol_gets_upstream_id(tmp_path, bilingual_flags):
    dictionary = write_lines(tmp_path / "dictionary", ["ein 1", "Hund 1", "ein 1 #fairseq:overwrite", "Haus 1"])
    run_command("preprocess", bilingual_flags, "--srcdict", dictionary)
    assert np.fromfile(tmp_path / "bin/train.de-en.de.bin", np.uint16)[:5].tolist() == [6, 5, 2, 6, 7]
    assert (tmp_path / "bin/dict.de.txt").read_bytes() == dictionary.read_bytes()


def test_failed_run_leaves_data_bin_unchanged_and_can_be_retried(tmp_path, bilingual_flags):
    run_command("preprocess", bilingual_flags)
    original_files = read_directory(tmp_path / "bin")
    write_lines(tmp_path / "train.de", ["neu"] * 2)
    get_error_message("preprocess", bilingual_flags)
    assert read_directory(tmp_path / "bin") == original_files

    write_lines(tmp_path / "train.de", ["neu"] * 3)
    run_command("preprocess", bilingual_flags, "--overwrite")
    assert read_binarized_lines(tmp_path / "bin", "train.de-en.de") == ["neu"] * 3


@pytest.mark.parametrize("new_line", ["c b a", "x y z"])
def test_replacing_different_training_set_requires_overwrite(tmp_path, new_line):
    flags = f"-s de -t en --trainpref {tmp_path}/train --destdir {tmp_path}/bin"
    for language in ("de", "en"):
        write_lines(tmp_path / f"train.{language}", ["a b c"])
    for _ in range(2):  # identical output needs no --overwrite
        run_command("preprocess", flags)
    original_files = read_directory(tmp_path / "bin")

    write_lines(tmp_path / "train.en", [new_line])
    assert "add --overwrite" in get_error_message("preprocess", flags)
    assert read_directory(tmp_path / "bin") == original_files
    run_command("preprocess", flags, "--overwrite")
    assert read_directory(tmp_path / "bin") != original_files


def test_existing_dictionaries_are_reused_and_never_replaced(tmp_path, bilingual_flags):
    run_command("preprocess", bilingual_flags)
    write_lines(tmp_path / "test.de", ["die Katze bellt"])
    write_lines(tmp_path / "test.en", ["the cat"])
    test_set_flags = f"-s de -t en --testpref {tmp_path}/test --destdir {tmp_path}/bin"
    run_command("preprocess", test_set_flags)
    assert read_binarized_lines(tmp_path / "bin", "test.de-en.de") == ["die Katze <unk>"]

    original_files = read_directory(tmp_path / "bin")
    message = get_error_message("preprocess", test_set_flags, "--srcdict", write_lines(tmp_path / "other", ["bellt 1"]))
    assert "dict.de.txt" in message
    assert "train.de-en.de" in message
    assert read_directory(tmp_path / "bin") == original_files


def test_only_source_is_rejected_when_target_file_exists(bilingual_flags):
    run_command("preprocess", bilingual_flags)
    assert "train.de-en.en.bin belongs to the source" in get_error_message(
        "preprocess", bilingual_flags, "--only-source"
    )


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--lang-pairs de-en,xx-en", "no files for xx-en"),
        ("--lang-pairs de-en --validpref nowhere/valid", "nowhere/valid.de-en.de"),
        ("--lang-pairs de-en,fa-en --vocab-size 300", "--vocab-size 300 is too small"),
        ("--lang-pairs de-en --nwordssrc 9", "--nwordssrc does not go with --lang-pairs"),
        ("--lang-pairs de-en --alignfile x", "--alignfile is not supported"),
        ("--lang-pairs de", "cannot read 'de' as a language pair"),
        ("-s ../de -t en", "cannot be a language code"),
        ("-s de", "give both -s and -t"),
    ],
)
def test_invalid_flags_are_rejected_without_output(prefixes, tmp_path, flags, expected_message):
    assert expected_message in get_error_message("preprocess", prefixes, flags, "--destdir", tmp_path / "new/bin")
    assert list(tmp_path.iterdir()) == []
