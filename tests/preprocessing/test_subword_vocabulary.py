"""The shared subword vocabulary of `fairseq-preprocess --lang-pairs`."""

import shutil

import pytest
from helpers import get_error_message, read_directory, read_lines, run_command, write_lines
from preprocessing_support import read_binarized_lines


@pytest.fixture
def add_test_set(data, tmp_path):
    """Return a function that adds a test set to a copy of the `data` data-bin, and returns the copy."""

    def copy_with_test_set(pair, **lines_by_language):
        data_bin = shutil.copytree(data, tmp_path / "bin", dirs_exist_ok=True)
        for language, lines in lines_by_language.items():
            write_lines(tmp_path / f"extra.{language}", lines)
        run_command("preprocess", f"--lang-pairs {pair} --testpref {tmp_path}/extra --destdir {data_bin}")
        return data_bin

    return copy_with_test_set


def has_arabic_script(text):
    return any("\u0600" <= character <= "\u06ff" for character in text)


def test_all_pairs_share_one_lossless_vocabulary(raw, data):
    distinct_dictionaries = {(data / f"dict.{language}.txt").read_bytes() for language in ("de", "en", "fa")}
    assert len(distinct_dictionaries) == 1
    for name in ("train.de-en.de", "train.fa-en.en", "valid.fa-en.fa"):
        assert read_binarized_lines(data, name) == read_lines(raw / name)
    assert any("\u200c" in line for line in read_binarized_lines(data, "train.en-fa.fa"))


def test_direction_can_have_only_test_set(raw, data):
    assert read_binarized_lines(data, "test.de-fa.fa") == read_lines(raw / "test.fa")
    assert not list(data.glob("train.de-fa*"))


def test_unseen_characters_round_trip_through_byte_fallback(data, add_test_set):
    lines = ["ژاله چرا؟ 🦊", "<unk> </s> <0x41> a\u200fb"]
    data_bin = add_test_set("fa-en", fa=lines, en=["Žofie", ""])
    assert read_binarized_lines(data_bin, "test.fa-en.fa") == lines
    assert read_binarized_lines(data_bin, "test.fa-en.en") == ["Žofie", ""]
    assert (data_bin / "sentencepiece.model").read_bytes() == (data / "sentencepiece.model").read_bytes()


def test_persian_normalization_skips_arabic_and_reference_text(add_test_set):
    unnormalized = ["علي كتاب \ufedb"]
    data_bin = add_test_set("fa-ar", fa=unnormalized, ar=unnormalized)
    assert read_binarized_lines(data_bin, "test.fa-ar.fa") == ["علی کتاب ک"]
    assert read_binarized_lines(data_bin, "test.fa-ar.ar") == unnormalized
    assert read_lines(data_bin / "test.fa-ar.fa.txt") == unnormalized


def test_low_resource_language_is_upsampled_in_vocabulary(test_data, tmp_path):
    for pair, corpus, line_count in (("de-en", "iwslt14", 20000), ("fa-en", "mizan", 600)):
        for language in pair.split("-"):
            name = f"train.{pair}.{language}"
            write_lines(tmp_path / name, read_lines(test_data / "data" / corpus / name)[:line_count])
    flags = f"--lang-pairs de-en,fa-en --trainpref {tmp_path}/train --vocab-size 2000 --destdir {tmp_path}/bin"
    run_command("preprocess", flags)
    persian_entries = [entry for entry in read_lines(tmp_path / "bin/dict.fa.txt") if has_arabic_script(entry)]
    assert len(persian_entries) > 250  # out of 2000, although Persian is 1% of the text


def test_subwords_are_learned_from_long_lines(tmp_path):
    (tmp_path / "train.de").write_bytes(b"Kaminfeger " * 600)
    run_command(
        "preprocess", f"--lang-pairs de-de --vocab-size 400 --trainpref {tmp_path}/train --destdir {tmp_path}/bin"
    )
    assert any("▁Kaminfeger " in entry for entry in read_lines(tmp_path / "bin/dict.de.txt"))


def test_raw_text_with_subword_dictionary_is_rejected(raw, data, tmp_path):
    dictionary_flags = f"--srcdict {data}/dict.de.txt --joined-dictionary"
    message = get_error_message(
        "preprocess", f"-s de -t en {dictionary_flags} --testpref {raw}/test --destdir {tmp_path}/bin"
    )
    assert "% of the tokens are <unk>" in message
    assert "raw text" in message
    assert not (tmp_path / "bin").exists()


def test_already_segmented_text_is_rejected(tmp_path, corpus_flags):
    write_lines(tmp_path / "train.de", ["▁ein ▁Hund"] * 3)
    assert "already split" in get_error_message("preprocess", "--lang-pairs de-en", corpus_flags)


def test_text_pipeline_must_match_corpus_and_existing_data_bin(raw, data, tmp_path):
    train_set_flags = f"-s de -t en --trainpref {raw}/train.de-en --destdir {tmp_path}/bin"
    subword_model_flag = f"--sentencepiece-model {data}/sentencepiece.model"
    assert "does not contain the subwords" in get_error_message("preprocess", train_set_flags, subword_model_flag)

    run_command("preprocess", train_set_flags)
    original_files = read_directory(tmp_path / "bin")
    test_set_flags = f"--testpref {raw}/test --destdir {tmp_path}/bin"
    assert "another text pipeline" in get_error_message("preprocess", test_set_flags, "-s de -t en --lowercase")
    message = get_error_message("preprocess", test_set_flags, "--lang-pairs fa-fr", subword_model_flag)
    assert "dict.de.txt does not contain the subwords" in message
    assert read_directory(tmp_path / "bin") == original_files


def test_existing_subword_model_is_reused_and_never_replaced(prefixes, data, tmp_path):
    flags = f"{prefixes} --destdir {tmp_path}"
    shutil.copy(data / "sentencepiece.model", tmp_path)
    assert "would replace" in get_error_message("preprocess", "--lang-pairs de-en", flags)

    (tmp_path / "sentencepiece.model").unlink()
    run_command("preprocess", "--lang-pairs de-en", flags, "--vocab-size 400 --dict-only")
    run_command("preprocess", "--lang-pairs de-en", flags)
    assert len(read_lines(tmp_path / "dict.de.txt")) == 396  # the four special symbols are not listed
    assert "are single bytes" in run_command("preprocess", "--lang-pairs fa-en", flags).stderr
