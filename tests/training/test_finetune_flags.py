"""The defaults of --finetune, and the flag combinations that it rejects."""

import pytest
import torch
from helpers import assert_same_weights, get_error_message, run_command
from training_helpers import CLIENT_FLAGS, FINETUNE, LAST_CHECKPOINT, load_adapter_weights

from fairseq.checkpoints.run_state import RunState
from fairseq.config.commands import TrainConfig
from fairseq.training.defaults import with_finetune_defaults


def resolve_values(explicit_values, state):
    """Return the optimization and stopping flags that differ from their plain defaults, or that are explicit."""
    config = with_finetune_defaults(TrainConfig.from_values({"data": "data-bin", **explicit_values}), state)
    sections = config.batch, config.optimizer, config.schedule, config.stopping, config.validation_schedule
    return {
        name: value
        for section in sections
        for name, value in (section.get_non_default_values() | section.get_explicit_values()).items()
    }


@pytest.mark.parametrize(
    "explicit_values",
    [{"lr": (0.001,)}, {"warmup_updates": 7}, {"lr_scheduler": "fixed"}, {"patience": 9}, {"stop_min_lr": 1e-9}],
)
def test_explicit_flag_overrides_only_its_default(explicit_values):
    defaults = resolve_values({}, RunState(finetune=True))
    assert defaults["clip_norm"] == 1
    assert defaults["warmup_updates"] == 100
    actual = resolve_values(explicit_values, RunState(finetune=True))
    assert actual == {**defaults, **explicit_values}


def test_max_update_disables_only_the_early_stopping_default():
    values = resolve_values({"max_update": 5000}, RunState(finetune=True))
    assert values["validate_interval_updates"] == 1000
    assert "patience" not in values


def test_max_update_also_disables_the_validation_default_in_runs_with_grouped_defaults():
    state = RunState(finetune=True, has_grouped_defaults=True)
    assert "validate_interval_updates" not in resolve_values({"max_update": 5000}, state)


def test_documented_learning_rate_equals_the_default(client_data, finetune_flags, run_directory, tmp_path):
    flags = finetune_flags.replace("--warmup-updates 0", "")
    run_command("train", client_data / "a", flags)
    run_command("train", client_data / "a", flags, "--lr 0.001 --save-dir", tmp_path / "explicit")
    assert_same_weights(run_directory / LAST_CHECKPOINT, tmp_path / "explicit" / LAST_CHECKPOINT)


def test_finetuning_without_validation_stops_after_ten_epochs(client_data, parent):
    flags = f"{client_data}/a {CLIENT_FLAGS} --finetune --no-save --disable-validation --restore-file {parent}"
    records = run_command("train", flags, "--patience 2").get_records("train_loss")
    assert [record["epoch"] for record in records] == list(range(13, 23))


def test_lang_pairs_default_to_those_with_adapters(data, parent, tmp_path):
    run_command(
        "train",
        data,
        FINETUNE,
        f"--lang-pairs de-en --max-update 1 --finetune-from-model {parent} --save-dir {tmp_path}",
    )
    resumed = run_command("train", data, "--finetune --max-update 2 --save-dir", tmp_path)
    assert "multilingual_transformer for de-en:" in resumed.stdout
    checkpoint = tmp_path / LAST_CHECKPOINT
    assert run_command("validate", data, "--log-format json --path", checkpoint).get_metrics("valid_bsz") == [20]
    assert len(run_command("generate", data, "--path", checkpoint).get_texts()) == 20


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("", "--finetune needs a trained parent"),
        ("--restore-file {parent}x", "there is no checkpoint file"),
        ("--restore-file {parent} --max-epoch 12", "--max-epoch 12 is already reached"),
        ("--restore-file {parent} --max-update 5", "--max-update 5 is already reached"),
        ("--restore-file {parent} --encoder-layers 2", "--encoder-layers is 2, but"),
        ("--restore-file {parent} --encoder-langtok src", "--encoder-langtok is src, but"),
        ("--restore-file {parent} --arch transformer", "--arch is transformer, but"),
        ("--restore-file {parent} --lang-pairs de-xx", "dict.xx.txt is missing"),
        ("--restore-file {adapted} --adapter-latent-size 5", "the checkpoint's adapters have 16"),
    ],
)
def test_flags_that_conflict_with_the_parent_are_rejected(data, parent, adapted, tmp_path, flags, expected_error):
    flags = flags.format(parent=parent, adapted=adapted)
    assert expected_error in get_error_message("train", data, FINETUNE, flags, "--save-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("checkpoint_and_flags", "expected_error"),
    [
        ("{parent} --adapter-dropout 0.2", "--adapter-dropout needs --finetune"),
        ("{parent} --finetune --lora-up-lr-scale 4", "trains no LoRA adapter"),
        ("{parent} --eval-bleu --maximize-best-checkpoint-metric", "the highest loss"),
        ("{parent} --finetune --domain acme --adapter-kind pair", "--domain trains only the domain's"),
        ("{adapted} --finetune --encoder-adapter-layers none", "adapters keep their layers"),
    ],
)
def test_flags_without_effect_are_rejected(client_data, parent, adapted, checkpoint_and_flags, expected_error):
    flags = "--no-save --max-update 1 --finetune-from-model " + checkpoint_and_flags.format(
        parent=parent, adapted=adapted
    )
    assert expected_error in get_error_message("train", client_data / "a", CLIENT_FLAGS, flags)


def test_lora_up_lr_scale_is_equivalent_to_scaling_the_adapter(client_data, parent, tmp_path):
    """Adam is invariant to the gradient's scale, so 4 times the rate of `up` equals a multiplier of 4 on `up`."""

    def train_lora(name, flags):
        common_flags = f"{CLIENT_FLAGS} --finetune --lora-rank 4 --clip-norm 0 --adam-eps 1e-20 --disable-validation"
        directory = tmp_path / name
        run_command(
            "train", client_data / "a", common_flags, flags, "--finetune-from-model", parent, "--save-dir", directory
        )
        return load_adapter_weights(directory / LAST_CHECKPOINT)

    train_lora("rate", "--lora-up-lr-scale 4 --max-update 2")
    resumed_weights = train_lora("rate", "--lora-up-lr-scale 4 --max-update 4")
    scaled_weights = train_lora("alpha", "--lora-alpha 16 --max-update 4")
    for (name, actual), expected in zip(resumed_weights.items(), scaled_weights.values(), strict=True):
        assert actual.any()
        torch.testing.assert_close(actual, expected * (4 if name.endswith(".up") else 1), atol=1e-5, rtol=0)
