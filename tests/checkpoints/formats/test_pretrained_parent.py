"""A checkpoint references its pretrained parent model, and verifies that model's weights when it is loaded."""

import shutil
from unittest.mock import Mock

import huggingface_hub
import torch
from helpers import assert_same_hypotheses, get_error_message, run_command
from pretrained_support import BEST_CHECKPOINT, TRAINING_FLAGS, edit_tensors, write_small_data_bin
from safetensors.torch import load_file


def test_checkpoint_loads_parent_from_hub_or_local_copy(
    monkeypatch, nllb_directory, nllb_data_bin, get_pretrained_directory, tmp_path
):
    snapshot = shutil.copytree(nllb_directory, tmp_path / "snapshots/abc123")
    requested_revisions = set()

    def download_file(repository, file_name, revision):
        requested_revisions.add((repository, revision))
        if not (snapshot / file_name).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(file_name, response=Mock())
        return snapshot / file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    flags = f"--finetune --finetune-from-model owner/model --max-update 2 --save-dir {tmp_path}/run"
    run_command("train", nllb_data_bin, flags, TRAINING_FLAGS)
    assert requested_revisions == {("owner/model", "main"), ("owner/model", "abc123")}

    checkpoint = tmp_path / "run" / BEST_CHECKPOINT
    exported = tmp_path / "exported.pt"
    generation_flags = f"{nllb_data_bin} --max-len-b 9 --path {checkpoint}"
    expected = run_command("generate", generation_flags)
    run_command("adapters", "export", checkpoint, "-o", exported)

    local_copy = shutil.move(snapshot, tmp_path / "moved")
    assert "has none of the files" in get_error_message("generate", generation_flags)
    assert_same_hypotheses(run_command("generate", generation_flags, "--pretrained", local_copy), expected, tolerance=0)
    assert_same_hypotheses(run_command("generate", generation_flags, "--path", exported), expected, tolerance=0)
    message = get_error_message("generate", generation_flags, "--pretrained", get_pretrained_directory("m2m"))
    assert "does not have the weights of the owner/model" in message


def test_parent_copy_must_have_identical_weights(copy_model, raw, tmp_path):
    parent_directory = copy_model("m2m")
    data_bin = write_small_data_bin(raw, parent_directory, tmp_path)
    flags = f"--finetune --finetune-from-model {parent_directory} --max-update 1 --fp32 --save-dir {tmp_path}/run"
    run_command("train", data_bin, flags)
    info_command = "adapters", "info", tmp_path / "run/checkpoint_last.pt"

    converted_copy = copy_model("m2m", "converted")
    torch.save(load_file(converted_copy / "model.safetensors"), converted_copy / "pytorch_model.bin")
    (converted_copy / "model.safetensors").unlink()
    assert run_command(*info_command, "--pretrained", converted_copy).stdout == run_command(*info_command).stdout

    permuted_copy = copy_model("m2m", "permuted")
    with edit_tensors(permuted_copy) as tensors:
        tensors["model.shared.weight"][[200, 201]] = tensors["model.shared.weight"][[201, 200]]
    assert "does not have the weights" in get_error_message(*info_command, "--pretrained", permuted_copy)

    with edit_tensors(parent_directory) as tensors:
        tensors["model.decoder.layer_norm.bias"][-1] += 1e-3
    assert "does not have the weights" in get_error_message(*info_command)
    assert "no such parent" in get_error_message("adapters", "info", parent_directory, "--pretrained", converted_copy)


def test_resume_is_rejected_after_parent_weights_change(copy_model, raw, tmp_path):
    parent_directory = copy_model("m2m")
    data_bin = write_small_data_bin(raw, parent_directory, tmp_path)
    flags = f"{data_bin} --finetune-from-model {parent_directory} --max-update 1 --fp32 --save-dir {tmp_path}/run"
    run_command("train", flags)
    run_command("train", flags, "--max-update 2")
    with edit_tensors(parent_directory) as tensors:
        tensors["model.decoder.layers.0.fc1.bias"] += 1e-3
    assert "has changed since the run" in get_error_message("train", flags)
    assert "did not start from" in get_error_message("train", flags, "--lr 0.01")
