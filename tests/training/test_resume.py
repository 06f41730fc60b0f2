"""Resuming a run from its save directory or from --restore-file."""

import shutil

import pytest
from helpers import MULTILINGUAL, assert_same_weights, get_error_message, read_directory, run_command, truncate_file
from training_helpers import (
    BEST_CHECKPOINT,
    FINETUNE,
    LAST_CHECKPOINT,
    SHORT_EPOCHS,
    assert_only_adapters_added,
    load_update_count,
)


@pytest.mark.parametrize(
    "extra_flags", ["", "--fp16 --fp16-scale-window 2", "--sampling-method temperature --update-freq 1,2"]
)
def test_mid_epoch_resume_reproduces_weights_and_metrics(data, tmp_path, extra_flags):
    flags = f"{data} {MULTILINGUAL} --max-tokens 2500 --dropout 0.2 --attention-dropout 0.1 --activation-dropout 0.1"
    expected = run_command("train", flags, extra_flags, "--max-update 14 --save-dir", tmp_path / "uninterrupted")
    for max_update in (2, 7, 13, 14):
        actual = run_command("train", flags, extra_flags, f"--max-update {max_update} --save-dir", tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed" / LAST_CHECKPOINT, tmp_path / "uninterrupted" / LAST_CHECKPOINT)
    for key in ("train_loss", "train_gnorm", "train_lr", "valid_loss"):
        assert actual.get_metrics(key)[-1] == expected.get_metrics(key)[-1], key


def test_changed_batch_size_resumes_at_the_same_epoch_fraction(data, tmp_path):
    run_command("train", data, SHORT_EPOCHS, "--max-update 3 --save-dir", tmp_path)
    result = run_command("train", data, SHORT_EPOCHS, "--batch-size 50 --max-epoch 1 --save-dir", tmp_path)
    assert "resumes at 75%, after 6 of its 8 updates" in result.stderr
    assert result.get_metrics("train_num_updates") == [5]


def test_reset_flags_are_not_reapplied_on_resume(data, parent, tmp_path):
    flags = f"{data} {MULTILINGUAL} --restore-file {parent} --log-interval 1 --save-dir {tmp_path}"
    flags += " --reset-optimizer --reset-dataloader --reset-meters --reset-lr-scheduler"
    records = run_command("train", flags, "--max-update 2").get_records("lr")
    records += run_command("train", flags, "--max-update 3").get_records("lr")
    assert [record["epoch"] for record in records] == [1, 1, 1]
    assert [record["num_updates"] for record in records] == ["1", "2", "3"]


@pytest.mark.parametrize("restore_file", [BEST_CHECKPOINT, "checkpoint_1_2.pt", None])
def test_second_stage_in_the_same_directory_resumes_without_another_reset(data, tmp_path, restore_file):
    flags = f"{data} {SHORT_EPOCHS} --save-interval-updates 2 --keep-interval-updates 2 --save-dir {tmp_path}"
    run_command("train", flags, "--max-update 4")

    flags += " --reset-optimizer --reset-dataloader"
    if restore_file:
        flags += f" --restore-file {tmp_path / restore_file}"
    assert run_command("train", flags, "--max-update 8").get_metrics("train_num_updates") == [4, 8]
    resumed = run_command("train", flags, "--max-update 9 --distributed-port 7 --log-interval 3")
    assert resumed.get_metrics("train_num_updates") == [9]


def test_restore_file_rolls_back_to_an_earlier_epoch(data, tmp_path):
    flags = f"{data} {SHORT_EPOCHS} --save-dir {tmp_path}"
    run_command("train", flags, "--max-epoch 3")
    shutil.copy(tmp_path / "checkpoint2.pt", tmp_path / "expected")
    result = run_command("train", flags, f"--restore-file {tmp_path}/checkpoint1.pt --max-epoch 2")
    assert result.get_metrics("train_num_updates") == [8]
    assert_same_weights(tmp_path / LAST_CHECKPOINT, tmp_path / "expected")
    assert_same_weights(tmp_path / BEST_CHECKPOINT, tmp_path / "checkpoint3.pt")


def test_restore_file_with_the_default_name_is_found_in_the_working_directory(data, parent, monkeypatch, tmp_path):
    monkeypatch.chdir(parent.parent)
    result = run_command(
        "train", data, MULTILINGUAL, f"--restore-file {LAST_CHECKPOINT} --max-epoch 13 --save-dir", tmp_path
    )
    assert [record["epoch"] for record in result.get_records("train_loss")] == [13]


def test_directory_without_last_checkpoint_resumes_only_the_same_run(data, tmp_path):
    flags = f"{data} {SHORT_EPOCHS} --no-last-checkpoints --save-dir {tmp_path}"
    run_command("train", flags, "--max-epoch 1")
    assert run_command("train", flags, "--max-epoch 2").get_metrics("train_num_updates") == [8]
    before = read_directory(tmp_path)
    assert "a new run would overwrite" in get_error_message("train", flags, "--lr 0.1")
    assert read_directory(tmp_path) == before


def test_truncated_last_checkpoint_is_not_overwritten(data, parent, tmp_path):
    truncate_file(shutil.copyfile(parent, tmp_path / LAST_CHECKPOINT))
    before = read_directory(tmp_path)
    assert "checkpoint_last.pt is damaged" in get_error_message("train", data, MULTILINGUAL, "--save-dir", tmp_path)
    assert read_directory(tmp_path) == before


def test_run_with_truncated_last_checkpoint_resumes_from_the_best(client_data, finetune_flags, run_directory, tmp_path):
    flags = f"{client_data}/a {finetune_flags} --lr 0.0001"
    run_command("train", flags, "--max-epoch 2 --save-dir", tmp_path / "expected")
    run_command("train", flags)
    truncate_file(run_directory / LAST_CHECKPOINT)
    assert f"continue with --restore-file {run_directory / BEST_CHECKPOINT}" in get_error_message("train", flags)
    run_command("train", flags, "--max-epoch 2 --restore-file", BEST_CHECKPOINT)
    assert_same_weights(run_directory / LAST_CHECKPOINT, tmp_path / "expected" / LAST_CHECKPOINT)


@pytest.mark.parametrize("parent_flag", ["--restore-file", "--finetune-from-model"])
def test_repeating_a_finetune_command_resumes_it(data, parent, tmp_path, parent_flag):
    initial_update_count = load_update_count(parent) if parent_flag == "--restore-file" else 0

    def train_adapters(update_count, save_directory):
        flags = f"{parent_flag} {parent} --max-update {initial_update_count + update_count}"
        return run_command("train", data, FINETUNE, flags, "--save-dir", save_directory)

    train_adapters(11, tmp_path / "uninterrupted")
    train_adapters(5, tmp_path / "resumed")
    train_adapters(11, tmp_path / "resumed")
    after_completion = train_adapters(11, tmp_path / "resumed")
    assert not after_completion.get_records("train_loss")
    assert_same_weights(tmp_path / "resumed" / LAST_CHECKPOINT, tmp_path / "uninterrupted" / LAST_CHECKPOINT)


def test_resume_rejects_a_modified_parent_but_accepts_a_deleted_one(data, parent, adapted, tmp_path):
    parent_copy = shutil.copy(parent, tmp_path / "parent.pt")
    flags = f"{data} {FINETUNE} --finetune-from-model {parent_copy} --save-dir {tmp_path}/out"
    run_command("train", flags, "--max-update 1")
    shutil.copy(adapted, parent_copy)
    assert "has changed since" in get_error_message("train", flags, "--max-update 2")
    parent_copy.unlink()
    assert run_command("train", flags, "--max-update 3").get_metrics("train_num_updates") == [3]
    assert_only_adapters_added(parent, tmp_path / "out" / LAST_CHECKPOINT)
