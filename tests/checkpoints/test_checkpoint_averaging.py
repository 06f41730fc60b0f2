"""Averaging the checkpoints of an adapter run."""

import sys

import torch
from helpers import (
    MULTILINGUAL,
    ROOT,
    get_error_message,
    have_same_bits,
    load_weights,
    run_command,
    run_process,
    split_arguments,
)
from training_helpers import LAST_CHECKPOINT


def test_averaging_computes_adapter_means_and_preserves_frozen_weights(data, parent, tmp_path):
    train_flags = f"--finetune --max-update 6 --save-interval-updates 2 --finetune-from-model {parent}"
    run_command("train", data, MULTILINGUAL, train_flags, "--save-dir", tmp_path)
    output_path = tmp_path / "mean.pt"
    flags = f"--inputs {tmp_path} --num-update-checkpoints 3 --output {output_path}"
    run_process([sys.executable, ROOT / "scripts/average_checkpoints.py", *split_arguments(flags)])

    frozen_weights = load_weights(parent)
    input_weights = [load_weights(tmp_path / f"checkpoint_1_{update}.pt") for update in (2, 4, 6)]
    for name, actual in load_weights(output_path).items():
        if name in frozen_weights:
            assert have_same_bits(actual, frozen_weights[name]), name
        else:
            expected = sum(weights[name] for weights in input_weights) / 3
            assert torch.allclose(actual, expected, atol=1e-6), name
    assert output_path.stat().st_size < (tmp_path / LAST_CHECKPOINT).stat().st_size
    assert len(run_command("generate", data, "-s de -t en --path", output_path).get_texts()) == 20

    message = get_error_message("average_checkpoints", flags, "--num-update-checkpoints 4")
    assert "has 3 such checkpoints, not 4" in message
    message = get_error_message(
        "average_checkpoints", "--inputs", parent, output_path, "--output", tmp_path / "rejected"
    )
    assert "differ in their tensors" in message
