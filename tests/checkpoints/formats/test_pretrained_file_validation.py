"""Every file, setting and tensor of a pretrained model is either used or rejected."""

import json

import pytest
import torch
from helpers import get_error_message, load_checkpoint, read_lines, run_command, truncate_file, write_lines
from pretrained_support import edit_tensors, update_json
from tiny_berts import write_bert

from fairseq.models.transformer import TransformerModel
from fairseq.text.word_pieces import WordPieceTokenizer
from fairseq.utils.pretrained_files import PretrainedFiles


def get_translate_error(model_directory, raw):
    return get_error_message("translate", f"-s de -t en --input {raw}/test.de --path {model_directory}")


@pytest.mark.parametrize(
    ("family", "file_name", "changes", "expected_message"),
    [
        ("m2m", "adapter_model.safetensors", {}, "has adapter_model.safetensors"),
        ("m2m", "adapter_config.json", {}, "peft_type is None"),
        ("m2m", "config.json", {"decoder_layers": 1}, "does not use: decoder.layers.1."),
        ("m2m", "config.json", {"quantization_config": {"load_in_8bit": True}}, "has quantization_config"),
        ("m2m", "config.json", {"tokenizer_class": "SMALL100Tokenizer"}, "SMALL100Tokenizer is not supported"),
        ("bart", "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"}, "BertTokenizer is not supported"),
        ("mbart", "tokenizer_config.json", {"tokenizer_class": "MBartTokenizer"}, "needs MBart50Tokenizer"),
        ("marian", "tokenizer_config.json", {"sp_model_kwargs": {"enable_sampling": True}}, "sp_model_kwargs="),
        ("marian", "added_tokens.json", {"[[X]]": 9999}, "[[X]] (id 9999) has no embedding"),
        ("marian", "added_tokens.json", {"New York": 9}, "contains whitespace"),
        ("marian", "generation_config.json", {"repetition_penalty": 1.3}, "sets repetition_penalty"),
        ("marian", "generation_config.json", {"bad_words_ids": [[7]]}, "sets bad_words_ids"),
        ("marian", "generation_config.json", {"num_beams": "4"}, "num_beams must be an integer"),
        ("m2m", "config.json", {"scale_embedding": "false"}, "scale_embedding must be true or false"),
    ],
)
def test_unsupported_file_or_setting_is_rejected(copy_model, family, file_name, changes, expected_message):
    model_directory = copy_model(family)
    update_json(model_directory / file_name, **changes)
    assert expected_message in get_error_message("adapters", "info", model_directory)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "nllb-moe"}, "model_type is nllb-moe"),
        ({"d_model": None}, "must set d_model to a positive integer"),
        ({"encoder_ffn_dim": 48}, "lacks a [48, 32] tensor"),
    ],
)
def test_invalid_architecture_config_is_rejected(copy_model, raw, changes, expected_message):
    model_directory = copy_model("m2m")
    update_json(model_directory / "config.json", **changes)
    assert expected_message in get_translate_error(model_directory, raw)


def test_mbart_25_is_rejected(copy_model, raw):
    model_directory = copy_model("mbart")
    tokens_path = model_directory / "special_tokens_map.json"
    language_tokens = json.loads(tokens_path.read_bytes())["additional_special_tokens"]
    update_json(tokens_path, additional_special_tokens=language_tokens[:25])
    assert "as mBART-25 does" in get_translate_error(model_directory, raw)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("model.encoder.layers.0.output_adapters.x.weight", torch.float32),
        ("model.encoder.layers.0.fc1.SCB", torch.int8),
        ("lm_head.weight", torch.float32),  # tied in config.json, but different
    ],
)
def test_unused_tensor_is_rejected_by_name(copy_model, name, dtype):
    model_directory = copy_model("m2m")
    with edit_tensors(model_directory) as tensors:
        tensors[name] = torch.ones_like(tensors["model.shared.weight"], dtype=dtype)
    assert f"does not use: {name.removeprefix('model.')}." in get_error_message("adapters", "info", model_directory)


def test_position_embeddings_must_be_sinusoidal(copy_model):
    model_directory = copy_model("marian")
    weights_path = model_directory / "pytorch_model.bin"
    tensors = load_checkpoint(weights_path)
    model = TransformerModel.from_pretrained(model_directory, max_source_positions=500)
    assert model._engine.max_source_length == 500

    tensors["model.encoder.embed_positions.weight"] += 0.1
    torch.save(tensors, weights_path)
    assert "does not use: encoder.embed_positions.weight" in get_error_message("adapters", "info", model_directory)


def test_truncated_safetensors_file_is_rejected(copy_model, raw):
    model_directory = copy_model("m2m")
    truncate_file(model_directory / "model.safetensors")
    assert "model.safetensors is damaged" in get_translate_error(model_directory, raw)


def test_bit_flip_in_torch_zip_weights_is_detected(copy_model):
    model_directory = copy_model("nllb")
    weights_path = model_directory / "pytorch_model.bin"
    tensor_bytes = load_checkpoint(weights_path)["model.decoder.layers.0.fc1.weight"].numpy().tobytes()
    content = bytearray(weights_path.read_bytes())
    content[content.index(tensor_bytes)] ^= 1
    weights_path.write_bytes(content)
    assert f"{weights_path} is damaged" in get_error_message("adapters", "info", model_directory)


def test_bert_tensors_and_tokenizer_settings_are_used_or_rejected(raw, tmp_path):
    from transformers import AutoTokenizer

    bert_directory = tmp_path / "bert"
    lines = read_lines(raw / "test.de")
    write_bert(bert_directory, "de", lines, lowercase=True, width=32)
    for language in ("de", "en"):
        write_lines(tmp_path / f"text.{language}", lines)
    bert_flags = f"--bert-model-name {bert_directory} --decoder-bert-model-name {bert_directory}"
    preprocess_flags = f"-s de -t en {bert_flags} --trainpref {tmp_path}/text --destdir {tmp_path}/bin"
    run_command("preprocess", preprocess_flags)

    update_json(bert_directory / "config.json", num_hidden_layers=1)
    training_flags = f"{bert_flags} --arch transformer_nat_ymask_bert_two_adapter --max-update 1 --no-save"
    assert "does not use: layers.1." in get_error_message("train", tmp_path / "bin", training_flags)

    tokenizer = AutoTokenizer.from_pretrained(bert_directory)
    tokenizer.add_tokens(["[[X]]"])
    tokenizer.save_pretrained(bert_directory)
    word_pieces = WordPieceTokenizer.from_pretrained(PretrainedFiles.locate(str(bert_directory)))
    line = "Der [[X]] sieht[[X]]."
    actual_ids = [word_pieces.symbols.index(subword) for subword in word_pieces.encode([line])[0].split()]
    assert actual_ids == tokenizer(line).input_ids[1:-1]

    update_json(bert_directory / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    assert "BertJapaneseTokenizer is not supported" in get_error_message("preprocess", preprocess_flags)
