"""Input and output handling of fairseq-translate and fairseq-interactive."""

import shutil
import subprocess
from subprocess import PIPE

import pytest
from helpers import (
    FILE_VARIANTS,
    assert_same_hypotheses,
    get_error_message,
    get_installed_command,
    invoke_command,
    read_lines,
    run_command,
    run_process,
    write_lines,
)
from inference_helpers import generate_de_fa

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SIGPIPE_EXIT_STATUS = 141


@pytest.fixture
def generate_result(data, adapted):
    return generate_de_fa(data, adapted)


def test_standalone_checkpoint_translates_stdin_line_by_line(raw, adapted, generate_result, tmp_path):
    lines = read_lines(raw / "test.de")
    expected = generate_result.get_texts()
    checkpoint_path = shutil.copy(adapted, tmp_path / "model.pt")
    arguments = get_installed_command("translate", "--path", checkpoint_path, "-s de -t fa")
    text = "\n".join(["", lines[0].replace(" ", "\r", 1), " \t", *lines[1:]])
    result = run_process(arguments, stdin=text, env=ASCII_LOCALE)
    assert result.stdout.split("\n") == ["", expected[0], "", *expected[1:], ""]


def test_piped_input_is_translated_unbuffered_until_stdout_closes(raw, adapted, generate_result):
    arguments = get_installed_command("translate", "--path", adapted, "-s de -t fa")
    with subprocess.Popen(arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE, encoding="utf-8") as process:
        for line, expected in zip(read_lines(raw / "test.de")[:3], generate_result.get_texts(), strict=False):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == f"{expected}\n"
        process.stdout.close()  # simulates piping into `head`
        print("Der Mann.", file=process.stdin, flush=True)
        stderr = process.stderr.read()
    assert "Traceback" not in stderr
    assert "Fatal" not in stderr
    assert process.returncode == SIGPIPE_EXIT_STATUS


def test_piped_lines_before_an_invalid_line_are_translated(adapted):
    arguments = get_installed_command("translate", "--path", adapted, "-s de --bpe sentencepiece")
    process = subprocess.run(arguments, input=b"Der Hund.\n\xff\n", capture_output=True)
    assert process.returncode == 1
    assert process.stdout.count(b"\n") == 1
    assert b"standard input, line 2" in process.stderr


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_line_endings_and_bom_do_not_change_translations(raw, adapted, generate_result, tmp_path, variant):
    (tmp_path / "in").write_bytes(FILE_VARIANTS[variant]((raw / "test.de").read_bytes()))
    flags = f"--path {adapted} -s de -t fa --input {tmp_path}/in"
    assert run_command("translate", flags).stdout.splitlines() == generate_result.get_texts()
    assert_same_hypotheses(run_command("interactive", flags), generate_result)


@pytest.mark.parametrize("command", ["translate", "interactive"])
@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"Der Mann.\n\xff\n", "in, line 2: not UTF-8"),
        (b"Der Mann.\n" + b"den " * 2000, "in, line 2: 2001 tokens, where the limit is 1024"),
        ("▁Der ▁Mann .\n".encode(), "already split into subwords"),
    ],
    ids=["invalid-utf8", "overlong", "subwords"],
)
def test_invalid_input_is_rejected_before_writing_output(adapted, tmp_path, command, content, expected_message):
    (tmp_path / "in").write_bytes(content)
    flags = f"--path {adapted} -s de -t en --input {tmp_path}/in"
    if command == "translate":
        flags += f" --output {tmp_path}/out"
    assert expected_message in get_error_message(command, flags)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_overlong_line_in_a_later_buffer_is_rejected_before_writing_output(parent, tmp_path):
    input_path = write_lines(tmp_path / "input", ["..."] * 10_001 + ["den " * 1100])
    result = invoke_command("translate", "-s de -t en --path", parent, "--input", input_path)
    assert result.stdout == ""
    assert "line 10002: 1101 tokens" in result.stderr


def test_skipped_input_line_yields_an_empty_output_line(adapted, tmp_path):
    input_path = write_lines(tmp_path / "in", ["Der Mann.", "Mann " * 2000, "Die Frau."])
    flags = f"--path {adapted} -s de -t en --input {input_path} --skip-invalid-size-inputs-valid-test"
    result = run_command("translate", flags, "--output", tmp_path / "out")
    assert [bool(line) for line in read_lines(tmp_path / "out")] == [True, False, True]
    assert result.stderr.count("tokens: line 2") == 1


def test_huge_length_limits_are_clamped_or_rejected(raw, parent):
    flags = f"--path {parent} -s de -t en --beam 1 --input {raw}/test.de"
    expected = run_command("translate", flags, "--max-len-b 1023").stdout
    assert run_command("translate", flags, "--max-len-a 1e308").stdout == expected
    assert "--max-len-b is too large" in get_error_message("translate", flags, f"--max-len-b {10**400}")
