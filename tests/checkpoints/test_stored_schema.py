"""The keys and digests of checkpoint format 3 and adapter file format 2. A change here breaks users' stored runs."""

import json
import shutil

import pytest
from helpers import ROOT, load_checkpoint, run_command
from safetensors import safe_open

FINETUNE_FLAGS = """data-bin --finetune --finetune-from-model parent.pt --lang-pairs fr-en --adapter-latent-size 4 --lr 0.01
    --adam-betas 0.9,0.98 --fp32 --batch-size 10 --max-update 1 --save-dir new-run"""
BLEU_FLAGS = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 2}' --best-checkpoint-metric bleu
    --sacrebleu-tokenizer intl --eval-bleu-detok moses --sampling-method temperature"""
ADAPTER_KEYS = {"stacks", "members", "is_added", "beside", "base", "is_outdated"}
RUN_KEYS = """finetune origin data command pairs domain frozen trained_adapters has_grouped_defaults saves num_updates
    first_update first_epoch epoch position epoch_length plan best best_of best_update baseline baseline_update
    validations_since_best ranked owes_validation seconds loss_scale epoch_meters interval_meters"""
PIPELINE_KEYS = """normalises tokenizer moses_no_dash_splits moses_no_escape lowercase bpe bpe_separator subword_model
    own_models added_tokens"""


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """Returns a function that trains adapters on a stored parent, and returns the checkpoint's own entry."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/3", tmp_path / "stored"))

    def run_finetune(flags=""):
        run_command("train", FINETUNE_FLAGS, flags)
        return load_checkpoint("new-run/checkpoint_last.pt")["fairseq_adapters"]

    return run_finetune


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        pytest.param(
            "",
            {
                "command": "70ce4d7d666a098f",
                "origin": "a939ef867b8030d1",
                "data": "79cc1755702f3da7",
                "plan": "764413113 1",
                "best_of": "loss False 3346681859 [['cross_entropy', 0.0, False]]",
            },
            id="loss",
        ),
        pytest.param(
            BLEU_FLAGS,
            {
                "command": "a1bebfdb9eb4c295",
                "origin": "a939ef867b8030d1",
                "data": "79cc1755702f3da7",
                "plan": "3132233268 1",
                "best_of": "bleu True 3346681859 [{'beam': 1, 'max_len_b': 2}, ['bleu', False, ('intl',), False]]{'eval_bleu_detok': 'moses'}",
            },
            id="bleu",
        ),
    ],
)
def test_resume_digests_are_unchanged(finetune, flags, expected):
    state = finetune(flags)["run"]
    assert {key: state[key] for key in expected} == expected


def test_checkpoint_keys_are_unchanged(finetune):
    stored = finetune()
    meters = stored["run"]["interval_meters"]
    assert stored["format_version"] == 3
    assert stored["run"].keys() == set(RUN_KEYS.split())
    assert meters.keys() == {"sums", "updates", "gradient_norms", "clipped", "seconds"}
    assert meters["sums"]["fr-en"].keys() == {"loss", "nll_loss", "tokens", "sentences"}
    assert stored["pipeline"].keys() == set(PIPELINE_KEYS.split())
    assert stored["adapters"]["fr"].keys() == ADAPTER_KEYS


def test_adapter_file_keys_are_unchanged(finetune):
    finetune()
    run_command("adapters", "export new-run/checkpoint_last.pt -o new.safetensors")
    with safe_open("new.safetensors", "pt") as file:
        header = json.loads(file.metadata()["fairseq_adapters"])
    assert header.keys() == {"parent", "adapters", "trained", "added", "bases", "format_version", "checksum"}
    assert header["format_version"] == 2
    assert header["adapters"]["fr"].keys() == ADAPTER_KEYS
    assert header["added"]["fr"].keys() == {"dictionary", "subword_model"}
