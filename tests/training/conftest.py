import pytest
from helpers import read_lines, run_command, write_lines
from training_helpers import CLIENT_FLAGS


@pytest.fixture(scope="session")
def client_data(raw, parent, cache_directory):
    """Data-bins `a` and `b`, with the same vocabulary and validation set but different training text."""

    def write_data_bins(directory):
        for name, first_line in (("a", 0), ("b", 40)):
            for language in ("de", "en"):
                lines = read_lines(raw / f"train.de-en.{language}")[first_line : first_line + 40]
                write_lines(directory / f"train-{name}.{language}", lines)
            prefixes = f"--trainpref {directory}/train-{name} --validpref {raw}/valid"
            run_command(
                "preprocess", f"--pretrained {parent} --lang-pairs de-en {prefixes} --destdir {directory / name}"
            )

    return cache_directory("client-data", write_data_bins)


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def finetune_flags(parent, run_directory):
    """Flags that fine-tune adapters for one epoch of `client_data` and save into `run_directory`."""
    return f"{CLIENT_FLAGS} --finetune --finetune-from-model {parent} --max-epoch 1 --save-dir {run_directory}"
