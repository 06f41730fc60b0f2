"""The contents of files written by `fairseq-adapters export`."""

import json
import shutil

import sentencepiece
from helpers import BILINGUAL, load_weights, read_lines, run_command, write_lines
from model_file_support import LAST_CHECKPOINT, export_checkpoint, finetune_adapters, generate_hypotheses
from safetensors.torch import load_file

from fairseq.models.translation_model import parse_adapter_name


def get_adapter_names(tensors):
    return set(map(parse_adapter_name, tensors)) - {None}


def test_export_omits_other_domains_unless_selected(data, parent, domain_runs, tmp_path):
    checkpoint = domain_runs / "beta" / LAST_CHECKPOINT
    adapter_file = export_checkpoint(checkpoint, tmp_path / "beta.safetensors")
    full_model = export_checkpoint(checkpoint, tmp_path / "beta.pt")
    assert get_adapter_names(load_file(adapter_file)) == {"de", "en", "domain:beta"}
    assert get_adapter_names(load_weights(full_model)) == {"de", "en", "fa", "domain:beta"}
    assert b"acme" not in adapter_file.read_bytes()
    assert b"acme" not in full_model.read_bytes()

    expected = generate_hypotheses(data, checkpoint, "--domain beta")
    assert generate_hypotheses(data, parent, "--adapters", adapter_file) == expected
    assert generate_hypotheses(data, full_model, "--domain beta") == expected

    acme_model = export_checkpoint(checkpoint, tmp_path / "acme.pt", "--domain acme")
    assert get_adapter_names(load_weights(acme_model)) == {"de", "en", "fa", "domain:acme"}


def test_export_with_domain_none_omits_trained_domain(data, adapted, tmp_path):
    checkpoint = finetune_adapters(data, adapted, tmp_path, "--domain acme")
    full_model = export_checkpoint(checkpoint, tmp_path / "model.pt", "--domain none")
    adapter_file = export_checkpoint(checkpoint, tmp_path / "adapters.safetensors", "--domain none")
    assert get_adapter_names(load_weights(full_model)) == get_adapter_names(load_weights(adapted))
    assert get_adapter_names(load_file(adapter_file)) == {"de", "en"}


def test_export_keeps_pretrained_search_settings_and_omits_local_path(raw, get_pretrained_directory, tmp_path):
    model_directory = shutil.copytree(get_pretrained_directory("marian"), tmp_path / "private-directory/model")
    config_path = model_directory / "generation_config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"num_beams": 2, "no_repeat_ngram_size": 1}))
    run_command(
        "preprocess", f"--pretrained {model_directory} -s de -t en --trainpref {raw}/test --destdir {tmp_path}/bin"
    )
    checkpoint = finetune_adapters(tmp_path / "bin", model_directory, tmp_path / "run", "--lr 0")
    adapter_file = export_checkpoint(checkpoint, tmp_path / "adapters.safetensors")
    full_model = export_checkpoint(checkpoint, tmp_path / "model.pt")
    assert tmp_path.name.encode() not in adapter_file.read_bytes()
    assert tmp_path.name.encode() not in full_model.read_bytes()

    input_path = write_lines(tmp_path / "source", read_lines(raw / "test.de")[:4])

    def translate_input(model_path, *flags):
        return run_command(
            "translate", f"-s de -t en --max-len-b 8 --input {input_path} --path {model_path}", *flags
        ).stdout

    expected = translate_input(model_directory)
    assert translate_input(checkpoint) == expected
    assert translate_input(full_model) == expected
    assert translate_input(model_directory, "--adapters", adapter_file) == expected
    assert translate_input(model_directory, "--beam 5 --no-repeat-ngram-size 0") != expected


def test_export_strips_paths_from_sentencepiece_model(raw, tmp_path):
    for language in ("de", "en"):
        shutil.copy(raw / f"train.de-en.{language}", tmp_path / f"client.{language}")
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "client.de", model_prefix=tmp_path / "client", vocab_size=100, num_threads=1, minloglevel=2
    )
    subword_model = tmp_path / "client.model"
    assert bytes(tmp_path) in subword_model.read_bytes()

    data_bin = tmp_path / "bin"
    corpus_flags = f"--lang-pairs de-en --trainpref {tmp_path}/client --destdir {data_bin}"
    run_command("preprocess", corpus_flags, "--sentencepiece-model", subword_model)
    run_command("train", data_bin, BILINGUAL, "--max-update 1 --disable-validation --save-dir", tmp_path)
    checkpoint = tmp_path / LAST_CHECKPOINT
    exported = export_checkpoint(checkpoint, tmp_path / "model.pt")
    assert bytes(tmp_path) not in exported.read_bytes()

    # The export remains compatible with the data-bin and the subword model, which still contain the paths.
    run_command("preprocess", f"--pretrained {exported} --lang-pairs de-en --testpref {raw}/test --destdir {data_bin}")
    actual = generate_hypotheses(data_bin, exported, "--sentencepiece-model", subword_model)
    assert actual == generate_hypotheses(data_bin, checkpoint)
