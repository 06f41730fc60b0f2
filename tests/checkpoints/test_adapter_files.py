"""Exporting, loading and describing adapter files and self-contained models."""

import shutil
from functools import partial

import pytest
from adapter_helpers import (
    FINETUNE_ANY_PARENT,
    SHORT_SEARCH,
    export_checkpoint,
    export_language_adapters,
    get_scores,
    run_generate,
    train_adapters,
)
from helpers import (
    MULTILINGUAL,
    assert_same_hypotheses,
    get_error_message,
    load_checkpoint,
    load_weights,
    read_lines,
    run_command,
    truncate_file,
    write_lines,
)
from safetensors.torch import load_file
from training_helpers import ADAPTER_PARAMETER_COUNT, LAST_CHECKPOINT, find_changed_weights

from fairseq.models.transformer import TransformerModel


@pytest.fixture(scope="module")
def adapter_directory(adapted, cache_directory):
    return export_language_adapters(adapted, cache_directory)


def test_exported_file_contains_only_the_requested_language(adapted, adapter_directory):
    exported_weights = load_file(adapter_directory / "de.safetensors")
    assert all(".adapters.de." in name for name in exported_weights)
    assert find_changed_weights(exported_weights, load_weights(adapted)) == []


def test_parent_with_adapter_files_translates_like_their_checkpoint(data, parent, adapted, adapter_directory):
    de_file, fa_file = adapter_directory / "de.safetensors", adapter_directory / "fa.safetensors"
    expected = run_generate(data, adapted, "de-fa")
    assert get_scores(expected) != get_scores(run_generate(data, parent, "de-fa"))
    assert_same_hypotheses(run_generate(data, parent, "de-fa", "--adapters", de_file, fa_file), expected, tolerance=0)
    assert_same_hypotheses(run_generate(data, adapted, "de-fa", "--adapters", de_file), expected, tolerance=0)

    input_path = data / "test.de-fa.de.txt"
    flags = f"-s de -t fa {SHORT_SEARCH} --path {parent} --adapters {de_file} {fa_file} --input {input_path}"
    assert run_command("translate", flags).stdout.splitlines() == expected.get_texts()
    assert run_command("interactive", flags).get_texts() == expected.get_texts()
    model = TransformerModel.from_pretrained(parent, adapters=[de_file, fa_file], beam=2, max_len_b=20)
    assert model.translate(read_lines(input_path), source_lang="de", target_lang="fa") == expected.get_texts()


def test_parent_with_adapter_files_validates_like_their_checkpoint(data, parent, adapted, adapter_directory):
    flags = f"{data} -s de -t en --log-format json --path"
    adapter_files = [adapter_directory / "de.safetensors", adapter_directory / "en.safetensors"]
    expected = run_command("validate", flags, adapted).get_metrics("valid_loss")
    actual = run_command("validate", flags, parent, "--adapters", *adapter_files).get_metrics("valid_loss")
    assert expected != []
    assert actual == expected


def test_adapter_files_from_separate_runs_compose(data, parent, adapted, adapter_directory, tmp_path):
    en_file = adapter_directory / "en.safetensors"
    fa_checkpoint = train_adapters(data, parent, tmp_path / "fa", "--lang-pairs fa-en,en-fa --adapters", en_file)
    assert find_changed_weights(load_file(en_file), load_weights(fa_checkpoint)) == []
    # The loaded adapter remains frozen when the run resumes without --adapters.
    run_command("train", data, FINETUNE_ANY_PARENT, "--max-update 14 --save-dir", fa_checkpoint.parent)
    assert find_changed_weights(load_file(en_file), load_weights(fa_checkpoint)) == []

    fa_file = export_checkpoint(fa_checkpoint, tmp_path / "fa.safetensors", "--lang fa")
    adapter_flags = ["--adapters", adapter_directory / "de.safetensors", en_file, fa_file]
    for pair, checkpoint in (("en-fa", fa_checkpoint), ("de-en", adapted)):
        actual = run_generate(data, parent, pair, *adapter_flags)
        assert_same_hypotheses(actual, run_generate(data, checkpoint, pair), tolerance=0)
    composed = run_generate(data, parent, "de-fa", *adapter_flags)
    assert get_scores(composed) != get_scores(run_generate(data, adapted, "de-fa"))
    message = get_error_message("generate", data, "--path", adapted, "--adapters", fa_file)
    assert "have different adapters for fa" in message


def test_missing_or_damaged_adapter_files_are_rejected(data, parent, adapted, adapter_directory, tmp_path):
    get_generate_error = partial(get_error_message, "generate", data, "-s de -t fa --path")
    de_file = adapter_directory / "de.safetensors"
    message = get_generate_error(parent, "--adapters", de_file)
    assert "de-fa needs an adapter for fa in the decoder, which has: de" in message
    assert "there is no adapter file" in get_generate_error(parent, "--adapters nothing")
    assert "no adapters for the domain news" in get_generate_error(adapted, "--domain news")

    truncated_file = truncate_file(shutil.copy(de_file, tmp_path / "truncated.safetensors"))
    empty_file = write_lines(tmp_path / "empty", [])
    for path in (truncated_file, parent, empty_file):
        assert f"{path} is damaged" in get_generate_error(parent, "--adapters", path)
    assert "add --overwrite" in get_error_message("adapters", "export", adapted, "-o", truncated_file)


def test_other_parent_neither_loads_the_adapters_nor_is_overwritten(data, parent, adapted, adapter_directory, tmp_path):
    run_command("train", data, MULTILINGUAL, f"--max-update 2 --finetune-from-model {parent} --save-dir {tmp_path}")
    other_parent = tmp_path / LAST_CHECKPOINT
    flags = f"-s de -t fa --path {other_parent} --adapters {adapter_directory}/de.safetensors"
    assert "de.safetensors was trained on another parent" in get_error_message("generate", data, flags)
    assert "add --overwrite" in get_error_message("adapters", "export", adapted, "-o", other_parent)


def test_invalid_export_arguments_are_rejected(parent, adapted, tmp_path):
    get_export_error = partial(get_error_message, "adapters", "export")
    output_path = tmp_path / "out.safetensors"
    assert "no adapters for xx; it has de, en, fa" in get_export_error(adapted, "--lang xx -o", output_path)
    assert "has no adapters" in get_export_error(parent, "-o", output_path)
    assert not output_path.exists()
    assert "this command reads it" in get_export_error(adapted, "-o", adapted)
    assert "must end in .safetensors" in get_export_error(adapted, "--lang de -o", tmp_path / "de.pt")
    assert "not a regular file" in get_export_error(adapted, "-o", tmp_path)


@pytest.mark.parametrize("file_name", ["export.pt", "export.safetensors"])
def test_repeated_export_needs_no_overwrite_flag(adapted, tmp_path, file_name):
    export_checkpoint(adapted, tmp_path / file_name)
    assert export_checkpoint(adapted, tmp_path / file_name).is_file()


def test_unknown_subcommand_is_rejected():
    assert "info or export" in get_error_message("adapters", "list")


def test_info_lists_parent_directions_and_adapters(parent, adapted, adapter_directory):
    parent_lines = run_command("adapters", "info", parent).stdout.splitlines()
    adapted_lines = run_command("adapters", "info", adapted).stdout.splitlines()
    file_lines = run_command("adapters", "info", adapter_directory / "de.safetensors").stdout.splitlines()
    assert parent_lines[1] == adapted_lines[1] == file_lines[0]
    assert parent_lines[-1] == "adapters: none"
    assert adapted_lines[3:7] == [
        "from: de, en, fa",
        "into: de, en, fa",
        "trained directions: de-en, en-de, en-fa, fa-en",
        "unseen directions: de-fa, fa-de",
    ]
    assert file_lines[1:] == [
        "trained on: de-en, en-de",
        "adapters:",
        f"  de: language; {2 * ADAPTER_PARAMETER_COUNT:,} parameters; encoder layers 0; decoder layers 0",
    ]
    assert file_lines[-1] in adapted_lines


def test_exported_model_is_self_contained(data, parent, adapted, adapter_directory, tmp_path):
    parent_copy = shutil.copy(parent, tmp_path / "parent.pt")
    exported = export_checkpoint(parent_copy, tmp_path / "exported.pt", "--adapters", *adapter_directory.iterdir())
    parent_copy.unlink()
    result = run_command(
        "translate", SHORT_SEARCH, "-s de -t fa --path", exported, "--input", data / "test.de-fa.de.txt"
    )
    assert result.stdout.splitlines() == run_generate(data, adapted, "de-fa").get_texts()
    assert "last_optimizer_state" not in load_checkpoint(exported)
    assert str(data).encode() not in exported.read_bytes()


def test_upstream_checkpoint_is_exported_with_its_dictionaries(golden, tmp_path):
    checkpoint = golden / "models/fork-finetuned.pt"
    tokenizer_flags = ["--sentencepiece-model", golden / "text/spm.model"]
    exported = export_checkpoint(checkpoint, tmp_path / "exported.pt", "--data", golden / "data-bin", *tokenizer_flags)
    input_path = write_lines(tmp_path / "input", ["Ein Hund läuft.", "Zwei Männer sitzen."])
    flags = f"-s de -t en {SHORT_SEARCH} --input {input_path}"
    expected = run_command("translate", golden / "data-bin", "--path", checkpoint, *tokenizer_flags, flags).stdout
    assert expected != "\n\n"
    assert run_command("translate", "--path", exported, flags).stdout == expected
