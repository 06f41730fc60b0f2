"""Commands reject a data-bin that is corrupt, too new, or incompatible with the model."""

import json
import os
import shutil

import pytest
from helpers import BILINGUAL, get_error_message, read_lines, truncate_file, write_lines
from inference_helpers import prepare_bilingual_test_set


def swap_two_symbols(path):
    lines = read_lines(path)
    lines[300], lines[301] = lines[301], lines[300]
    write_lines(path, lines)


def overwrite_token_ids(path):
    token_count = path.stat().st_size // 2
    path.write_bytes(b"\x07\x00" * token_count)


def clear_file(path):
    path.write_bytes(b"")


@pytest.mark.parametrize(
    ("filename", "corrupt_file"),
    [
        ("test.de-en.de.bin", truncate_file),
        ("test.de-en.en.idx", truncate_file),
        ("test.de-en.de.idx", os.remove),
        ("test.de-en.en.bin", os.remove),
        ("test.de-en.de.bin", overwrite_token_ids),
        ("test.de-en.de.idx", clear_file),
        ("test.de-en.en.txt", truncate_file),
        ("manifest.json", truncate_file),
        ("sentencepiece.model", truncate_file),
        ("dict.en.txt", swap_two_symbols),
        ("dict.de.txt", os.remove),
    ],
)
def test_error_names_the_corrupt_file(data, parent, tmp_path, filename, corrupt_file):
    data_bin = shutil.copytree(data, tmp_path / "bin")
    corrupt_file(data_bin / filename)
    assert filename in get_error_message("generate", data_bin, "--path", parent, "-s de -t en")
    if filename != "test.de-en.en.txt":  # training does not read the reference text
        train_flags = "--valid-subset test --no-save --max-update 1"
        assert filename in get_error_message("train", data_bin, BILINGUAL, train_flags)


def test_manifest_detects_reordered_dictionary_for_upstream_checkpoint(golden, tmp_path):
    flags = prepare_bilingual_test_set(golden, tmp_path, ["▁Ein ▁Mann ."], ["▁A ▁man ."])
    swap_two_symbols(tmp_path / "bin/dict.de.txt")
    assert "another dictionary than" in get_error_message("generate", flags)


def test_checkpoint_detects_reordered_dictionary_without_manifest(data, parent, tmp_path):
    data_bin = shutil.copytree(data, tmp_path / "bin")
    (data_bin / "manifest.json").unlink()
    swap_two_symbols(data_bin / "dict.de.txt")
    assert "dict.de.txt is not the dictionary" in get_error_message("generate", data_bin, "-s de -t en --path", parent)


def test_newer_manifest_version_is_rejected(data, parent, tmp_path):
    data_bin = shutil.copytree(data, tmp_path / "bin")
    (data_bin / "manifest.json").write_text(json.dumps({"format_version": 99}))
    assert "newer fairseq-adapters" in get_error_message("generate", data_bin, "--path", parent)
