"""An adapter that peft saved gives peft's output, and can start a training run."""

import shutil

import pytest
import torch
from helpers import get_error_message, load_weights, run_command
from library_helpers import get_direction_flags, read_sources, save_random_peft_adapter, translate_greedily
from pretrained_support import TRAINING_FLAGS, update_json
from safetensors.torch import load_file, save_file
from tiny_pretrained import CODES

from fairseq.hub import TransformerModel

PATTERN_SETTINGS = {
    "r": 4,
    "lora_alpha": 12,
    "target_modules": ["q_proj", "v_proj", "fc2"],
    "rank_pattern": {"encoder_attn.v_proj": 7, r"^model\.encoder\.layers\.0\..*": 2},
    "alpha_pattern": {"fc2": 5},
}


@pytest.fixture(scope="module")
def peft_directory(nllb_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("peft") / "client"
    save_random_peft_adapter(nllb_directory, directory, **PATTERN_SETTINGS)
    return directory


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("nllb", PATTERN_SETTINGS),
        ("m2m", PATTERN_SETTINGS | {"use_rslora": True}),
        ("mbart", {"r": 3, "lora_alpha": 8, "target_modules": "all-linear"}),
        ("marian-multi", {"target_modules": r".*decoder.*\.(k_proj|out_proj)", "lora_alpha": 32}),
        ("bart", {"target_modules": ["fc1"], "layers_to_transform": [1], "lora_alpha": 32}),
        ("t5", {"target_modules": ["q", "v", "wi"], "use_rslora": True, "rank_pattern": {"EncDecAttention.v": 3}}),
        ("madlad", {"target_modules": ["k", "o", "wi_1", "wo"], "alpha_pattern": {"wi_1": 20}}),
    ],
)
def test_token_scores_match_peft(get_pretrained_directory, tmp_path, family, settings):
    base_directory = get_pretrained_directory(family)
    peft_model = save_random_peft_adapter(base_directory, tmp_path / "my adapter.v1", **settings)
    example = torch.load(base_directory / "expected.pt")[0]
    source_ids, target_ids = example["source_ids"], example["target_ids"]
    with torch.no_grad():
        logits = peft_model(input_ids=source_ids[None], labels=target_ids[None]).logits[0]
    expected, base_scores = (
        values.log_softmax(-1).gather(1, target_ids[:, None])[1:, 0].tolist() for values in (logits, example["logits"])
    )
    source, target = CODES[family]
    model = TransformerModel.from_pretrained(
        base_directory, adapters=[tmp_path / "my adapter.v1"], source_lang=source, target_lang=target, fp32=True
    )
    actual = model.score(example["source"], example["target"])["positional_scores"].tolist()
    assert expected != pytest.approx(base_scores, abs=0.01)
    assert actual[-len(expected) :] == pytest.approx(expected, abs=1e-4)


def test_peft_directory_as_model_or_adapter_file_gives_same_output(raw, nllb_directory, peft_directory, tmp_path):
    def translate(flags):
        return translate_greedily(read_sources(raw), tmp_path, get_direction_flags("nllb"), flags)

    expected = translate(f"--path {nllb_directory} --adapters {peft_directory}")
    run_command("adapters", f"export {peft_directory} -o {tmp_path}/client.safetensors")
    assert translate(f"--path {peft_directory}") == expected
    shutil.copytree(peft_directory, shutil.copytree(nllb_directory, tmp_path / "both"), dirs_exist_ok=True)
    assert translate(f"--path {tmp_path}/both") == expected
    assert translate(f"--path {nllb_directory} --adapters {tmp_path}/client.safetensors") == expected
    assert translate(f"--path {peft_directory} --domain none") == translate(f"--path {nllb_directory}") != expected


def test_training_starts_from_peft_adapter_and_keeps_padding_zero(
    nllb_directory, nllb_data_bin, peft_directory, tmp_path
):
    model_flags = f"--finetune --finetune-from-model {nllb_directory} --adapters {peft_directory} --save-dir {tmp_path}"
    result = run_command("train", nllb_data_bin, TRAINING_FLAGS, model_flags, "--max-update 3 --weight-decay 0.1")
    validation_flags = f"--path {peft_directory} {get_direction_flags('nllb')} --fp32 --log-format json"
    expected_loss = run_command("validate", nllb_data_bin, validation_flags).get_metrics("valid_loss")[0]
    assert f"baseline: valid loss {expected_loss} " in result.stdout

    run_command("train", nllb_data_bin, TRAINING_FLAGS, model_flags, "--max-update 4 --weight-decay 0.1")
    weights = load_weights(tmp_path / "checkpoint_last.pt")
    initial_factors = load_file(peft_directory / "adapter_model.safetensors")
    factors = {key: tensor for key, tensor in weights.items() if ".adapters." in key}
    assert sum(map(torch.count_nonzero, factors.values())) == sum(map(torch.numel, initial_factors.values()))
    initial_down = initial_factors["base_model.model.model.encoder.layers.1.fc2.lora_A.weight"]
    (trained_down,) = (tensor for key, tensor in factors.items() if "encoder.layers.1" in key and "fc2.down" in key)
    assert 0 < (trained_down - initial_down).abs().max() < 0.05


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save=['lm_head']"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"a_later_variant": {"size": 1}}, "a_later_variant"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"r": 5}, "the rank 5"),
        ({"lora_alpha": "12"}, "must be positive numbers"),
        ({"rank_pattern": {"(": 2}}, "invalid rank_pattern"),
        ({"rank_pattern": [2]}, "rank_pattern must be a dict"),
    ],
)
def test_unsupported_setting_is_rejected(nllb_directory, peft_directory, tmp_path, changes, expected_message):
    directory = shutil.copytree(peft_directory, tmp_path / "adapter")
    update_json(directory / "adapter_config.json", **changes)
    assert expected_message in get_error_message("adapters", f"info {nllb_directory} --adapters {directory}")


@pytest.mark.parametrize(
    ("shapes", "expected_message"),
    [
        ({"lm_head.lora_A.weight": (4, 32), "lm_head.lora_B.weight": (9, 4)}, "LoRA on lm_head"),
        ({"model.shared.lora_embedding_A": (4, 9)}, "model.shared.lora_embedding_A"),
        ({"model.decoder.layers.0.fc1.lora_A.weight": (4, 32)}, "its lora_B is [0]"),
        ({"model.decoder.layers.1.fc2.lora_A.weight": (4, 48)}, "decoder.layers.1.fc2 is [32, 48]"),
        ({"decoder.layers.2.fc1.lora_A.weight": (4, 32), "decoder.layers.2.fc1.lora_B.weight": (64, 4)}, "has no"),
    ],
)
def test_unsupported_tensor_is_rejected(peft_directory, tmp_path, shapes, expected_message):
    directory = shutil.copytree(peft_directory, tmp_path / "adapter")
    tensors = {f"base_model.model.{name}": torch.ones(shape) for name, shape in shapes.items()}
    path = directory / "adapter_model.safetensors"
    save_file(load_file(peft_directory / path.name) | tensors, path)
    assert expected_message in get_error_message("adapters", "info", directory)


def test_other_base_model_is_rejected(get_pretrained_directory, peft_directory):
    message = get_error_message("adapters", "info", get_pretrained_directory("m2m"), "--adapters", peft_directory)
    assert "was trained on another base model" in message
