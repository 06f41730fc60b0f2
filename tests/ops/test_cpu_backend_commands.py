"""The serial CPU kernels against the reference back end and the threaded kernels, through the commands."""

import pytest
import torch
from helpers import MULTILINGUAL, assert_same_hypotheses, run_command

from fairseq.ops.cpu.kernels import launch

SERIAL_FLAGS = "--cpu"
REFERENCE_FLAGS = "--cpu --backend reference"


@pytest.fixture(autouse=True)
def single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def enable_threaded_kernels(monkeypatch):
    torch.set_num_threads(2)
    monkeypatch.setattr(launch, "_MIN_THREADED_SIZE", 0)
    monkeypatch.setattr(launch, "_MIN_BALANCED_SIZE", 0)


@pytest.mark.parametrize("variant", ["reference", "two threads"])
def test_training_and_search_match_the_serial_kernels(data, parent, adapted, monkeypatch, variant):
    def train_and_generate(backend_flags):
        flags = f"{data} {MULTILINGUAL} {backend_flags} --fp32 --dropout 0 --max-update 4 --log-interval 1 --no-save"
        metrics = []
        for mode_flags in ("", f"--finetune --finetune-from-model {parent}"):
            result = run_command("train", flags, mode_flags)
            for key in ("loss", "gnorm", "valid_loss"):
                metrics += result.get_metrics(key)
        return metrics, run_command("generate", data, backend_flags, "-s de -t fa --print-alignment --path", adapted)

    expected_metrics, expected_output = train_and_generate(SERIAL_FLAGS)
    if variant == "two threads":
        enable_threaded_kernels(monkeypatch)
    actual_metrics, actual_output = train_and_generate(REFERENCE_FLAGS if variant == "reference" else "--cpu")
    assert actual_metrics == pytest.approx(expected_metrics, abs=0.005)
    assert_same_hypotheses(actual_output, expected_output)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_reference_half_precision_loss_matches_float32(data, precision):
    flags = f"{data} {MULTILINGUAL} --dropout 0 --max-update 4 --log-interval 1 --no-save --disable-validation"
    expected = run_command("train", flags, SERIAL_FLAGS, "--fp32").get_metrics("loss")
    actual = run_command("train", flags, REFERENCE_FLAGS, precision).get_metrics("loss")
    assert actual == pytest.approx(expected, abs=0.03)
