"""Repeated flags, and flags that depend on other flags or on the model."""

import pytest
from helpers import get_error_message, run_command
from inference_helpers import parse_flags


@pytest.mark.parametrize(
    ("command", "repeated_flags", "equivalent_flags"),
    [
        ("translate", "--adapters a --adapters b c", "--adapters a b c"),
        ("adapters export", "m.pt --lang de --lang fa --domain a --domain b", "m.pt --lang de,fa --domain a,b"),
        ("train", "--lang-pairs de-en --lang-pairs en-de", "--lang-pairs de-en,en-de"),
        ("train", "--lang-pairs de-en,en-de --lang-pairs en-de", "--lang-pairs en-de"),
        ("train", "--lang-pairs de-en --lang-pairs en-de,de-en", "--lang-pairs en-de,de-en"),
        ("train", "--encoder-adapter-layers 1 --encoder-adapter-layers none", "--encoder-adapter-layers none"),
        ("train", "--adapter-families g=de --adapter-families s=cs", "--adapter-families g=de s=cs"),
        ("train", "--lr 0.1 --lr 0.2 --update-freq 8 --update-freq 1", "--lr 0.2 --update-freq 1"),
        ("train", "--max-tokens 1 --max-tokens=2 --encoder-layerdrop 0.1 --encoder-layerdrop 0", "--max-tokens 2"),
        ("preprocess", "--validpref a --validpref b,c", "--validpref a,b,c"),
        ("average_checkpoints", "--inputs a --inputs b", "--inputs a b"),
    ],
)
def test_repeated_list_flags_accumulate_and_scalar_flags_override(command, repeated_flags, equivalent_flags):
    assert parse_flags(command, repeated_flags) == parse_flags(command, equivalent_flags)


def test_repeated_adapters_flag_loads_all_files(data, parent, adapted, tmp_path):
    for language in ("de", "en"):
        run_command("adapters", "export", adapted, f"--lang {language} -o {tmp_path}/{language}.safetensors")
    flags = f"{data} -s de -t en --max-len-b 5"
    adapter_flags = f"--adapters {tmp_path}/de.safetensors --adapters {tmp_path}/en.safetensors"
    actual = run_command("generate", flags, "--path", parent, adapter_flags)
    expected = run_command("generate", flags, "--path", adapted)
    assert actual.get_lines("H") == expected.get_lines("H")


def test_one_error_message_lists_all_invalid_flags():
    flags = "--store-ema --aim-repo x data --max-toknes 3 --optimizer nag --curriculum 2 --lr x --seed -1 --power 2"
    message = get_error_message("train", flags)
    for expected in "--store-ema --aim-repo --max-tokens? --optimizer --curriculum --lr: --seed --power".split():
        assert expected in message


@pytest.mark.parametrize(
    ("command", "flags", "expected_message"),
    [
        ("preprocess", "-s de -t en --bpe sentencepiece", "--bpe needs --sentencepiece-model"),
        ("preprocess", "-s de -t en --srcdict d --nwordssrc 100", "--nwordssrc has no effect with --srcdict"),
        ("preprocess", "--joined-dictionary --thresholdtgt 5", "use --thresholdsrc"),
        ("preprocess", "--decoder-langtok", "give it to fairseq-train"),
        ("train", "data --eval-bleu --scoring chrf", "--scoring chrf is not supported in validation"),
        ("validate", "data --eval-bleu --scoring sacrebleu --scoring chrf", "--scoring chrf is not supported"),
        ("train", "data --eval-bleu-args {}", "--eval-bleu-args needs --eval-bleu"),
        ("train", "data --sampling-temperature 5", "needs --sampling-method temperature"),
        ("train", "data --total-num-update 5", "needs --lr-scheduler polynomial_decay"),
        ("train", "data --data other", "either the argument data or --data other"),
        ("interactive", "--results-path out", "use fairseq-generate"),
        ("translate", "--nbest 2", "use fairseq-interactive"),
        ("translate", "--moses-no-escape", "needs --tokenizer moses"),
        ("translate", "--revision v1", "owner/model@v1.0"),
        ("score", "--scoring chrf --order 2", "no effect with --scoring chrf"),
    ],
)
def test_flag_without_effect_is_rejected(command, flags, expected_message):
    assert expected_message in get_error_message(command, flags)


def test_flags_of_an_overridden_scheduler_are_accepted():
    flags = "data --lr-scheduler inverse_sqrt --warmup-init-lr 1e-7 --lr-scheduler fixed"
    assert parse_flags("train", flags)["lr_scheduler"] == "fixed"


def test_flags_for_missing_model_components_are_rejected(data, parent, golden):
    generate_flags = f"{data} -s de -t en --path {parent}"
    assert "has the subword model sentencepiece" in get_error_message("generate", generate_flags, "--bpe fastbpe")
    assert "no such parent" in get_error_message("generate", generate_flags, "--pretrained owner/model")

    train_flags = f"{data} -s de -t en --arch transformer_tiny --max-update 1 --no-save"
    assert "no such parent" in get_error_message("train", train_flags, "--pretrained owner/model")
    message = get_error_message("train", train_flags, "--adapter-dimension 8")
    assert "--adapter-dimension is for a model with BERTs" in message

    assert "use --lang or --pair" in get_error_message("adapters", "info", parent, "--lang-pairs de-en")

    upstream_model_flags = f"{golden}/data-bin --path {golden}/models/bilingual.pt"
    assert "needs --sentencepiece-model" in get_error_message("generate", upstream_model_flags, "--bpe sentencepiece")
