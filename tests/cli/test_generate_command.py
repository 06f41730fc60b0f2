"""The output, warnings and errors of fairseq-generate."""

import os
import shutil

import numpy as np
import pytest
from helpers import MULTILINGUAL, get_error_message, read_lines, run_command, write_lines
from inference_helpers import prepare_bilingual_test_set


def test_remaining_subword_markers_cause_a_warning(golden, tmp_path):
    flags = prepare_bilingual_test_set(golden, tmp_path, ["▁Ein ▁Mann ."], ["▁A ▁man ."])
    result = run_command("generate", flags, "--remove-bpe")
    assert "--remove-bpe sentencepiece joins them" in result.stderr
    assert "scored on subwords" in result.stdout


def test_overlong_source_is_rejected_or_skipped_without_changing_other_ids(golden, tmp_path):
    sources = ["▁Ein ▁Mann .", "▁Mann " * 1500, "▁Eine ▁Frau ."]
    flags = prepare_bilingual_test_set(golden, tmp_path, sources, ["▁A ▁man ."] * 3)
    assert "test.de-en.de.bin, line 2: 1501 tokens, where the limit is 1024" in get_error_message("generate", flags)

    result = run_command("generate", flags, "--skip-invalid-size-inputs-valid-test")
    assert list(result.get_lines("H")) == [0, 2]
    assert "tokens: line 2" in result.stderr


def test_truncation_at_maximum_length_causes_a_warning(golden, tmp_path):
    flags = prepare_bilingual_test_set(golden, tmp_path, ["▁Ein ▁Mann .", "▁Mann " * 99], ["▁A ▁man ."] * 2)
    result = run_command("generate", flags, "--beam 1 --min-len 200 --prefix-size 1")
    assert "translations were truncated at the maximum length (id 0" in result.stderr


def test_maximum_length_grows_with_source_length(golden, tmp_path):
    flags = prepare_bilingual_test_set(golden, tmp_path, ["▁Mann " * 99] * 2, ["▁man " * 290, "▁man " * 400])
    result = run_command("generate", flags, "--beam 1 --prefix-size 500")
    assert [len(text.split()) for text in result.get_texts("H")] == [290, 310]
    assert "1 translations were truncated at the maximum length (id 1)" in result.stderr


def test_replace_unk_copies_the_aligned_source_token(golden, tmp_path):
    source = "▁Ein ▁Zzyzx ▁Qq ."
    flags = prepare_bilingual_test_set(golden, tmp_path, [source], ["▁A <unk> ▁man ."])
    flags += " --prefix-size 2 --print-alignment"
    baseline = run_command("generate", flags)
    unk_alignment = baseline.get_texts("A")[0].split()[1]  # "<source index>-<target index>"
    source_index = int(unk_alignment.split("-")[0])
    source_token = source.split()[source_index]

    expected = baseline.get_texts("H")[0].replace("<unk>", source_token)
    assert run_command("generate", flags, "--replace-unk").get_texts("H") == [expected]

    table_path = write_lines(tmp_path / "table", [f"{source_token} ▁replaced"])
    hypothesis = run_command("generate", flags, "--replace-unk", table_path).get_texts("H")[0]
    assert hypothesis.split()[1] == "▁replaced"

    soft_alignment = run_command("generate", flags, "--print-alignment soft").get_texts("A")[0]
    attention = np.array([row.split(",") for row in soft_alignment.split()], float)
    assert attention.sum(1) == pytest.approx(1, abs=1e-4)
    assert attention[1, :-1].argmax() == source_index


def test_results_path_is_written_only_on_success(data, parent, tmp_path):
    get_error_message("generate", data, "--path", parent, "-s de -t xx --results-path", tmp_path / "out")
    assert os.listdir(tmp_path) == []

    run_command("generate", data, "--path", parent, "-s de -t en --results-path", tmp_path / "out")
    assert "BLEU4" in read_lines(tmp_path / "out/generate-test.txt")[-1]


def test_source_only_split_is_translated_without_scoring(raw, data, parent, tmp_path):
    data_bin = shutil.copytree(data, tmp_path / "bin")
    run_command("preprocess", f"--lang-pairs fa-de --only-source --testpref {raw}/test,{raw}/test --destdir {data_bin}")
    result = run_command("generate", data_bin, "--path", parent, "-s fa -t de --gen-subset test1")
    assert len(result.get_texts()) == 20
    assert not result.get_lines("T")
    assert "BLEU" not in result.stdout


def test_zero_shot_direction_is_rejected_without_language_tokens(data, tmp_path):
    flags = MULTILINGUAL.replace("--decoder-langtok", "")
    run_command("train", data, flags, "--lang-pairs de-en,en-fa --max-update 1 --save-dir", tmp_path)
    message = get_error_message("generate", data, "-s de -t fa --path", tmp_path / "checkpoint_last.pt")
    assert "nothing tells this model" in message


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("-t xx", "cannot translate into xx, only into de, en, fa"),
        ("--lang-pairs de-en,xx-en", "the model's languages are de, en, fa"),
        ("--gen-subset nope", "nope.de-en.de.bin"),
        ("--task translation", "--task is translation, but"),
        ("--encoder-langtok tgt", "--encoder-langtok is tgt, but"),
        ("--lowercase", "text pipeline"),
        ("--beam 100000", "--beam must be at most 500"),
        ("--beam 2 --nbest 3", "--nbest 3 is more than --beam 2"),
        ("--remove-bpe nope", "--remove-bpe nope is not supported"),
        ("--constraints", "--constraints is not supported"),
        ("--path nope.pt", "there is no checkpoint file nope.pt"),
    ],
)
def test_invalid_flags_are_rejected(data, parent, flags, expected_message):
    assert expected_message in get_error_message("generate", data, "--path", parent, "-s de -t en", flags)
