"""Comparisons with the files and output of upstream and the original fork, as recorded in the test data."""

import pytest
import sacrebleu
import torch
from helpers import CommandResult, assert_same_hypotheses, load_checkpoint, load_weights, run_command
from upstream_comparison import assert_identical_files

GENERATE_RECORDINGS = """bilingual.beam5 bilingual.greedy bilingual.prefix bilingual.score-reference
    fork-finetuned.de-en fork-parent.de-en seed-parent.de-en seed-parent.fr-en shared-langtok.de-en shared-langtok.en-fr
    simple-epoch.en-de simple-epoch.fr-en""".split()
TIMING_KEYS = {"valid_wps", "train_wps", "train_ups", "train_train_wall", "train_wall"}


@pytest.fixture
def load_recording(golden, monkeypatch):
    """A function that returns the flags and the result of a recorded command."""
    monkeypatch.chdir(golden)  # the recorded flags contain relative paths

    def read_recording(name):
        command_line, stdout = (golden / f"expected/{name}.txt").read_text(encoding="utf-8").split("\n", 1)
        _comment_marker, _command, flags = command_line.split(" ", 2)
        return flags, CommandResult(0, stdout, "")

    return read_recording


def has_repeated_trigram(result):
    """Return whether any hypothesis in `result` contains a trigram twice."""
    for hypotheses in result.get_lines("H").values():
        for _score, text in hypotheses:
            tokens = text.split()
            trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
            if len(set(trigrams)) < len(trigrams):
                return True
    return False


def test_preprocess_reproduces_recorded_data_bin(golden, tmp_path):
    text_directory = golden / "text"
    flags = f"""--trainpref {text_directory}/train --validpref {text_directory}/valid --testpref {text_directory}/test
        --srcdict {text_directory}/dict.txt --tgtdict {text_directory}/dict.txt --destdir {tmp_path}"""
    for source, target in (("de", "en"), ("en", "de"), ("fr", "en"), ("en", "fr")):
        run_command("preprocess", f"-s {source} -t {target}", flags)
    expected_paths = list((golden / "data-bin").iterdir())
    assert len(expected_paths) == 51
    assert_identical_files(expected_paths, tmp_path)


@pytest.mark.parametrize("name", GENERATE_RECORDINGS)
def test_generate_reproduces_recorded_output(load_recording, name):
    flags, expected = load_recording(name)
    actual = run_command("generate", flags)
    assert_same_hypotheses(actual, expected)
    assert actual.get_lines("S") == expected.get_lines("S")
    assert actual.get_lines("T") == expected.get_lines("T")
    if name == "simple-epoch.fr-en":  # upstream's BLEU counts one more matching bigram than its output contains
        bleu = sacrebleu.corpus_bleu(expected.get_texts("D"), [expected.get_texts("T")], tokenize="none")
        assert f"BLEU4 = {bleu.score:.2f}, " in actual.last_line
    else:
        assert actual.last_line == expected.last_line


def test_nbest_lists_match_recording_without_ngram_blocking(load_recording):
    """Upstream ignores --no-repeat-ngram-size on a CPU, so the recording equals the output without that flag."""
    flags, expected = load_recording("bilingual.nbest")
    unblocked_result = run_command("generate", flags, "--no-repeat-ngram-size 0")
    assert_same_hypotheses(unblocked_result, expected)
    assert unblocked_result.last_line == expected.last_line
    assert has_repeated_trigram(expected)
    assert not has_repeated_trigram(run_command("generate", flags))


def test_train_reproduces_recorded_metrics(load_recording, tmp_path):
    flags, expected = load_recording("seed-parent.updates")
    actual = run_command("train", flags.replace("$(mktemp -d)", str(tmp_path)), "--fp32")
    assert len(actual.get_records("epoch")) == 12
    for actual_record, expected_record in zip(actual.get_records("epoch"), expected.get_records("epoch"), strict=True):
        assert [key for key in actual_record if ":" not in key] == list(expected_record)
        for key in expected_record.keys() - TIMING_KEYS:
            tolerance = {"rel": 1e-3} if key.endswith(("ppl", "lr")) else {"abs": 0.002}
            assert float(actual_record[key]) == pytest.approx(float(expected_record[key]), **tolerance), key


def test_upstream_checkpoint_translates_a_zero_shot_direction(golden, tmp_path):
    """Upstream itself cannot load this checkpoint for de-fr."""
    path_flags = f"--srcdict {golden}/text/dict.txt --testpref {golden}/text/test --destdir {tmp_path}"
    run_command("preprocess", "-s de -t fr --joined-dictionary", path_flags)
    flags = f"--path {golden}/models/shared-langtok.pt -s de -t fr --remove-bpe sentencepiece"
    translations = run_command("generate", tmp_path, flags).get_texts()
    french_count = sum(text.startswith(("Un ", "Une ", "Deux ", "Des ")) for text in translations)
    assert french_count > 32


@pytest.mark.parametrize(("name", "has_trained_adapters"), [("fork-parent", False), ("fork-finetuned", True)])
def test_fork_adapters_are_retained_only_if_trained(golden, tmp_path, name, has_trained_adapters):
    data_bin = golden / "data-bin"
    fork_path = golden / f"models/{name}.pt"
    saved_path = tmp_path / "checkpoint_last.pt"
    run_command(
        "train", data_bin, "--finetune --lr 0 --max-update 1 --finetune-from-model", fork_path, "--save-dir", tmp_path
    )

    saved_weights = load_weights(saved_path)
    up_proj_key = "models.de-en.encoder.layers.0.adapters.de.up_proj.weight"
    layer_norm_key = up_proj_key.replace("up_proj", "layer_norm")
    if has_trained_adapters:
        assert saved_weights[up_proj_key].equal(load_weights(fork_path)[up_proj_key])
        assert layer_norm_key not in saved_weights
    else:
        assert not saved_weights[up_proj_key].any()
        assert layer_norm_key in saved_weights

    actual = run_command("generate", data_bin, "-s de --path", saved_path)
    expected = run_command("generate", data_bin, "-s de --path", fork_path)
    assert_same_hypotheses(actual, expected)


def convert_to_legacy_weights(weights):
    """Return `weights` with the tensor names and fused QKV projections of older upstream releases."""
    legacy_weights = {}
    for name, tensor in weights.items():
        if ".k_proj." in name or ".v_proj." in name:
            continue
        if ".q_proj." in name:
            tensor = torch.cat([weights[name.replace("q_proj", part)] for part in ("q_proj", "k_proj", "v_proj")])
        if name.startswith("encoder"):
            name = name.replace("self_attn_layer_norm", "layer_norms.0").replace("final_layer_norm", "layer_norms.1")
        name = name.replace("q_proj.", "in_proj_").replace("output_projection.weight", "embed_out")
        legacy_weights[name] = tensor
    return legacy_weights


def test_legacy_tensor_names_and_serialization_are_loaded(golden, load_recording, tmp_path):
    checkpoint = load_checkpoint(golden / "models/bilingual.pt")
    legacy_checkpoint = {"args": checkpoint["cfg"]["model"], "model": convert_to_legacy_weights(checkpoint["model"])}
    torch.save(legacy_checkpoint, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    flags, expected = load_recording("bilingual.beam5")
    assert_same_hypotheses(run_command("generate", flags, "--path", tmp_path / "legacy.pt"), expected)
