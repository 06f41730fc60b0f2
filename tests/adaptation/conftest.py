import shutil

import pytest
from adaptation_support import FLAGS, write_corpus
from helpers import run_command


@pytest.fixture(scope="session")
def finished_run(raw, parent, cache_directory):
    """A directory with client.tsv, the --output directory `client` of a run on it, and that run's log."""

    def run_adapt(directory):
        corpus = write_corpus(directory / "client.tsv", raw)
        result = run_command("adapt", FLAGS, "--model", parent, "--corpus", corpus, "--output", directory / "client")
        (directory / "log").write_text(result.stdout + result.stderr, encoding="utf-8")

    return cache_directory("adaptation", run_adapt)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "client"


@pytest.fixture
def finished_output(finished_run, output_directory):
    """`output_directory`, with a copy of the finished run."""
    return shutil.copytree(finished_run / "client", output_directory)


@pytest.fixture
def adapt_flags(finished_run, parent, output_directory):
    """The finished run's flags, with `output_directory` as --output."""
    return f"{FLAGS} --model {parent} --corpus {finished_run}/client.tsv --output {output_directory}"
