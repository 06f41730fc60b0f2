"""fairseq-generate rejects checkpoints that are corrupt, too new, or contain executable pickles."""

import os
import pickle
import shutil

import pytest
import torch
from helpers import get_error_message, load_checkpoint, truncate_file


class MkdirOnUnpickle:
    """An object that creates the directory `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def write_invalid_checkpoint(path, defect, valid_path, marker_path):
    """Write a file with `defect` to `path`. The pickled code, if any, creates `marker_path` when it runs."""
    checkpoint = load_checkpoint(valid_path)
    weights = checkpoint["model"]
    match defect:
        case "truncated":
            truncate_file(shutil.copyfile(valid_path, path))
        case "empty":
            path.touch()
        case "text":
            path.write_text("not a model")
        case "bare tensor":
            torch.save(torch.ones(1), path)
        case "code in checkpoint":
            torch.save(checkpoint | {"task_state": MkdirOnUnpickle(marker_path)}, path)
        case "code in bare pickle":
            path.write_bytes(pickle.dumps(MkdirOnUnpickle(marker_path), protocol=2))
        case "missing tensor":
            del weights[next(iter(weights))]
            torch.save(checkpoint, path)
        case "NaN":
            nan_weights = {name: tensor * torch.nan for name, tensor in weights.items()}
            torch.save(checkpoint | {"model": nan_weights}, path)
        case _:
            raise ValueError(f"unknown defect: {defect}")


@pytest.mark.parametrize(
    "defect",
    ["truncated", "empty", "text", "bare tensor", "code in checkpoint", "code in bare pickle", "missing tensor", "NaN"],
)
def test_invalid_checkpoint_is_rejected_without_executing_code(data, parent, tmp_path, defect):
    path, marker_path = tmp_path / "bad.pt", tmp_path / "executed"
    write_invalid_checkpoint(path, defect, parent, marker_path)
    expected_message = "NaN" if defect == "NaN" else "bad.pt"
    assert expected_message in get_error_message("generate", data, "-s de -t en --path", path)
    assert not marker_path.exists()


def test_newer_checkpoint_version_is_rejected(data, parent, tmp_path):
    torch.save(load_checkpoint(parent) | {"fairseq_adapters": {"format_version": 99}}, tmp_path / "new.pt")
    assert "newer fairseq-adapters" in get_error_message("generate", data, "--path", tmp_path / "new.pt")
