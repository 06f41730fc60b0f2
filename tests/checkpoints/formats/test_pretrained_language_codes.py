"""Language codes of pretrained models: listing them, matching equivalent codes and suggesting similar ones."""

import shutil

import pytest
from helpers import get_error_message, run_command
from pretrained_support import update_json, write_small_data_bin
from tiny_pretrained import CODES

from fairseq.text.language_codes import find_equivalent_code


@pytest.mark.parametrize(("source_lang", "expected"), [("fr+fr_BE+es", "es, fr, fr_BE"), ("mul", "any language")])
def test_info_lists_marian_source_languages(copy_model, source_lang, expected):
    model_directory = copy_model("marian-multi")
    update_json(model_directory / "tokenizer_config.json", source_lang=source_lang)
    assert f"from: {expected}\n" in run_command("adapters", "info", model_directory).stdout


@pytest.mark.parametrize(
    ("code", "known_codes", "expected"),
    [
        ("en", "fra eng", "eng"),
        ("deu", "de_DE en_XX", "de_DE"),
        ("en", "de_DE en_XX", "en_XX"),
        ("fa", "prs_Arab pes_Arab", "pes_Arab"),
        ("zh-Hant", "zho_Hans zho_Hant", "zho_Hant"),
        ("zh", "zho_Hans zho_Hant", None),
        ("pt", "pt-BR pt-PT", None),
        ("pt-BR", "pt-PT", None),
        ("sr-Latn", "srp_Cyrl", None),
        ("nn", "nob_Latn", None),
        ("x+y", "de a@b", None),
    ],
)
def test_equivalent_code_must_be_unambiguous(code, known_codes, expected):
    assert find_equivalent_code(code, known_codes.split()) == expected


def test_equivalent_code_is_accepted_by_every_command(get_pretrained_directory, parent, raw, tmp_path):
    model_directory = get_pretrained_directory("marian-multi")
    data_bin = write_small_data_bin(raw, model_directory, tmp_path)

    def translate_text(model_path, direction):
        flags = f"--input {tmp_path}/text.de --max-len-b 8 --no-split-sentences --path {model_path}"
        return run_command("translate", flags, direction).stdout

    expected = translate_text(model_directory, "-s de -t eng")
    assert translate_text(model_directory, "-s deu -t en") == expected
    generation = run_command("generate", data_bin, "-s de -t en --max-len-b 8 --path", model_directory)
    assert generation.get_texts() == expected.splitlines()

    training_flags = f"--finetune --finetune-from-model {model_directory} --max-update 1 --fp32"
    run_command("train", data_bin, training_flags, "--save-dir", tmp_path / "run")
    for checkpoint in (tmp_path / "run/checkpoint_last.pt", parent):
        assert translate_text(checkpoint, "-s de -t eng") == translate_text(checkpoint, "-s de -t en")


@pytest.mark.parametrize(
    ("family", "unknown_code", "suggestions"),
    [
        ("nllb", "zh", "zho_Hans, zho_Hant"),
        ("mbart", "de_AT", "de_DE"),
        ("m2m", "pes_Latn", "fa"),
    ],
)
def test_error_for_unknown_code_suggests_nearest_codes(
    raw, get_pretrained_directory, tmp_path, family, unknown_code, suggestions
):
    model_directory = get_pretrained_directory(family)
    target = CODES[family][1]
    for code in (unknown_code, target):
        shutil.copy(raw / "test.de", tmp_path / f"test.{code}")
    flags_by_command = {
        "translate": f"--path {model_directory} --input {raw}/test.de",
        "preprocess": f"--pretrained {model_directory} --testpref {tmp_path}/test --destdir {tmp_path}/bin",
    }
    for command, flags in flags_by_command.items():
        message = get_error_message(command, f"-s {unknown_code} -t {target}", flags)
        assert f"cannot translate from {unknown_code}, but has " in message
        assert f"the nearest are {suggestions}" in message
