"""How fairseq-preprocess reads its input files: line endings, encodings and malformed content."""

import gzip

import pytest
from helpers import FILE_VARIANTS, get_error_message, read_directory, run_command, write_lines
from preprocessing_support import DIRECTION_FLAGS, read_binarized_lines


def test_only_line_feed_terminates_line(tmp_path, bilingual_flags):
    (tmp_path / "train.de").write_bytes("ein\rHund\nein\u2028Haus\x0c.\ndie\x85Katze\n".encode())
    run_command("preprocess", bilingual_flags)
    assert read_binarized_lines(tmp_path / "bin", "train.de-en.de") == ["ein Hund", "ein Haus .", "die Katze"]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_of_corpus_and_dictionary_gives_same_data_bin(tmp_path, bilingual_flags, variant):
    run_command("preprocess", bilingual_flags)
    expected_files = read_directory(tmp_path / "bin")
    convert_content = FILE_VARIANTS[variant]
    corpus = tmp_path / "train.de"
    corpus.write_bytes(convert_content(corpus.read_bytes()))
    dictionary = tmp_path / "dictionary.txt"
    dictionary.write_bytes(convert_content(expected_files["dict.en.txt"]))
    run_command("preprocess", bilingual_flags, "--tgtdict", dictionary, "--destdir", tmp_path / "variant-bin")
    assert read_directory(tmp_path / "variant-bin") == expected_files


@pytest.mark.parametrize("direction", DIRECTION_FLAGS)
def test_byte_order_mark_inside_text_does_not_corrupt_dictionary(tmp_path, corpus_flags, direction):
    write_lines(tmp_path / "train.de", ["ein Hund", "ein \ufeffHund", "\ufeffHund"])
    run_command("preprocess", direction, corpus_flags)
    lines = read_binarized_lines(tmp_path / "bin", "train.de-en.de")
    assert [line.replace("\ufeff", "") for line in lines] == ["ein Hund", "ein Hund", "Hund"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param(b"a\nb\n", "has 2 lines but {}/train.en has 3", id="line count"),
        pytest.param("a\nb\nMüller\n".encode("latin-1"), "train.de, line 3: not UTF-8", id="latin-1"),
        pytest.param("a\nb\nc\n".encode("utf-16"), "train.de, line 1: not UTF-8", id="utf-16"),
        pytest.param("a\nb\nc\n".encode("utf-16-le"), "train.de, line 1: a NUL character", id="utf-16-le"),
        pytest.param(b"a\rb\rc\r", "train.de, line 1: there are carriage returns but no newline", id="cr"),
        pytest.param(b"a\n" + b"x" * (1 << 21) + b"\nc\n", "train.de, line 2: longer than the limit", id="long line"),
        pytest.param(b"", "train.de is empty", id="empty"),
    ],
)
@pytest.mark.parametrize("direction", DIRECTION_FLAGS)
def test_malformed_corpus_is_rejected_without_output(tmp_path, corpus_flags, content, expected_message, direction):
    (tmp_path / "train.de").write_bytes(content)
    assert expected_message.format(tmp_path) in get_error_message("preprocess", direction, corpus_flags)
    assert not (tmp_path / "bin").exists()


@pytest.mark.parametrize(
    ("direction", "expected_message"),
    [("-s de -t en", "train.de: No such file"), ("--lang-pairs de-en", "no files for de-en")],
)
def test_missing_corpus_is_rejected_without_output(tmp_path, corpus_flags, direction, expected_message):
    (tmp_path / "train.de").unlink()
    assert expected_message in get_error_message("preprocess", direction, corpus_flags)
    assert not (tmp_path / "bin").exists()


@pytest.mark.parametrize("direction", DIRECTION_FLAGS)
def test_error_for_missing_corpus_names_compressed_copy(tmp_path, direction):
    for language in ("de", "en"):
        (tmp_path / f"train.{language}.gz").write_bytes(gzip.compress(b"a\n"))
    assert "train.de.gz is compressed" in get_error_message("preprocess", direction, "--trainpref", tmp_path / "train")


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [(["#version: 0.2"], "no merges"), (["#version: x", "a b"], "line 1 must be"), (["a b", "c  d"], "line 2 is not")],
)
def test_malformed_bpe_codes_are_rejected(tmp_path, corpus_flags, lines, expected_message):
    codes = write_lines(tmp_path / "codes", lines)
    assert expected_message in get_error_message(
        "preprocess", "-s de --only-source --workers 1", corpus_flags, "--bpe-codes", codes
    )
