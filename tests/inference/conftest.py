import pytest
from helpers import BILINGUAL, read_lines, run_command, write_lines
from inference_helpers import DE_EN

from fairseq.models.transformer import TransformerModel


@pytest.fixture(scope="session")
def german_sentences(raw):
    return read_lines(raw / "test.de")


@pytest.fixture(scope="session")
def greedy_model(parent):
    """The parent model, configured for greedy de-en translation."""
    return TransformerModel.from_pretrained(parent, beam=1, **DE_EN)


@pytest.fixture
def translate_file(tmp_path):
    """A function that runs fairseq-translate on a file of `lines` and returns the output lines."""

    def translate_lines(lines, *flags):
        input_path = write_lines(tmp_path / "input", lines)
        result = run_command("translate", "--beam 1 --input", input_path, *flags)
        return result.stdout.split("\n")[:-1]

    return translate_lines


@pytest.fixture
def train_small_model(tmp_path):
    """A function that preprocesses a de-en corpus, trains for one update and returns the model."""

    def train_model(sources, targets, preprocess_flags):
        write_lines(tmp_path / "train.de", sources)
        write_lines(tmp_path / "train.en", targets)
        run_command("preprocess", f"--trainpref {tmp_path}/train --destdir {tmp_path}/bin", preprocess_flags)
        run_command(
            "train", tmp_path / "bin", BILINGUAL, f"--max-update 1 --disable-validation --save-dir {tmp_path}/run"
        )
        return TransformerModel.from_pretrained(tmp_path / "run/checkpoint_last.pt", beam=1, max_len_b=3)

    return train_model
