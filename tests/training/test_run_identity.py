"""A --save-dir belongs to one run: a command with other data, adapters or parent must not modify it."""

import shutil

import pytest
from helpers import BILINGUAL, MULTILINGUAL, get_error_message, read_directory, run_command
from training_helpers import BEST_CHECKPOINT, FINETUNE, LAST_CHECKPOINT


def test_training_data_is_identified_by_content_not_path(client_data, finetune_flags, run_directory, tmp_path):
    data_copy = shutil.copytree(client_data / "a", tmp_path / "bin")
    run_command("train", client_data / "a", finetune_flags)
    assert run_command("train", data_copy, finetune_flags, "--max-epoch 2").get_metrics("train_num_updates") == [4]

    before = read_directory(run_directory)
    shutil.copytree(client_data / "b", data_copy, dirs_exist_ok=True)
    for data in (client_data / "b", data_copy, f"{client_data}/a:{client_data}/b"):
        for flags in (
            "--max-epoch 2",
            "--max-epoch 3 --reset-dataloader",
            f"--max-epoch 3 --restore-file {BEST_CHECKPOINT}",
        ):
            assert "holds a run on other training data" in get_error_message("train", data, finetune_flags, flags)
    assert "other training data" in get_error_message("train", client_data / "a", finetune_flags, "--denoise en")
    assert "already reached" in get_error_message("train", data_copy, finetune_flags, "--continue-with-new-data")
    assert read_directory(run_directory) == before

    # --continue-with-new-data is needed only once.
    result = run_command("train", data_copy, finetune_flags, "--max-epoch 3 --continue-with-new-data")
    assert result.get_metrics("train_num_updates") == [6]
    assert run_command("train", data_copy, finetune_flags, "--max-epoch 4").get_metrics("train_num_updates") == [8]


@pytest.mark.parametrize(
    ("first_flags", "second_flags", "expected_error"),
    [
        ("--domain acme", "--domain beta", "its --domain is acme, not beta"),
        ("", "--domain beta --continue-with-new-data", "its --domain is none, not beta"),
        ("--encoder-adapter-layers none", "", "encoder.layers.0 adapter for de"),
        ("", "--decoder-adapter-layers none", "its --decoder-adapter-layers are not none"),
        ("--adapter-families a=de,en", "--adapter-families a=de,en,fa", "its family:a is de, en, not de, en, fa"),
        ("", "--lora-rank 4", "--lora-rank is 4"),
    ],
)
def test_resume_with_other_adapters_is_rejected(
    client_data, finetune_flags, run_directory, first_flags, second_flags, expected_error
):
    run_command("train", client_data / "a", finetune_flags, first_flags)
    before = read_directory(run_directory)
    assert expected_error in get_error_message(
        "train", client_data / "a", finetune_flags, second_flags, "--max-epoch 2"
    )
    assert read_directory(run_directory) == before


def test_adapter_run_rejects_resume_without_finetune_or_with_another_parent(data, adapted, tmp_path):
    save_directory = shutil.copytree(adapted.parent, tmp_path / "adapted")
    assert "add --finetune" in get_error_message("train", data, MULTILINGUAL, "--save-dir", save_directory)
    run_command("train", data, BILINGUAL, "--max-update 1 --save-dir", tmp_path / "other")
    flags = f"--finetune --restore-file {tmp_path}/other/{LAST_CHECKPOINT} --save-dir {save_directory}"
    assert "did not start from" in get_error_message("train", data, flags)
    assert read_directory(save_directory) == read_directory(adapted.parent)


@pytest.mark.parametrize("file_name", [LAST_CHECKPOINT, BEST_CHECKPOINT, "renamed.pt"])
def test_finetuning_into_the_parent_directory_is_rejected(data, parent, tmp_path, file_name):
    parent_copy = shutil.copy(parent, tmp_path / file_name)
    before = read_directory(tmp_path)
    flags = f"{data} {FINETUNE} --save-dir {tmp_path}"
    assert "save into a new directory" in get_error_message("train", flags, "--restore-file", parent_copy)
    if file_name != "renamed.pt":
        assert "save into a new directory" in get_error_message("train", flags, "--finetune-from-model", parent)
    assert read_directory(tmp_path) == before


def test_directory_with_only_a_baseline_checkpoint_accepts_a_new_run(client_data, finetune_flags, run_directory):
    assert "diverged" in get_error_message("train", client_data / "a", finetune_flags, "--lr 1e30")
    assert list(read_directory(run_directory)) == [BEST_CHECKPOINT]
    result = run_command("train", client_data / "b", finetune_flags, "--lora-rank 2")
    assert result.get_metrics("train_num_updates") == [2]
