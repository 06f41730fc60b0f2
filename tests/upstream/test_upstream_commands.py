"""The preprocessing, inference and scoring commands produce the same output as upstream's."""

import pytest
from helpers import assert_same_hypotheses, read_lines, run_command, write_lines
from upstream_comparison import assert_identical_files

MULTILINGUAL_FLAGS = "--lang-pairs de-en,en-de,fr-en,en-fr --decoder-langtok"
TASK_FLAGS_BY_MODEL = {
    "bilingual": "",
    "shared-langtok": f"--task multilingual_translation {MULTILINGUAL_FLAGS} --encoder-langtok tgt",
    "simple-epoch": f"--task translation_multi_simple_epoch {MULTILINGUAL_FLAGS} --encoder-langtok src --langs de,en,fr",
}


@pytest.mark.parametrize(
    ("model_name", "search_flags"),
    [
        ("bilingual", "--print-alignment --beam 3 --nbest 2"),
        ("bilingual", "--sampling --sampling-topk 1 --beam 2 --nbest 2"),
        ("bilingual", "--prefix-size 30 --max-len-b 60"),
        ("bilingual", "--gen-subset valid --scoring sacrebleu --remove-bpe sentencepiece"),
        ("shared-langtok", "--prefix-size 3 --scoring chrf --remove-bpe sentencepiece"),
        ("simple-epoch", "--prefix-size 3 --print-alignment --remove-bpe sentencepiece"),
        ("simple-epoch", "--score-reference --keep-inference-langtok"),
    ],
)
def test_generate_matches_upstream(upstream, golden, model_name, search_flags):
    flags = f"""{golden}/data-bin --path {golden}/models/{model_name}.pt {TASK_FLAGS_BY_MODEL[model_name]} {search_flags}
        -s de -t en --num-workers 0"""
    actual = run_command("generate", flags)
    expected = upstream("generate", flags)
    assert_same_hypotheses(actual, expected)
    assert actual.get_lines("A") == expected.get_lines("A")
    if "--keep-inference-langtok" not in search_flags:  # with that flag, upstream's BLEU includes the language token
        assert actual.last_line == expected.last_line


def test_interactive_matches_upstream_on_raw_text(upstream, golden, test_data, tmp_path):
    input_path = write_lines(tmp_path / "in", read_lines(test_data / "data/multi30k/val.de")[:12])
    flags = f"""{golden}/data-bin --path {golden}/models/bilingual.pt -s de -t en --buffer-size 5
        --bpe sentencepiece --sentencepiece-model {golden}/text/spm.model --input {input_path}"""
    actual = run_command("interactive", flags)
    expected = upstream("interactive", flags)
    assert_same_hypotheses(actual, expected)
    assert actual.get_lines("S") == expected.get_lines("S")
    assert actual.get_lines("W").keys() == expected.get_lines("W").keys()


def test_validate_matches_upstream(upstream, golden):
    flags = (
        f"{golden}/data-bin --path {golden}/models/bilingual.pt --max-tokens 500 --log-format json --task translation"
    )
    actual = run_command("validate", flags)
    expected = upstream("validate", flags, "--num-workers 0")
    for key in ("valid_loss", "valid_nll_loss"):
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=0.002), key


def test_score_matches_upstream(upstream, golden):
    flags = f"--sys {golden}/text/valid.en --ref {golden}/text/test.en --order 2 --ignore-case"
    assert run_command("score", flags).last_line == upstream("score", flags).last_line


@pytest.mark.parametrize(
    "flags",
    [
        "--workers 2",
        "--joined-dictionary --nwordssrc 3000 --padding-factor 1",
        "--thresholdsrc 3 --thresholdtgt 2 --nwordstgt 1001",
        "--only-source",
    ],
)
def test_preprocess_matches_upstream_byte_for_byte(upstream, test_data, tmp_path, flags):
    line_count = 16000 if "--workers" in flags else 1500
    for language in ("de", "en"):
        lines = read_lines(test_data / f"data/multi30k/train.{language}")
        write_lines(tmp_path / f"train.{language}", lines[:line_count] + lines[7360:7370])
        write_lines(tmp_path / f"valid.{language}", [*lines[-40:], "", "<unk> </s>  x"])
    input_flags = f"-s de -t en --trainpref {tmp_path}/train --validpref {tmp_path}/valid,{tmp_path}/valid"
    upstream("preprocess", input_flags, flags, "--destdir", tmp_path / "expected")
    run_command("preprocess", input_flags, flags, "--destdir", tmp_path / "actual")
    expected_paths = [path for path in (tmp_path / "expected").iterdir() if path.suffix != ".log"]
    assert len(expected_paths) >= 7
    assert_identical_files(expected_paths, tmp_path / "actual")
