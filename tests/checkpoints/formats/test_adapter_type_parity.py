"""The example plug-in scores like its formula inside transformers, and scaled LoRA like peft."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, load_weights, run_command, write_lines
from tiny_pretrained import CODES

SOURCE, TARGET = CODES["nllb"]
USER_DIR = f"--user-dir {ROOT}/examples/adapters/gated_adapter.py"
TRAINING_FLAGS = "--max-tokens 600 --lr 0.01 --warmup-updates 0 --max-update 6 --disable-validation --fp32"
PEFT_MODULES = {
    "self_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_out": ["self_attn.out_proj"],
    "cross_q": ["encoder_attn.q_proj"],
    "cross_kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_out": ["encoder_attn.out_proj"],
    "fc1": ["fc1"],
    "fc2": ["fc2"],
}


def apply_gated_formula(weights, prefix, _layer, _inputs, output):
    x = output[0] if isinstance(output, tuple) else output
    tensors = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
    normalized = F.layer_norm(x, x.shape[-1:], tensors["norm.weight"], tensors["norm.bias"])
    gate = normalized @ tensors["gate.weight"].T + tensors["gate.bias"]
    value = normalized @ tensors["down.weight"].T + tensors["down.bias"]
    adapted = x + (gate * gate.sigmoid() * value) @ tensors["up.weight"].T
    return (adapted, *output[1:]) if isinstance(output, tuple) else adapted


def add_gated_hooks(model, weights):
    for key in weights:
        if key.endswith(".gated:size=8.up.weight"):
            layer = model.get_submodule("model." + key.partition(".adapters.")[0])
            layer.register_forward_hook(partial(apply_gated_formula, weights, key.removesuffix("up.weight")))


def add_peft_lora(model, weights):
    from peft import LoraConfig, get_peft_model

    target_modules = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    get_peft_model(model, LoraConfig(r=3, lora_alpha=8, target_modules=target_modules))
    for key, tensor in weights.items():
        if ".lora:alpha=8." in key:
            *_, projection, factor = key.split(".")
            layer = model.get_submodule("model." + key.partition(".adapters.")[0])
            peft_factor, names = "lora_A" if factor == "down" else "lora_B", PEFT_MODULES[projection]
            for name, rows in zip(names, tensor.chunk(len(names)), strict=True):
                layer.get_parameter(f"{name}.{peft_factor}.default.weight").data = rows


@torch.no_grad()
def compute_token_scores(model, example):
    """In base 2, as in a P- line, and without the target language's token."""
    logits = model.eval()(example["source_ids"][None], labels=example["target_ids"][None]).logits[0]
    return (-F.cross_entropy(logits, example["target_ids"], reduction="none") / math.log(2))[1:].tolist()


@pytest.mark.parametrize(
    ("flags", "add_adapters"),
    [
        ("--adapter-type gated --adapter-latent-size 8", add_gated_hooks),
        ("--lora-rank 3 --lora-alpha 8", add_peft_lora),
    ],
    ids=["gated", "lora"],
)
def test_token_scores_match_transformers(nllb_directory, nllb_data_bin, tmp_path, flags, add_adapters):
    from transformers import M2M100ForConditionalGeneration

    checkpoint = tmp_path / "checkpoint_last.pt"
    parent_flags = f"--finetune --finetune-from-model {nllb_directory} --save-dir {tmp_path}"
    run_command("train", nllb_data_bin, USER_DIR, TRAINING_FLAGS, parent_flags, flags)
    example = torch.load(nllb_directory / "expected.pt")[0]
    write_lines(tmp_path / f"text.{SOURCE}", [example["source"]])
    write_lines(tmp_path / f"text.{TARGET}", [example["target"]])
    direction, data_bin = f"-s {SOURCE} -t {TARGET}", tmp_path / "bin"
    run_command(
        "preprocess", direction, f"--pretrained {nllb_directory} --testpref {tmp_path}/text --destdir {data_bin}"
    )
    result = run_command("generate", data_bin, direction, USER_DIR, "--score-reference --fp32 --path", checkpoint)
    actual = [float(score) for score in result.get_lines("P")[0][0][0].split()]

    model = M2M100ForConditionalGeneration.from_pretrained(nllb_directory)
    parent_scores = compute_token_scores(model, example)
    add_adapters(model, load_weights(checkpoint))
    expected = compute_token_scores(model, example)
    assert expected != pytest.approx(parent_scores, abs=0.05)
    assert actual[-len(expected) :] == pytest.approx(expected, abs=1e-3)
