"""Session fixtures: external test data, a synthetic corpus, its data-bin and small trained models."""

import gc
import importlib
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import MULTILINGUAL, PAIRS, ROOT, CommandResult, run_command, run_process, split_arguments
from tiny_pretrained import write_model

from fairseq.utils.files import lock_directory

gc.set_threshold(100_000)  # as the commands do: collections over the objects of torch and Numba are slow
if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")
    importlib.import_module("fast_interpreter").install()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[2]}"
    return report


def get_directory_from_variable(variable, purpose):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {purpose}")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(scope="session")
def test_data():
    return get_directory_from_variable("FAIRSEQ_TEST_DATA", "the directory with data/ and golden/")


@pytest.fixture(scope="session")
def golden(test_data):
    return test_data / "golden"


@pytest.fixture(scope="session")
def upstream_directory():
    return get_directory_from_variable("FAIRSEQ_UPSTREAM", "a directory made by scripts/install_upstream.sh")


@pytest.fixture(scope="session")
def user_environment():
    return get_directory_from_variable(
        "FAIRSEQ_USER_ENVIRONMENT", "a directory made by scripts/install_user_environment.sh"
    )


@pytest.fixture(scope="session")
def upstream(upstream_directory, tmp_path_factory):
    """Yield a function like `helpers.run_command` that runs upstream fairseq's commands in one subprocess."""
    working_directory = tmp_path_factory.mktemp("upstream")
    arguments = [upstream_directory / "bin/python", ROOT / "tests/upstream_scripts/serve.py"]
    environment = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=working_directory, env=environment
    ) as server:

        def run_upstream(command, *parts):
            print(json.dumps([command, *split_arguments(*parts)]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            stdout = (working_directory / "out").read_text(encoding="utf-8")
            stderr = (working_directory / "err").read_text(encoding="utf-8")
            assert status == 0, stderr[-3000:]
            return CommandResult(status, stdout, stderr)

        yield run_upstream


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    """Return `get_or_create(name, create)`, which calls `create(directory)` once across all pytest workers."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def get_or_create(name, create):
        with lock_directory(root / f"creating-{name}", wait=True):
            if not (root / name).exists():
                create(root / name)
        return root / name

    return get_or_create


@pytest.fixture(scope="session")
def raw(cache_directory):
    """The directory of a synthetic parallel corpus in plain text."""

    def write_corpus(directory):
        script = ROOT / "examples/adapters/synthetic_corpus.py"
        run_process([sys.executable, *split_arguments(script, directory, "--train 400 --held-out 20")])

    return cache_directory("raw", write_corpus)


@pytest.fixture(scope="session")
def get_pretrained_directory(raw, cache_directory):
    """Return a function from a key of `tiny_pretrained.CODES` to the directory of that family's tiny model."""

    def get_directory(family):
        return cache_directory(f"published-{family}", partial(write_model, family, raw=raw))

    return get_directory


@pytest.fixture(scope="session")
def prefixes(raw):
    return f"--trainpref {raw}/train --validpref {raw}/valid --testpref {raw}/test"


@pytest.fixture(scope="session")
def data(prefixes, cache_directory):
    """The multilingual data-bin of `raw`. The de-fa direction has only a test set."""

    def preprocess_corpus(directory):
        run_command("preprocess", f"--lang-pairs {PAIRS},de-fa --vocab-size 600", prefixes, "--destdir", directory)

    return cache_directory("bin", preprocess_corpus)


@pytest.fixture(scope="session")
def parent(data, cache_directory):
    """A multilingual checkpoint trained for 12 epochs, which suffices to generate the target language."""

    def train_parent(directory):
        flags = "--dropout 0 --max-epoch 12 --no-epoch-checkpoints"
        run_command("train", data, MULTILINGUAL, flags, "--save-dir", directory)

    return cache_directory("parent", train_parent) / "checkpoint_last.pt"


@pytest.fixture(scope="session")
def adapted(data, parent, cache_directory):
    """The `parent` checkpoint with language adapters that were trained for one more epoch."""

    def train_adapters(directory):
        flags = "--finetune --adapter-latent-size 16 --max-epoch 13 --no-epoch-checkpoints"
        run_command("train", data, MULTILINGUAL, flags, "--restore-file", parent, "--save-dir", directory)

    return cache_directory("adapted", train_adapters) / "checkpoint_last.pt"
