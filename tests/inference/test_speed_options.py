"""Reduced precision, --fast, --beam-threshold and replayed decoder steps."""

import pytest
import sacrebleu
import torch
from helpers import BILINGUAL, assert_same_hypotheses, get_error_message, load_checkpoint, read_lines, run_command
from inference_helpers import DE_EN, get_best_scores

from fairseq.config.device import DeviceConfig, SpeedConfig
from fairseq.errors import UserError
from fairseq.generation.incremental_decoder import IncrementalDecoder
from fairseq.models.transformer import TransformerModel
from fairseq.modules.transformer_layer import TransformerDecoderLayer
from fairseq.ops import device
from fairseq.ops.cpu import replay
from fairseq.ops.selection import create_backend


def record_calls(monkeypatch, cls, method_name, summarize_call=lambda *_: None):
    """Return a list that receives `summarize_call(self, *args)` for every call of the method."""
    summaries = []
    original_method = getattr(cls, method_name)

    def record_call(*args, **kwargs):
        summaries.append(summarize_call(*args))
        return original_method(*args, **kwargs)

    monkeypatch.setattr(cls, method_name, record_call)
    return summaries


@pytest.mark.parametrize("precision_flag", ["--bf16", "--fp16"])
def test_half_precision_scores_are_close_to_float32(data, adapted, precision_flag):
    flags = f"{data} --path {adapted} -s de -t en --score-reference"
    float32_result = run_command("generate", flags)
    half_result = run_command("generate", flags, precision_flag)
    assert half_result.get_lines("P") != float32_result.get_lines("P")
    assert_same_hypotheses(half_result, float32_result, tolerance=0.25)


def test_int8_scores_are_close_to_float32(data, adapted):
    flags = f"{data} --cpu -s de -t en --score-reference --path {adapted}"
    float32_result = run_command("generate", flags)
    int8_result = run_command("generate", flags, "--int8")
    assert "with int8 matmuls" in int8_result.stdout
    score_pairs = zip(get_best_scores(int8_result), get_best_scores(float32_result), strict=True)
    assert 0 < max(abs(actual - expected) for actual, expected in score_pairs) < 0.05


def test_int8_validation_loss_is_close_to_float32(data, adapted):
    flags = f"{data} --cpu --log-format json --path {adapted}"
    float32_losses = run_command("validate", flags).get_metrics("valid_loss")
    int8_losses = run_command("validate", flags, "--int8").get_metrics("valid_loss")
    assert float32_losses
    assert int8_losses == pytest.approx(float32_losses, abs=0.02)


@pytest.mark.parametrize("option", ["int8", "fast"])
def test_speed_option_is_independent_of_batch_size_and_interface(data, adapted, option):
    baseline_flags = f"--cpu -s de -t en --path {adapted}"
    flags = f"{baseline_flags} --{option}"
    batched_result = run_command("generate", data, flags)
    translations = batched_result.get_texts()
    assert_same_hypotheses(run_command("generate", data, flags, "--batch-size 1"), batched_result, tolerance=1e-5)

    baseline_translations = run_command("generate", data, baseline_flags).get_texts()
    assert sacrebleu.corpus_chrf(translations, [baseline_translations]).score > 75

    source_path = data / "test.de-en.de.txt"
    assert run_command("translate", flags, "--input", source_path).stdout.splitlines() == translations
    with torch.inference_mode():  # common in user scripts
        model = TransformerModel.from_pretrained(adapted, cpu=True, **DE_EN, **{option: True})
        assert model.translate(read_lines(source_path)) == translations


@pytest.mark.parametrize("weight_scale", [float("nan"), 1e7])
def test_int8_reports_nan_weights_and_overflow(data, parent, tmp_path, weight_scale):
    checkpoint = load_checkpoint(parent)
    checkpoint["model"]["models.de-en.decoder.layers.0.fc1.weight"][:8] *= weight_scale
    torch.save(checkpoint, tmp_path / "corrupt.pt")
    message = get_error_message("generate", data, "--cpu --int8 -s de -t en --path", tmp_path / "corrupt.pt")
    assert "no finite scores" in message


def test_sampling_ignores_the_model_default_beam_threshold(adapted):
    pruning_model = TransformerModel.from_pretrained(adapted, beam_threshold=1, **DE_EN)
    actual = pruning_model.translate("Der Hund.", sampling=True)
    expected = TransformerModel.from_pretrained(adapted, **DE_EN).translate("Der Hund.", sampling=True)
    assert actual == expected


def test_smaller_beam_threshold_decodes_fewer_rows(monkeypatch, data, adapted):
    row_counts = record_calls(
        monkeypatch, IncrementalDecoder, "compute_logits", lambda _decoder, tokens, *_: len(tokens)
    )

    def generate_and_count_rows(flags):
        row_counts.clear()
        result = run_command("generate", data, "-s de -t en --path", adapted, flags)
        return result, sum(row_counts)

    unpruned_result, unpruned_row_count = generate_and_count_rows("")
    large_threshold_result, large_threshold_row_count = generate_and_count_rows("--beam-threshold 1000")
    fast_result, fast_row_count = generate_and_count_rows("--fast --fp32")
    _, zero_threshold_row_count = generate_and_count_rows("--fast --fp32 --beam-threshold 0")
    assert unpruned_row_count == large_threshold_row_count > fast_row_count > zero_threshold_row_count
    assert_same_hypotheses(large_threshold_result, unpruned_result)
    assert "with float32 matmuls" in fast_result.stdout


def test_beam_threshold_keeps_nbest_hypotheses(data, adapted):
    result = run_command("generate", data, "-s de -t en --path", adapted, "--beam-threshold 0 --nbest 3")
    assert {len(hypotheses) for hypotheses in result.get_lines("H").values()} == {3}


@pytest.mark.parametrize(
    ("model_flags", "supports_replay"),
    [
        ("--decoder-layers 2 --decoder-normalize-before --layernorm-embedding", True),
        ("--activation-fn tanh", False),
        ("--decoder-attention-heads 4", False),
    ],
)
def test_replayed_steps_match_eager_steps(monkeypatch, data, tmp_path, model_flags, supports_replay):
    run_command("train", data, BILINGUAL, model_flags, "--max-update 3 --disable-validation --save-dir", tmp_path)
    # The hypotheses are long enough to force the KV cache to grow.
    flags = (
        f"{data} --cpu -s de -t en --beam 7 --nbest 7 --max-len-a 1 --max-len-b 20 --path {tmp_path}/checkpoint_last.pt"
    )
    forward_calls = record_calls(monkeypatch, TransformerDecoderLayer, "forward")
    replay_result = run_command("generate", flags)
    replay_call_count = len(forward_calls)

    forward_calls.clear()
    monkeypatch.setattr(replay, "_is_self_contained", lambda *_: False)
    eager_result = run_command("generate", flags)
    eager_call_count = len(forward_calls)

    assert_same_hypotheses(replay_result, eager_result, tolerance=0)
    was_replayed = eager_call_count > 10 * replay_call_count
    assert was_replayed == supports_replay


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--int8 --fp16", "choose one"),
        ("--sampling --beam-threshold 1", "--sampling"),
        ("--beam-threshold-length 5", "needs --beam-threshold or --fast"),
        ("--beam-threshold -1", "at least 0"),
    ],
)
def test_invalid_speed_flags_are_rejected(data, parent, flags, expected_message):
    assert expected_message in get_error_message("generate", data, "-s de -t en --path", parent, flags)


def test_fast_selects_float16_on_cuda_without_bf16(monkeypatch):
    monkeypatch.setattr(device, "has_native_bf16", lambda _: False)
    assert (
        device.choose_inference_precision(DeviceConfig(), SpeedConfig(fast=True), torch.device("cuda")) == torch.float16
    )


def test_int8_is_rejected_on_cuda():
    with pytest.raises(UserError, match="--cpu"):
        create_backend(None, torch.device("cuda"), torch.int8, head_dim=64)
