"""Mixed-precision training, loss scaling and divergence."""

import pytest
import torch
from helpers import BILINGUAL, assert_same_weights, get_error_message, load_weights, run_command
from training_helpers import BEST_CHECKPOINT, LAST_CHECKPOINT, SHORT_EPOCHS


@pytest.mark.parametrize(
    ("precision", "expected_log_text"), [("--fp32", "float32"), ("--bf16", "bfloat16"), ("--fp16", "with float16")]
)
def test_every_precision_matches_float32_loss_and_saves_float32(data, tmp_path, precision, expected_log_text):
    flags = f"{data} {SHORT_EPOCHS} --max-update 8 --dropout 0"
    result = run_command("train", flags, precision, "--save-dir", tmp_path)
    assert expected_log_text in result.stdout

    losses = result.get_metrics("valid_loss")
    expected_losses = run_command("train", flags, "--fp32 --no-save").get_metrics("valid_loss")
    assert losses == pytest.approx(expected_losses, abs=0.03)
    assert losses[1] < losses[0] - 0.3
    assert {tensor.dtype for tensor in load_weights(tmp_path / LAST_CHECKPOINT).values()} == {torch.float32}


def test_float16_overflow_skips_the_update_and_halves_the_loss_scale(data):
    flags = "--fp16 --fp16-init-scale 1e6 --max-update 3 --log-interval 1 --no-save"
    result = run_command("train", data, BILINGUAL, flags)
    overflow_count = result.stdout.count("float16 overflow in update")
    assert overflow_count > 0
    assert result.get_metrics("num_updates") == [1, 2, 3]
    assert result.get_metrics("loss_scale")[-1] == pytest.approx(1e6 / 2**overflow_count, rel=1e-5)


@pytest.mark.parametrize("precision", ["--fp32", "--fp16"])
def test_divergence_is_reported_and_preserves_checkpoints(data, tmp_path, precision):
    flags = f"{data} {BILINGUAL} {precision} --lr-scheduler fixed --warmup-updates 0 --lr 0.001,1e30 --max-epoch 9"
    flags += f" --save-dir {tmp_path}"
    assert "diverged in update" in get_error_message("train", flags)
    first_epoch_checkpoint = tmp_path / "checkpoint1.pt"
    assert_same_weights(tmp_path / BEST_CHECKPOINT, first_epoch_checkpoint)
    assert_same_weights(tmp_path / LAST_CHECKPOINT, first_epoch_checkpoint)
    assert all(tensor.isfinite().all() for tensor in load_weights(first_epoch_checkpoint).values())

    # Very large finite weights are not saved either, even without a validation loss to detect them.
    assert "diverged in update" in get_error_message("train", flags, "--disable-validation --save-interval-updates 1")
    assert_same_weights(tmp_path / LAST_CHECKPOINT, first_epoch_checkpoint)
