"""Commands never overwrite their inputs, and replace a different model only with --overwrite."""

import shutil

import pytest
from helpers import get_error_message, read_directory, run_command, write_lines
from model_file_support import LAST_CHECKPOINT, SEARCH_FLAGS


def read_files_recursively(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_output_path_that_is_an_input_is_rejected(data, parent, adapted, domain_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "bin", dirs_exist_ok=True)
    shutil.copy(adapted, "m.pt")
    shutil.copy(parent, "other.pt")
    shutil.copy(domain_runs / "acme.safetensors", "a.safetensors")
    write_lines(tmp_path / "x.de", ["Ein Hund."])
    write_lines(tmp_path / "x.en", ["A dog."])
    (tmp_path / "symlink").symlink_to("x.de")
    (tmp_path / "hardlink").hardlink_to("x.de")
    original_files = read_files_recursively(tmp_path)

    translate_flags = f"bin {SEARCH_FLAGS} --path m.pt --adapters a.safetensors --input x.de"
    input_paths = "m.pt a.safetensors x.de bin/../x.de symlink hardlink bin/dict.de.txt bin/test.de-en.de.txt".split()
    for output_flag in ("--output", "--log-file"):
        for input_path in input_paths:
            assert "this command reads it" in get_error_message("translate", translate_flags, output_flag, input_path)
        assert "existing binary file" in get_error_message("translate", translate_flags, output_flag, "other.pt")
    assert "both name" in get_error_message("translate", translate_flags, "--output new --log-file new")

    flags_by_command = {
        "evaluate": "--system one m.pt --testpref x --log-file x.en",
        "train": "bin --finetune-from-model m.pt --log-file m.pt",
        "adapters": "export m.pt --adapters a.safetensors -o a.safetensors --overwrite",
        "average_checkpoints": "--inputs m.pt m.pt --output m.pt --overwrite",
    }
    for command, flags in flags_by_command.items():
        assert "this command reads it" in get_error_message(command, flags)
    assert read_files_recursively(tmp_path) == original_files

    # A command may replace the text output of a previous run, even inside the data-bin.
    for _ in range(2):
        run_command("translate", translate_flags, "--output bin/x.hypotheses.txt --log-file x.log")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("adapters", "export {} -o out.safetensors"),
        ("adapters", "export {} -o out.pt"),
        ("average_checkpoints", "--inputs {} --output out.pt"),
    ],
)
def test_replacing_different_model_requires_overwrite(domain_runs, tmp_path, monkeypatch, command, flags):
    monkeypatch.chdir(tmp_path)
    acme_flags = flags.format(domain_runs / "acme" / LAST_CHECKPOINT)
    beta_flags = flags.format(domain_runs / "beta" / LAST_CHECKPOINT)
    run_command(command, acme_flags)
    original_files = read_directory(tmp_path)
    run_command(command, acme_flags)
    assert "add --overwrite" in get_error_message(command, beta_flags)
    assert read_directory(tmp_path) == original_files

    run_command(command, beta_flags, "--overwrite")
    assert read_directory(tmp_path).keys() == original_files.keys()
    assert read_directory(tmp_path) != original_files
