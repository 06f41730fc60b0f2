"""The --arch presets and the weight initialization match upstream's."""

import json

import pytest
from helpers import ROOT, load_weights, run_command, run_process
from upstream_comparison import COMMON_TRAIN_FLAGS, SMALL_MODEL_FLAGS

from fairseq.config.model import ArchitectureConfig, DropoutConfig
from fairseq.config.presets import ABNET, BERT_ENCODER, MARIAN, MASK_PREDICT, PRESETS, T5


def test_preset_values_match_upstream(upstream_directory):
    extension_prefixes = (ABNET, BERT_ENCODER, MARIAN, MASK_PREDICT, T5)
    shared_presets = {name: preset for name, preset in PRESETS.items() if not name.startswith(extension_prefixes)}
    script_path = ROOT / "tests/upstream_scripts/list_presets.py"
    result = run_process(
        [upstream_directory / "bin/python", script_path, *shared_presets], cwd="/", env={"PYTHONPATH": ""}
    )
    upstream_presets = json.loads(result.last_line)
    for name, preset in shared_presets.items():
        actual = ArchitectureConfig.from_values({"arch": name}).resolve_preset().get_values()
        actual |= DropoutConfig().with_defaults(preset).get_values()
        expected = upstream_presets[name]
        compared_keys = [key for key in expected if key in actual and not key.startswith("share_")]
        assert len(compared_keys) >= 15
        assert {key: actual[key] for key in compared_keys} == {key: expected[key] for key in compared_keys}, name


@pytest.mark.parametrize("architecture", ["transformer", "mbart_base"])
def test_initial_weight_standard_deviations_match_upstream(upstream, golden, tmp_path, architecture):
    flags = f"""{golden}/data-bin -s de -t en --arch {architecture} {SMALL_MODEL_FLAGS} {COMMON_TRAIN_FLAGS} --lr 0
        --max-tokens 100 --max-update 1 --disable-validation"""
    run_command("train", flags, "--save-dir", tmp_path / "actual")
    upstream("train", flags, "--save-dir", tmp_path / "expected")
    actual_weights = load_weights(tmp_path / "actual/checkpoint_last.pt")
    expected_weights = load_weights(tmp_path / "expected/checkpoint_last.pt")
    assert actual_weights.keys() == expected_weights.keys()
    for name, expected in expected_weights.items():
        if expected.numel() > 1:
            tolerance = 0.1 if expected.dim() == 2 else 0.4
            assert float(actual_weights[name].std()) == pytest.approx(float(expected.std()), rel=tolerance), name
