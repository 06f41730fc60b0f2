"""Validation, the baseline score and the selection of checkpoint_best.pt."""

import shutil
import signal

import pytest
from helpers import MULTILINGUAL, invoke_command, run_command, write_lines
from training_helpers import BEST_CHECKPOINT, CLIENT_FLAGS, LAST_CHECKPOINT, SHORT_EPOCHS, load_best_score

from fairseq.training.validator import ValidSet


def measure_loss(data, checkpoint):
    result = run_command("validate", data, "-s de -t en --criterion cross_entropy --log-format json --path", checkpoint)
    return result.get_metrics("valid_loss")[0]


@pytest.mark.parametrize(
    ("flags", "expected_updates"),
    [("--validate-interval 2", [8, 12]), ("--validate-interval-updates 3 --validate-after-updates 7", [8, 9, 12])],
)
def test_interval_flags_determine_when_validation_runs(data, flags, expected_updates):
    result = run_command("train", data, SHORT_EPOCHS, flags, "--max-epoch 3 --no-save")
    assert result.get_metrics("valid_num_updates") == expected_updates


def test_bleu_is_averaged_over_pairs_and_selects_the_best_checkpoint(data, parent, tmp_path):
    flags = (
        """--eval-bleu --eval-bleu-args '{"beam": 2, "max_len_b": 30}' --best-checkpoint-metric bleu --max-update 1"""
    )
    result = run_command(
        "train", data, MULTILINGUAL, flags, "--fp32 --finetune-from-model", parent, "--save-dir", tmp_path
    )
    record = result.get_records("valid_bleu")[0]
    mean_bleu = float(record["valid_bleu"])
    pair_scores = [float(value) for key, value in record.items() if key.endswith(":bleu")]
    assert len(pair_scores) == 4
    assert mean_bleu == pytest.approx(sum(pair_scores) / 4, abs=0.01)
    assert load_best_score(tmp_path / BEST_CHECKPOINT) == pytest.approx(mean_bleu, abs=0.01)

    flags = "--gen-subset valid -s en -t de --beam 2 --max-len-b 30 --sacrebleu"
    generated = run_command("generate", data, flags, "--path", tmp_path / BEST_CHECKPOINT)
    assert f"BLEU = {float(record['valid_en-de:bleu']):.2f} " in generated.last_line


@pytest.mark.parametrize("same_directory", [False, True])
def test_best_score_is_reset_for_another_validation_set(data, parent, tmp_path, same_directory):
    harder_data = shutil.copytree(data, tmp_path / "harder")
    write_lines(tmp_path / "hard.de", ["Völlig andere Wörter"])
    write_lines(tmp_path / "hard.en", ["Quite unlike anything"])
    run_command("preprocess", f"--lang-pairs de-en --validpref {tmp_path}/hard --destdir {harder_data}")

    save_directory = tmp_path / "out"
    if same_directory:
        shutil.copytree(parent.parent, save_directory)
        flags = "--continue-with-new-data"
    else:
        flags = f"--restore-file {parent}"
    result = run_command(
        "train", harder_data, MULTILINGUAL, flags, "--lang-pairs de-en --max-epoch 13 --save-dir", save_directory
    )
    parent_score = load_best_score(parent)
    assert result.get_metrics("valid_loss")[0] > parent_score
    assert load_best_score(save_directory / BEST_CHECKPOINT) > parent_score


def test_best_score_is_reset_for_another_length_loss_factor(client_data, tmp_path):
    sizes = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --decoder-embed-dim 32"
    sizes += " --encoder-attention-heads 2 --decoder-attention-heads 2"
    flags = f"{client_data}/a {CLIENT_FLAGS} --arch mask_predict_transformer_iwslt_de_en {sizes} --save-dir {tmp_path}"
    run_command("train", flags, "--max-epoch 1")
    previous_score = load_best_score(tmp_path / LAST_CHECKPOINT)
    (loss,) = run_command("train", flags, "--max-epoch 2 --length-loss-factor 10").get_metrics("valid_loss")
    assert loss > previous_score
    assert load_best_score(tmp_path / BEST_CHECKPOINT) == pytest.approx(loss, abs=0.001)


@pytest.mark.parametrize("bleu_flags", ["--eval-tokenized-bleu", "--eval-bleu-detok moses", "--eval-bleu-remove-bpe"])
def test_best_checkpoint_is_rescored_when_bleu_flags_change(client_data, finetune_flags, bleu_flags):
    flags = f"{client_data}/a {finetune_flags}"
    flags += """ --eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 8}' --best-checkpoint-metric bleu"""
    run_command("train", flags)
    assert "baseline: valid bleu" not in run_command("train", flags, "--eval-bleu-print-samples").stdout
    assert "baseline: valid bleu" in run_command("train", flags, bleu_flags).stdout


@pytest.mark.parametrize("mode_flag", ["--finetune", ""])
def test_best_checkpoint_is_never_worse_than_the_baseline(
    client_data, parent, finetune_flags, run_directory, mode_flag
):
    data = client_data / "a"
    flags = finetune_flags.replace("--finetune ", f"{mode_flag} ")
    baseline_loss = measure_loss(data, parent)
    for resume_flags in ("", "--max-epoch 2 --reset-meters", "--max-epoch 3 --best-checkpoint-metric ppl"):
        result = run_command("train", data, flags, "--lr 0.5", resume_flags)
        assert result.get_metrics("valid_loss")[0] > baseline_loss + 1
        assert measure_loss(data, run_directory / BEST_CHECKPOINT) == pytest.approx(baseline_loss, abs=0.002)
        assert "at update 0, which is the baseline: no gain" in result.last_line
        assert "--lr" in result.stderr


def test_new_training_data_retains_a_best_checkpoint_better_than_the_last(client_data, finetune_flags, run_directory):
    run_command("train", client_data / "a", finetune_flags, "--lr 0.5")
    expected = (run_directory / BEST_CHECKPOINT).read_bytes()
    result = run_command("train", client_data / "b", finetune_flags, "--lr 0.5 --max-epoch 2 --continue-with-new-data")
    assert "at update 0, which is the baseline" in result.last_line
    run_command("train", client_data / "b", finetune_flags, "--lr 0.5 --max-epoch 3")
    assert (run_directory / BEST_CHECKPOINT).read_bytes() == expected


def test_new_direction_replaces_the_best_checkpoint(client_data, finetune_flags, run_directory):
    data = client_data / "a"
    run_command("train", data, finetune_flags)
    run_command("train", data, finetune_flags, "--lang-pairs en-de --max-epoch 2 --continue-with-new-data")
    result = run_command("validate", data, "-s en -t de --log-format json --path", run_directory / BEST_CHECKPOINT)
    assert result.get_metrics("valid_loss")


def test_resume_without_a_best_checkpoint_validates_a_baseline(client_data, finetune_flags, run_directory):
    data = client_data / "a"
    run_command("train", data, finetune_flags, "--disable-validation")
    baseline_loss = measure_loss(data, run_directory / LAST_CHECKPOINT)
    run_command("train", data, finetune_flags, "--lr 0.5 --max-epoch 2")
    assert measure_loss(data, run_directory / BEST_CHECKPOINT) == baseline_loss


def test_summary_reports_the_gain_over_the_baseline_after_resume(client_data, parent, finetune_flags, run_directory):
    data = client_data / "a"
    baseline_loss = measure_loss(data, parent)
    run_command("train", data, finetune_flags, "--lr 0.0001")
    summary = run_command("train", data, finetune_flags, "--lr 0.0001 --max-epoch 2").last_line
    best_path = run_directory / BEST_CHECKPOINT
    best_loss = load_best_score(best_path)
    assert f"best checkpoint {best_path} has valid loss {best_loss:.3f} at update 4, a gain of " in summary
    reported_gain = float(summary.partition("gain of ")[2].split()[0])
    assert reported_gain == pytest.approx(baseline_loss - best_loss, abs=0.002)


def test_sigterm_during_baseline_validation_saves_nothing(client_data, finetune_flags, run_directory, monkeypatch):
    original_evaluate = ValidSet.evaluate

    def evaluate_after_sigterm(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return original_evaluate(*arguments)

    monkeypatch.setattr(ValidSet, "evaluate", evaluate_after_sigterm)
    assert invoke_command("train", client_data / "a", finetune_flags).status == 128 + signal.SIGTERM
    assert not run_directory.exists()


def test_gain_below_min_improvement_counts_towards_patience(client_data, finetune_flags, run_directory):
    flags = "--lr 0.0003 --max-epoch 9 --patience 2 --min-improvement 0.2"
    result = run_command("train", client_data / "a", finetune_flags, flags)
    first_loss, second_loss = result.get_metrics("valid_loss")
    assert second_loss < first_loss < load_best_score(run_directory / BEST_CHECKPOINT)
    assert result.last_line.endswith("--patience 2")
