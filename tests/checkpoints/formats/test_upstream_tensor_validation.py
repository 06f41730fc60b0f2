"""Upstream fairseq checkpoints with extra embedding rows, inconsistent shared tensors or unknown tensors."""

import torch
from helpers import get_error_message, load_checkpoint, run_command


def pad_embeddings(checkpoint, extra_row_count, output_path):
    content = load_checkpoint(checkpoint)
    for name, tensor in content["model"].items():
        if name.endswith(("embed_tokens.weight", "output_projection.weight")):
            content["model"][name] = torch.nn.functional.pad(tensor, (0, 0, 0, extra_row_count))
    torch.save(content, output_path)
    return output_path


def test_only_few_extra_embedding_rows_are_accepted(golden, tmp_path):
    original = golden / "models/simple-epoch.pt"
    flags = f"{golden}/data-bin -s de -t en --beam 1 --max-len-b 9"
    result = run_command("generate", flags, "--path", pad_embeddings(original, 3, tmp_path / "padded-3.pt"))
    assert result.get_texts() == run_command("generate", flags, "--path", original).get_texts()
    assert "last 3 rows have none" in result.stderr
    message = get_error_message("generate", flags, "--path", pad_embeddings(original, 9, tmp_path / "padded-9.pt"))
    assert "is not the model's dictionary" in message


def test_shared_tensors_must_be_equal(golden, tmp_path):
    content = load_checkpoint(golden / "models/seed-parent.pt")
    weights = content["model"]
    shared_names = [name for name in weights if name.endswith("decoder.layers.0.fc1.weight")]
    weights[shared_names[-1]] = weights[shared_names[-1]] + 1  # not in place, because the storage is shared
    torch.save(content, tmp_path / "model.pt")
    assert "say that they are shared" in get_error_message("adapters", "info", tmp_path / "model.pt")


def test_third_party_adapter_tensors_are_rejected(golden, tmp_path):
    content = load_checkpoint(golden / "models/bilingual.pt")
    name = "encoder.layers.0.adapters.de.down_proj.weight"
    content["model"][name] = torch.ones(3, 64)
    torch.save(content, tmp_path / "model.pt")
    assert f"has the tensor {name}" in get_error_message("adapters", "info", tmp_path / "model.pt")
