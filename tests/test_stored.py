"""Files that a released version wrote, from synthetic text. They are never regenerated: every later version must open them."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, CommandResult, assert_same_hypotheses, run_command

# How each directory's `run/` was trained. It holds: 1, adapters for a parent; 2, an AB-Net; 3, a new language beside LoRA by
# family; 4, adapters over a Marian model, of which `parent/` is a copy.
TRAINING_FLAGS = {
    "1": "--finetune --adapter-latent-size 4",
    "2": "",
    "3": "--finetune",
    "4": "--finetune --pretrained parent",
}
# The AB-Net's record is of two passes, as 0.2.0 made them: the rule for stopping earlier has changed since.
INFERENCE_FLAGS = {"2": "--mask-pred-iter 2", "3": "-s fr", "4": "--pretrained parent"}
VALIDATION_COUNTS = {"1": 2, "2": 1, "3": 1, "4": 1}  # in each directory's record
FLAGS = "--lr 0.01 --dropout 0 --fp32 --batch-size 10 --no-epoch-checkpoints --log-format json"


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/stored").iterdir()))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path / "stored"))
    return CommandResult(0, (tmp_path / "stored/expected.txt").read_text(encoding="utf-8"), "")


def test_stored_checkpoint_reproduces_its_translations(request, stored):
    flags = INFERENCE_FLAGS.get(request.node.callspec.id, "")
    result = run_command("generate", "data-bin --path run/checkpoint_last.pt --max-len-b 8", flags)
    assert_same_hypotheses(result, stored)
    assert result.get_lines("T") == stored.get_lines("T")
    result = run_command(
        "translate",
        flags,
        "--path run/checkpoint_last.pt --max-len-b 8 --input",
        next(Path("data-bin").glob("test.*-en.[!e]*.txt")),
    )
    assert result.stdout.splitlines() == stored.get_texts()


@pytest.mark.parametrize("stored", ["3"], indirect=True)
def test_stored_export_and_adapter_file_reproduce_their_translations(stored):
    result = run_command("generate", "data-bin -s fr --max-len-b 8 --path parent.pt --adapters adapters.safetensors")
    assert_same_hypotheses(result, stored)


def test_stored_run_resumes_with_its_recorded_losses(request, stored):
    result = run_command(
        "train", "data-bin", FLAGS, TRAINING_FLAGS[request.node.callspec.id], "--max-update 8 --save-dir run"
    )
    # The directories have no best checkpoint, so the start is the baseline, which a few updates need not beat.
    assert [line for line in result.stderr.splitlines() if "no validation beat the baseline" not in line] == []
    assert len(stored.get_metrics("valid_loss")) == VALIDATION_COUNTS[request.node.callspec.id]
    for key in ("train_loss", "valid_loss", "valid_best_loss"):
        assert result.get_metrics(key) == pytest.approx(stored.get_metrics(key), abs=0.002)
