"""--finetune trains the adapters of one language pair per update and does not modify the parent."""

import re

import pytest
import torch
from helpers import (
    OPTIMIZER,
    PAIRS,
    SIZES,
    assert_same_hypotheses,
    get_error_message,
    have_same_bits,
    load_checkpoint,
    load_weights,
    read_lines,
    run_command,
    write_lines,
)
from training_helpers import (
    ADAPTER_PARAMETER_COUNT,
    BEST_CHECKPOINT,
    FINETUNE,
    LAST_CHECKPOINT,
    assert_only_adapters_added,
    find_changed_weights,
    load_adapter_weights,
    load_best_score,
    load_update_count,
)


def count_parameters(checkpoint):
    """Count tied tensors once, and ignore single-element buffers."""
    sizes = {tensor.data_ptr(): tensor.numel() for tensor in load_weights(checkpoint).values() if tensor.numel() > 1}
    return sum(sizes.values())


def test_untrained_adapters_do_not_change_translations(data, parent, tmp_path):
    run_command("train", data, FINETUNE, "--lr 0 --max-update 1 --finetune-from-model", parent, "--save-dir", tmp_path)
    expected = run_command("generate", data, "-s de -t en --path", parent)
    actual = run_command("generate", data, "-s de -t en --path", tmp_path / LAST_CHECKPOINT)
    assert actual.get_lines("H") == expected.get_lines("H")


def test_parent_weights_are_bitwise_unchanged(parent, adapted):
    assert_only_adapters_added(parent, adapted)


def test_every_adapter_is_trained_and_stored_once(adapted):
    trained_names = [
        re.sub(r"models\.[^.]+\.", "", name)
        for name, tensor in load_adapter_weights(adapted).items()
        if "up_proj.w" in name and tensor.any()
    ]
    assert sorted(trained_names) == [
        f"{side}.layers.0.adapters.{language}.up_proj.weight"
        for side in ("decoder", "encoder")
        for language in ("de", "en", "fa")
    ]


@pytest.mark.parametrize("model_name", ["seed-parent", "bilingual", "shared-langtok", "simple-epoch"])
def test_upstream_checkpoint_can_be_a_parent(golden, tmp_path, model_name):
    parent, data = golden / f"models/{model_name}.pt", golden / "data-bin"
    flags = f"--finetune --max-epoch 3 --lr 0.003 --dropout 0 --save-dir {tmp_path}"
    losses = run_command("train", data, OPTIMIZER, flags, "--finetune-from-model", parent).get_metrics("train_loss")
    assert losses[-1] < losses[0]
    assert_only_adapters_added(parent, tmp_path / LAST_CHECKPOINT)
    result = run_command("generate", data, "-s de -t en --beam 1 --path", tmp_path / BEST_CHECKPOINT)
    assert len(result.get_texts()) == 64


def test_float16_parent_weights_remain_float16(data, parent, tmp_path):
    checkpoint = load_checkpoint(parent)
    checkpoint["model"] = {name: tensor.half() for name, tensor in checkpoint["model"].items()}
    float16_parent = tmp_path / "float16.pt"
    torch.save(checkpoint, float16_parent)
    flags = f"{data} {FINETUNE} --finetune-from-model {float16_parent} --save-dir {tmp_path}/out"
    for max_update in (1, 2):  # the second command resumes the first
        run_command("train", flags, f"--max-update {max_update}")
        assert_only_adapters_added(float16_parent, tmp_path / "out" / LAST_CHECKPOINT)


def test_missing_adapters_are_added_and_existing_ones_preserved(data, parent, tmp_path):
    first_checkpoint = tmp_path / "first" / LAST_CHECKPOINT
    flags = f"--lang-pairs de-en --max-update 3 --finetune-from-model {parent}"
    run_command("train", data, FINETUNE, flags, "--save-dir", first_checkpoint.parent)
    message = get_error_message("generate", data, "-s fa -t en --path", first_checkpoint)
    assert "needs an adapter for fa in the encoder, which has: de" in message

    second_checkpoint = tmp_path / "second" / LAST_CHECKPOINT
    flags = f"--lang-pairs en-fa --max-update 3 --adapter-latent-size 8 --finetune-from-model {first_checkpoint}"
    run_command("train", data, FINETUNE, flags, "--save-dir", second_checkpoint.parent)
    assert_only_adapters_added(first_checkpoint, second_checkpoint)
    assert len(load_adapter_weights(second_checkpoint)) == 2 * len(load_adapter_weights(first_checkpoint))
    expected = run_command("generate", data, "-s de -t en --path", first_checkpoint)
    assert_same_hypotheses(run_command("generate", data, "-s de -t en --path", second_checkpoint), expected)


def test_round_robin_updates_only_the_adapters_of_the_current_pair(data, parent, tmp_path):
    flags = "--max-update 6 --save-interval-updates 1 --weight-decay 0.1 --warmup-init-lr 0.01 --update-freq 2"
    run_command(
        "train", data, FINETUNE, flags, f"--disable-validation --finetune-from-model {parent} --save-dir {tmp_path}"
    )
    pairs = PAIRS.split(",")
    for update in range(2, 7):
        before = load_checkpoint(tmp_path / f"checkpoint_1_{update - 1}.pt")
        after = load_checkpoint(tmp_path / f"checkpoint_1_{update}.pt")
        source, target = pairs[(update - 1) % len(pairs)].split("-")
        changed_names = find_changed_weights(after["model"], before["model"])
        changed_adapters = {re.search(r"\.(\w+)\.layers.*adapters\.(\w+)", name).groups() for name in changed_names}
        assert changed_adapters == {("encoder", source), ("decoder", target)}

        state_before = before["last_optimizer_state"]["state"]
        state_after = after["last_optimizer_state"]["state"]
        stepped_keys = [
            key
            for key in state_after
            if key not in state_before or state_after[key]["step"] != state_before[key]["step"]
        ]
        assert len(stepped_keys) == 12  # two adapters of six tensors
        for key in state_after.keys() - stepped_keys:
            assert have_same_bits(state_after[key]["exp_avg"], state_before[key]["exp_avg"])
            assert have_same_bits(state_after[key]["exp_avg_sq"], state_before[key]["exp_avg_sq"])


def test_temperature_sampling_selects_the_pair_of_every_update(raw, tmp_path):
    for pair, line_count in (("de-en", 400), ("fa-en", 25)):
        for language in pair.split("-"):
            file_name = f"train.{pair}.{language}"
            write_lines(tmp_path / file_name, read_lines(raw / file_name)[:line_count])
    run_command(
        "preprocess", f"--lang-pairs de-en,fa-en --vocab-size 500 --trainpref {tmp_path}/train --destdir {tmp_path}/bin"
    )
    flags = f"{tmp_path}/bin --task translation_multi_simple_epoch {SIZES} --batch-size 8 --disable-validation"
    run_command("train", flags, "--max-update 1 --save-dir", tmp_path / "parent")

    flags += " --sampling-method temperature --sampling-temperature 2 --virtual-data-size 200 --max-epoch 1"
    run_command(
        "train",
        flags,
        f"--finetune --finetune-from-model {tmp_path}/parent/{LAST_CHECKPOINT} --save-dir {tmp_path}/out",
    )
    optimizer_state = load_checkpoint(tmp_path / "out" / LAST_CHECKPOINT)["last_optimizer_state"]["state"]
    # de and fa are sampled in the ratio sqrt(400) : sqrt(25), and en is the target of every update.
    assert {entry["step"] for entry in optimizer_state.values()} == {20, 5, 25}


def test_restore_file_continues_update_count_and_restarts_warmup(data, parent, tmp_path):
    flags = f"--lr 0.5 --log-interval 1 --max-epoch 13 --restore-file {parent} --save-dir {tmp_path}"
    result = run_command("train", data, FINETUNE, flags)

    parent_update_count = load_update_count(parent)
    # The parent trained for 12 epochs on all 4 pairs per update. Fine-tuning takes one pair per update.
    updates_per_epoch = 4 * parent_update_count // 12
    first_update = parent_update_count + 1
    assert result.get_metrics("num_updates") == list(range(first_update, first_update + updates_per_epoch))
    assert {record["epoch"] for record in result.get_records("epoch")} == {13}

    learning_rates = result.get_metrics("lr")
    assert learning_rates[:2] == pytest.approx([0.5 / 20, 1 / 20])
    sentence_count = result.get_metrics("train_bsz")[0] * len(learning_rates)
    assert sentence_count == pytest.approx(4 * 400, rel=0.01)

    # --lr 0.5 increases the loss, so the best checkpoint is the baseline.
    assert result.get_metrics("valid_loss")[0] > load_best_score(parent)
    assert load_update_count(tmp_path / BEST_CHECKPOINT) == parent_update_count

    assert (
        f"{6 * ADAPTER_PARAMETER_COUNT:,} trained and {count_parameters(parent):,} frozen parameters" in result.stdout
    )


def test_decay_schedule_restarts_although_the_parent_is_past_its_end(data, parent):
    flags = "--lr-scheduler polynomial_decay --warmup-updates 1 --total-num-update 5 --log-interval 1 --max-epoch 13"
    learning_rates = run_command("train", data, FINETUNE, flags, "--no-save --restore-file", parent).get_metrics("lr")
    assert learning_rates[:6] == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0, 0])
