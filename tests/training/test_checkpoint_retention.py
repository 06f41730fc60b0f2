"""Which checkpoint files a run writes and retains."""

import pytest
from helpers import assert_same_weights, run_command
from training_helpers import BEST_CHECKPOINT, SHORT_EPOCHS, list_checkpoint_labels


def list_best_labels(directory):
    return [label for label in list_checkpoint_labels(directory) if label.startswith(".best")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "1 2 3 _best _last"),
        ("--save-interval-updates 2 --no-epoch-checkpoints --max-epoch 2", "_1_2 _1_4 _2_6 _2_8 _best _last"),
        (
            "--save-interval-updates 2 --keep-interval-updates 1 --keep-interval-updates-pattern 4 --keep-last-epochs 1",
            "3 _1_4 _2_8 _3_10 _3_12 _best _last",
        ),
        ("--save-interval 2 --no-last-checkpoints --checkpoint-suffix x", "2x _bestx"),
        ("--disable-validation --no-epoch-checkpoints", "_last"),
    ],
)
def test_save_flags_determine_the_checkpoint_files(data, tmp_path, flags, expected):
    run_command("train", data, SHORT_EPOCHS, "--max-epoch 3", flags, "--save-dir", tmp_path)
    assert list_checkpoint_labels(tmp_path) == expected.split()


def test_early_stopping_retains_the_best_checkpoints(data, tmp_path):
    flags = "--lr-scheduler fixed --warmup-updates 0 --lr 0.01,0.01,0.01,3,0 --patience 2 --keep-best-checkpoints 2"
    losses = run_command("train", data, SHORT_EPOCHS, flags, "--max-epoch 9 --save-dir", tmp_path).get_metrics(
        "valid_loss"
    )
    assert len(losses) == 5
    assert min(losses) == losses[2]
    assert_same_weights(tmp_path / BEST_CHECKPOINT, tmp_path / "checkpoint3.pt")
    retained_losses = sorted(float(label.removeprefix(".best_loss_")) for label in list_best_labels(tmp_path))
    assert retained_losses == pytest.approx(sorted(losses)[:2], abs=0.001)


def test_keep_best_checkpoints_compares_only_scores_of_the_same_metric(data, tmp_path):
    flags = f"{data} {SHORT_EPOCHS} --keep-best-checkpoints 1 --save-dir {tmp_path}"
    loss_per_token = run_command("train", flags, "--max-epoch 1").get_metrics("valid_loss")[0]
    loss_per_sentence = run_command("train", flags, "--max-epoch 2 --sentence-avg").get_metrics("valid_loss")[0]
    assert loss_per_sentence > loss_per_token
    assert len(list_best_labels(tmp_path)) == 2
