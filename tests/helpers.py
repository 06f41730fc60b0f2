"""Helpers that run the commands, parse their output and compare checkpoints."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from fairseq.cli.main import run_program
from fairseq.config import command_table
from fairseq.modules.backend_module import set_backend
from fairseq.ops.selection import create_backend

COMMANDS = {
    command.name.removeprefix("fairseq-").replace("-", "_"): command for command in command_table.COMMANDS.values()
}
ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
CUDA_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU  # on a CPU, Triton's interpreter runs
PAIRS = "de-en,en-de,fa-en,en-fa"
# Small, but with heads wide enough for the CPU kernels.
SIZES = """--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32 --encoder-ffn-embed-dim 64
    --decoder-ffn-embed-dim 64 --encoder-attention-heads 2 --decoder-attention-heads 2"""
OPTIMIZER = """--optimizer adam --adam-betas 0.9,0.98 --lr 0.01 --lr-scheduler inverse_sqrt --warmup-updates 20
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 600 --log-format json"""
MULTILINGUAL = f"""--task multilingual_translation --lang-pairs {PAIRS} --arch multilingual_transformer {SIZES} {OPTIMIZER}
    --share-encoders --share-decoders --share-all-embeddings --decoder-langtok"""
BILINGUAL = f"-s de -t en --arch transformer {SIZES} {OPTIMIZER}"


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    def get_lines(self, kind):
        """Map each sentence id to the fields of its output lines of type `kind` (S, T, H, D, P or A)."""
        fields_by_id = defaultdict(list)
        for line in self.stdout.split("\n"):
            label, *fields = line.split("\t")
            if label.startswith(f"{kind}-"):
                fields_by_id[int(label[2:])].append(fields)
        return dict(sorted(fields_by_id.items()))

    def get_texts(self, kind="D"):
        """Return the text of the first line of type `kind` for each sentence."""
        return [lines[0][-1] for lines in self.get_lines(kind).values()]

    def get_records(self, key):
        """Return the JSON log records that contain `key`."""
        records = map(json.loads, re.findall(r'(?:^|[ :])(\{"\w+": .*\})$', self.stdout, re.MULTILINE))
        return [record for record in records if key in record]

    def get_metrics(self, key):
        return [float(record[key]) for record in self.get_records(key)]

    @property
    def last_line(self):
        return self.stdout.splitlines()[-1]


def split_arguments(*parts):
    """Return an argument list in which strings are split by shell rules and paths are single arguments."""
    arguments = []
    for part in parts:
        arguments += shlex.split(part) if isinstance(part, str) else [str(part)]
    return arguments


def invoke_command(command, *parts):
    """Run `command` in this process, which avoids importing torch again. The exit status is not checked."""
    stdout = io.TextIOWrapper(io.BytesIO(), write_through=True)
    stderr = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = run_program(command, split_arguments(*parts))
    return CommandResult(status, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())


def run_command(command, *parts):
    result = invoke_command(command, *parts)
    assert result.status == 0, result.stderr
    return result


def get_error_message(command, *parts):
    """Assert that `command` fails with a user error, and return the one-line message."""
    result = invoke_command(command, *parts)
    message = result.stderr.splitlines()[-1] if result.stderr else ""
    assert result.status == 1, result
    assert ": error: " in message, result
    assert len(message) < 700, result
    return message


def get_installed_command(command, *parts):
    """Return the argument list that starts the installed `fairseq-<command>` script as a subprocess."""
    return [str(Path(sys.executable).with_name(f"fairseq-{command}")), *split_arguments(*parts)]


def run_process(arguments, *, stdin="", check=True, env=None, cwd=None):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path} | (env or {})
    process = subprocess.run(
        arguments, input=stdin.encode(), capture_output=True, env=environment, cwd=cwd, timeout=400
    )
    result = CommandResult(process.returncode, process.stdout.decode(), process.stderr.decode())
    if check:
        assert result.status == 0, result.stderr[-3000:]
    return result


def _parse_scores(lines):
    return [float(score) for fields in lines for score in fields[0].split()]


def assert_same_hypotheses(actual_result, expected_result, tolerance=1e-3):
    """Assert that the H, D and P lines of two results have equal texts, and scores within `tolerance`."""
    assert actual_result.get_lines("H").keys() == expected_result.get_lines("H").keys()
    for kind in "HDP":
        actual_by_id = actual_result.get_lines(kind)
        for sentence_id, expected in expected_result.get_lines(kind).items():
            actual = actual_by_id[sentence_id]
            label = f"{kind}-{sentence_id}"
            assert [fields[1:] for fields in actual] == [fields[1:] for fields in expected], label
            assert _parse_scores(actual) == pytest.approx(_parse_scores(expected), abs=tolerance), label


def create_test_backend(name, precision=torch.float32):
    return create_backend(name, CUDA_DEVICE if name == "cuda" else CPU, precision, head_dim=1)


def apply_backend(model, name, precision=torch.float32):
    set_backend(model, create_test_backend(name, precision))
    return model


def load_checkpoint(path):
    return torch.load(path, weights_only=False)


def load_weights(path):
    return load_checkpoint(path)["model"]


def have_same_bits(first, second):
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def assert_same_weights(first, second):
    """Assert that the checkpoints at the paths `first` and `second` have bitwise identical weights."""
    first_weights = load_weights(first)
    second_weights = load_weights(second)
    assert first_weights.keys() == second_weights.keys()
    differing_names = [name for name in first_weights if not have_same_bits(first_weights[name], second_weights[name])]
    assert differing_names == []


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def read_lines(path):
    return path.read_text(encoding="utf-8").split("\n")[:-1]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


# Common variations in text files. Every variant must give the same result as the unmodified file.
FILE_VARIANTS = {
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "no last newline": lambda content: content.rstrip(b"\n"),
    "trailing spaces": lambda content: content.replace(b"\n", b" \t\n"),
}
