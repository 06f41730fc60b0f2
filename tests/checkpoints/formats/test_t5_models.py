"""What is particular to T5: real weights, task prefixes, large activations, and training all of its weights."""

import pytest
from helpers import assert_same_hypotheses, get_error_message, load_weights, read_lines, run_command
from pretrained_support import TRAINING_FLAGS, edit_tensors, update_json, write_data_bin, write_small_data_bin
from safetensors.torch import load_file

from fairseq.config.lang_pair import LangPair
from fairseq.models.transformer import TransformerModel
from scripts.check_published import compare_with_transformers


@pytest.mark.parametrize(("name", "target_lang"), [("google-t5/t5-small", "de"), ("google/flan-t5-small", "fr")])
def test_real_weights_match_transformers(test_data, name, target_lang):
    sources, targets = (read_lines(test_data / f"data/flores200/devtest.{code}")[:1] for code in ("en", target_lang))
    agreement = compare_with_transformers(name, sources, targets, LangPair("en", target_lang))
    assert agreement.same_id_count == agreement.same_output_count == 1
    assert 0 < agreement.max_logit_difference < 1e-4


def test_pair_without_task_prefix_is_refused(copy_model, raw):
    directory = copy_model("t5")
    prefixes = {f"translation_{pair}": {"prefix": "translate: "} for pair in ("de_to_en", "en_to_fr")}
    update_json(directory / "config.json", task_specific_params=prefixes)
    flags = "--path", directory, "--input", raw / "test.de"
    assert "no task prefix for de-fr, only for de-en" in get_error_message("translate", *flags, "-s de -t fr")
    assert "cannot translate into es" in get_error_message("translate", *flags, "-s de -t es")


def test_madlad_token_follows_the_target_language(get_pretrained_directory, raw):
    directory = get_pretrained_directory("madlad")
    flags = "--path", directory, "--max-len-b 1 --input", raw / "test.de"
    assert "S-0\t▁ <2fr> ▁" in run_command("interactive", *flags, "-s de -t fra").stdout
    assert "cannot translate into es" in get_error_message("interactive", *flags, "-s de -t es")


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"d_kv": "16"}, "d_kv"),
        ({"layer_norm_epsilon": "small"}, "layer_norm_epsilon must be a number"),
        ({"dense_act_fn": "mish"}, "the activation mish is not supported"),
        ({"num_decoder_layers": 1}, "decoder.block.1"),
        ({"relative_attention_max_distance": 2}, "--relative-bias-distance"),
    ],
)
def test_invalid_config_is_refused(copy_model, settings, expected_message):
    directory = copy_model("t5")
    update_json(directory / "config.json", **settings)
    assert expected_message in get_error_message("adapters", "info", directory)


@pytest.mark.parametrize("family", ["t5", "mt5"])
def test_int8_handles_activations_beyond_float16(copy_model, raw, family):
    """Scaling the embeddings and every branch scales the residual stream, which RMS norm undoes."""
    directory, lines = copy_model(family), read_lines(raw / "test.de")[:8]
    options = {"source_lang": "de", "target_lang": "en", "beam": 1, "int8": True}
    update_json(directory / "config.json", layer_norm_epsilon=0, scale_decoder_outputs=False)
    with edit_tensors(directory) as tensors:
        tensors.setdefault("lm_head.weight", tensors["shared.weight"] / 32**0.5)
    expected = TransformerModel.from_pretrained(directory, **options).translate(lines)
    with edit_tensors(directory) as tensors:
        for name, tensor in tensors.items():
            if name.endswith(("shared.weight", ".o.weight", ".wo.weight")):
                tensor *= 2**20
    assert TransformerModel.from_pretrained(directory, **options).translate(lines) == expected
    message = get_error_message("translate", "--path", directory, "-s de -t en --fp16 --input", raw / "test.de")
    assert "overflows" in message


def test_training_all_weights_includes_the_position_bias(get_pretrained_directory, raw, tmp_path):
    directory = get_pretrained_directory("mt5")
    data_bin = write_small_data_bin(raw, directory, tmp_path)
    flags = f"--finetune-from-model {directory} --dropout 0 --max-update 2 --log-interval 1"
    results = [
        run_command("train", data_bin, TRAINING_FLAGS, flags, f"--cpu --backend {name} --save-dir {tmp_path / name}")
        for name in ("cpu", "reference")
    ]
    assert results[0].get_metrics("gnorm") == pytest.approx(results[1].get_metrics("gnorm"), rel=1e-3)
    trained = load_weights(tmp_path / "cpu/checkpoint_last.pt")
    original = load_file(directory / "model.safetensors")
    for side in ("encoder", "decoder"):
        initial_bias = original[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        assert 0.005 < (trained[f"{side}.relative_bias.weight"] - initial_bias).abs().max() < 0.03
    assert trained["encoder.embed_tokens.weight"].equal(trained["decoder.embed_tokens.weight"])


def test_new_t5_model_trains_and_generates_on_both_cpu_backends(data, tmp_path):
    sizes = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --encoder-ffn-embed-dim 32 --head-dim 16"
    flags = data, "-s de -t en", sizes, TRAINING_FLAGS, "--max-update 10 --log-interval 5 --save-dir", tmp_path
    assert "--head-dim is only for --arch t5" in get_error_message("train", *flags)
    first_loss, second_loss, *_ = run_command("train", *flags, "--arch t5 --gated-ffn").get_metrics("loss")
    assert second_loss < first_loss - 0.3
    search = data, "--max-len-b 20 --cpu --path", tmp_path / "checkpoint_last.pt"
    assert_same_hypotheses(run_command("generate", *search), run_command("generate", *search, "--backend reference"))


def test_int8_parent_trains_adapters_like_float32(get_pretrained_directory, raw, tmp_path):
    directory = get_pretrained_directory("t5")
    flags = f"--finetune --finetune-from-model {directory} --lora-rank 4 --dropout 0 --max-update 10 --no-save --cpu"
    flags = write_data_bin(raw, directory, "t5", tmp_path), flags, TRAINING_FLAGS.removesuffix("--fp32")
    expected_losses = run_command("train", *flags, "--fp32").get_metrics("valid_loss")
    result = run_command("train", *flags, "--int8")
    assert "int8 matmuls" in result.stdout
    assert result.get_metrics("valid_loss") == pytest.approx(expected_losses, abs=0.03)
    assert "--int8 needs --finetune" in get_error_message("train", flags[0], "--int8")


def test_new_language_is_refused(get_pretrained_directory, raw, tmp_path):
    flags = f"--lang-pairs fa-en --new-langs fa --trainpref {raw}/train --destdir {tmp_path}/bin --pretrained"
    assert "Marian or T5" in get_error_message("preprocess", flags, get_pretrained_directory("t5"))
