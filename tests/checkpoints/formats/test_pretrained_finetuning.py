"""Fine-tuning pretrained models with adapters, with LoRA and with all weights."""

import shutil

import pytest
import torch
from helpers import (
    assert_same_hypotheses,
    get_error_message,
    get_installed_command,
    load_weights,
    read_directory,
    read_lines,
    run_command,
    run_process,
    write_lines,
)
from pretrained_support import BEST_CHECKPOINT, NLLB_DIRECTION, TRAINING_FLAGS, write_data_bin
from tiny_pretrained import CODES

from fairseq.models.transformer import TransformerModel


@pytest.mark.parametrize("family", CODES)
def test_preprocess_train_and_translate_adapt_pretrained_model(raw, get_pretrained_directory, tmp_path, family):
    model_directory = get_pretrained_directory(family)
    source, target = CODES[family]
    direction = f"-s {source} -t {target}"
    data_bin = write_data_bin(raw, model_directory, family, tmp_path)
    lora_flags = "--lora-rank 4" if family in ("m2m", "marian", "bart") else ""
    flags = f"--finetune --finetune-from-model {model_directory} --save-dir {tmp_path}/run --max-update 30"
    final_loss = run_command("train", data_bin, flags, TRAINING_FLAGS, lora_flags).get_metrics("valid_loss")[-1]

    baseline = run_command("validate", data_bin, direction, "--log-format json --path", model_directory)
    assert final_loss < baseline.get_metrics("valid_loss")[0] - 0.05
    reloaded = run_command("validate", data_bin, "--log-format json --path", tmp_path / "run/checkpoint_last.pt")
    assert reloaded.get_metrics("valid_loss") == pytest.approx([final_loss], abs=0.002), "merging LoRA changed the loss"

    checkpoint = tmp_path / "run" / BEST_CHECKPOINT
    assert all(".adapters." in name for name, tensor in load_weights(checkpoint).items() if tensor.numel() > 1)
    translation = run_command("translate", "--path", checkpoint, direction, "--input", tmp_path / f"valid.{source}")
    assert translation.stdout.splitlines() == run_command("generate", data_bin, "--path", checkpoint).get_texts()


def test_finetuning_with_default_flags_stops_early(nllb_directory, parent, raw, tmp_path):
    base_models = [("pretrained", nllb_directory, CODES["nllb"]), ("checkpoint", parent, ("de", "en"))]
    for name, base_model, (source, target) in base_models:
        for language, code in (("de", source), ("en", target)):
            write_lines(tmp_path / f"train.{code}", read_lines(raw / f"train.de-en.{language}")[:10])
            shutil.copy(raw / f"valid.de-en.{language}", tmp_path / f"valid.{code}")
        data_bin = tmp_path / name
        save_directory = tmp_path / f"{name}-run"
        prefixes = f"--trainpref {tmp_path}/train --validpref {tmp_path}/valid"
        run_command("preprocess", f"--pretrained {base_model} -s {source} -t {target} {prefixes} --destdir {data_bin}")
        result = run_command(
            "train", data_bin, f"--finetune --finetune-from-model {base_model} --save-dir {save_directory}"
        )
        assert result.last_line.endswith("--patience 3")
        assert (save_directory / BEST_CHECKPOINT).exists()


@pytest.mark.parametrize("adapter_flags", ["", "--lora-rank 4"])
def test_exported_adapters_match_checkpoint_and_support_mixed_int8_batches(
    raw, nllb_directory, nllb_data_bin, tmp_path, adapter_flags
):
    flags = f"--finetune --finetune-from-model {nllb_directory} --lang-pairs deu_Latn-eng_Latn,eng_Latn-deu_Latn"
    run_command("train", nllb_data_bin, flags, f"--max-update 20 --save-dir {tmp_path}", TRAINING_FLAGS, adapter_flags)
    checkpoint = tmp_path / BEST_CHECKPOINT
    adapter_file = tmp_path / "all.safetensors"
    run_command("adapters", "export", checkpoint, "-o", adapter_file)
    generation_flags = f"{nllb_data_bin} {NLLB_DIRECTION} --max-len-b 30"
    actual = run_command("generate", generation_flags, "--path", nllb_directory, "--adapters", adapter_file)
    expected = run_command("generate", generation_flags, "--path", checkpoint)
    assert_same_hypotheses(actual, expected, tolerance=0)

    model = TransformerModel.from_pretrained(nllb_directory, adapters=adapter_file, int8=True, cpu=True, max_len_b=30)
    requests = [("deu_Latn", "eng_Latn", line) for line in read_lines(raw / "test.de")[:3]]
    requests += [("eng_Latn", "deu_Latn", line) for line in read_lines(raw / "test.en")[:3]]
    unbatched = [model.translate(text, source_lang=source, target_lang=target) for source, target, text in requests]
    sources, targets, texts = zip(*requests, strict=True)
    assert model.translate(texts, source_lang=sources, target_lang=targets) == unbatched

    message = get_error_message("translate", f"-s deu_Latn -t fra_Latn --input {raw}/test.de --path {checkpoint}")
    assert "needs an adapter for fra_Latn" in message


def test_activation_checkpointing_and_two_workers_give_same_weights(nllb_directory, nllb_data_bin, tmp_path):
    flags = f"""{nllb_data_bin} --finetune --finetune-from-model {nllb_directory} --lora-rank 4 --max-update 4 --cpu
        --dropout 0.2 {TRAINING_FLAGS}"""
    run_command("train", flags, f"--save-dir {tmp_path}/baseline --update-freq 2")
    run_command("train", flags, f"--save-dir {tmp_path}/recomputed --update-freq 2 --checkpoint-activations")
    run_process(get_installed_command("train", flags, f"--save-dir {tmp_path}/distributed --distributed-world-size 2"))
    expected = load_weights(tmp_path / "baseline" / BEST_CHECKPOINT)
    for run_name in ("recomputed", "distributed"):
        torch.testing.assert_close(load_weights(tmp_path / run_name / BEST_CHECKPOINT), expected, atol=2e-4, rtol=0)


def test_full_finetuning_saves_base_weights_and_leaves_model_files_unchanged(nllb_directory, nllb_data_bin, tmp_path):
    original_files = read_directory(nllb_directory)
    flags = f"--finetune-from-model {nllb_directory} --max-update 3 --save-dir {tmp_path}"
    run_command("train", nllb_data_bin, flags, TRAINING_FLAGS)
    assert "encoder.layers.0.fc1.weight" in load_weights(tmp_path / BEST_CHECKPOINT)
    assert read_directory(nllb_directory) == original_files


def test_new_target_language_leaves_existing_direction_unchanged(raw, nllb_directory, tmp_path):
    shutil.copy(raw / "train.fa-en.fa", tmp_path / "text.xyz")
    shutil.copy(raw / "train.fa-en.en", tmp_path / "text.eng_Latn")
    corpus_flags = f"--trainpref {tmp_path}/text --validpref {tmp_path}/text --destdir {tmp_path}/bin"
    run_command(
        "preprocess", f"--pretrained {nllb_directory} --new-langs xyz --vocab-size 400 -s eng_Latn -t xyz", corpus_flags
    )
    flags = f"--finetune --finetune-from-model {nllb_directory} --max-update 60 --save-dir {tmp_path}/run"
    run_command("train", tmp_path / "bin", flags, TRAINING_FLAGS)
    checkpoint = tmp_path / "run" / BEST_CHECKPOINT

    def translate_test_set(model_path, direction):
        return run_command("translate", f"--max-len-b 20 --input {raw}/test.de --path {model_path}", direction).stdout

    assert translate_test_set(checkpoint, NLLB_DIRECTION) == translate_test_set(nllb_directory, NLLB_DIRECTION)
    new_language_characters = set((tmp_path / "text.xyz").read_text(encoding="utf-8"))
    assert set(translate_test_set(checkpoint, "-s deu_Latn -t xyz")) <= new_language_characters
