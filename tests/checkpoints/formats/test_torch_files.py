"""Loading both of torch's file formats, and the objects that upstream pickles, without executing code."""

import argparse
import os
import pickle
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_hypotheses,
    assert_same_weights,
    get_error_message,
    have_same_bits,
    load_checkpoint,
    run_command,
    run_process,
)

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.formats.torch_files import load_torch_file
from fairseq.errors import UserError

FORMATS = ["zip", "legacy"]
GENERATION_FLAGS = "-s de -t en --beam 2 --max-len-b 10"


def save_in_format(content, path, file_format):
    torch.save(content, path, _use_new_zipfile_serialization=file_format == "zip")
    return path


@pytest.mark.parametrize("file_format", FORMATS)
def test_loading_preserves_dtypes_strides_and_shared_storage(tmp_path, file_format):
    matrix = torch.arange(24.0).view(4, 6)
    dtypes = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
    expected = OrderedDict({name: matrix.to(getattr(torch, name)) for name in dtypes})
    expected |= {"tied": matrix, "view": matrix[1:, 2::2].T, "scalar": torch.tensor(3.0), "empty": torch.empty(0, 2)}
    expected["parameter"] = torch.nn.Parameter(matrix + 1)
    expected["zip end marker"] = torch.tensor([*b"PK\x05\x06", *[0] * 18], dtype=torch.uint8)
    expected._metadata = {"": {"version": 1}}  # as in a module's state_dict
    actual = load_torch_file(save_in_format(expected, tmp_path / "tensors.pt", file_format))
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert actual[name].stride() == tensor.stride(), name
        assert torch.equal(actual[name], tensor), name
    base_address = actual["float32"].data_ptr()
    assert actual["tied"].data_ptr() == base_address
    assert actual["view"].data_ptr() == base_address + 8 * matrix.itemsize


@pytest.mark.parametrize("file_format", FORMATS)
def test_settings_and_numpy_values_load(tmp_path, file_format):
    python_values = {
        "args": argparse.Namespace(lr=[0.1], betas=(0.9, 0.98)),
        "bytes": b"\xff\0",
        "set": {1},
        "text": "\u0641",
    }
    content = python_values | {"counts": np.arange(3), "score": np.float32(1.5)}
    actual = load_torch_file(save_in_format(content, tmp_path / "settings.pt", file_format))
    assert actual.pop("counts").tolist() == [0, 1, 2]
    assert actual.pop("score") == 1.5
    assert actual == python_values


def test_legacy_file_truncated_at_any_offset_is_rejected(tmp_path):
    content = {"args": argparse.Namespace(arch="transformer"), "model": {"a": torch.ones(3), "b": torch.ones(2).half()}}
    path = save_in_format(content, tmp_path / "model.pt", "legacy")
    assert have_same_bits(Checkpoint.load(path).weights["b"], content["model"]["b"])
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(UserError, match=r"model\.pt is (damaged|refused)"):
            Checkpoint.load(path)


class CallsOnLoad:
    """An object whose pickle calls `function(*arguments)` when it is loaded."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("function", [os.mkdir, exec, pickle.loads, torch.storage._load_from_bytes])
def test_checkpoint_that_would_execute_code_is_rejected(tmp_path, file_format, function):
    marker = str(tmp_path / "marker")
    nested_pickle = pickle.dumps(CallsOnLoad(os.mkdir, marker), 2)
    argument_by_function = {os.mkdir: marker, exec: f"import os; os.mkdir({marker!r})"}
    argument = argument_by_function.get(function, nested_pickle)
    content = {"args": argparse.Namespace(seed=CallsOnLoad(function, argument)), "model": {}}
    with pytest.raises(UserError, match=rf"is refused: loading its \S*{function.__name__} object"):
        Checkpoint.load(save_in_format(content, tmp_path / "model.pt", file_format))
    assert not os.path.exists(marker)


@pytest.mark.parametrize("file_format", FORMATS)
def test_pretrained_weights_that_would_execute_code_are_rejected(tmp_path, file_format):
    model_directory = shutil.copytree(ROOT / "tests/stored/4/parent", tmp_path / "model")
    content = {"weight": CallsOnLoad(os.mkdir, str(tmp_path / "marker"))}
    save_in_format(content, model_directory / "pytorch_model.bin", file_format)
    message = get_error_message("translate", "--path", model_directory, "--input", model_directory / "config.json")
    assert "pytorch_model.bin is refused" in message
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("release", ["2.0.0", "2.0.6", "2.1.2", "2.4.0"])
def test_omegaconf_configs_load_as_builtin_containers(release, file_format):
    content = Checkpoint.load(ROOT / f"tests/omegaconf_pickles/{release}.{file_format}.pt").content
    assert content["betas"] == [0.9, 0.98]
    assert content["cfg"] == {
        "model": {"width": 32, "decoder": {"width": 32}, "path": None, "absent": None},
        "optimization": {"lr": [0.25], "stages": [{"lr": [0.25]}]},
        "typed": {"name": "adam", "steps": 3, "rate": 0.5, "enabled": True, "limit": None},
    }


@pytest.fixture(scope="session")
def upstream_checkpoints(golden, upstream_directory, cache_directory):
    def write_checkpoints(directory):
        directory.mkdir()
        script = ROOT / "tests/upstream_scripts/pickle_objects.py"
        arguments = [upstream_directory / "bin/python", script, golden / "models/bilingual.pt", directory]
        run_process(arguments, cwd=directory, env={"PYTHONPATH": ""})

    return cache_directory("upstream-objects", write_checkpoints)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    ("name", "pickled_global"),
    [
        ("meters", b"fairseq.meters\nAverageMeter"),
        ("logging-meters", b"fairseq.logging.meters\nAverageMeter"),
        ("config-namespace", b"omegaconf.dictconfig\nDictConfig"),
        ("config-nested", b"omegaconf.listconfig\nListConfig"),
    ],
)
def test_upstream_checkpoint_with_pickled_objects_generates_and_averages(
    golden, upstream_checkpoints, tmp_path, name, pickled_global, file_format
):
    checkpoint = upstream_checkpoints / f"{name}.{file_format}.pt"
    original = golden / "models/bilingual.pt"
    assert pickled_global in checkpoint.read_bytes()
    actual = run_command("generate", golden / "data-bin", GENERATION_FLAGS, "--path", checkpoint)
    expected = run_command("generate", golden / "data-bin", GENERATION_FLAGS, "--path", original)
    assert_same_hypotheses(actual, expected, tolerance=0)

    average = tmp_path / "average.pt"
    run_command("average_checkpoints", "--inputs", checkpoint, original, "--output", average)
    assert_same_weights(average, original)
    unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(average)
    assert not any("fairseq" in global_name for global_name in unsafe_globals)
    if "meters" in name:
        assert load_checkpoint(average)["extra_state"]["train_meters"]["train_loss"]["sum"] == 10
