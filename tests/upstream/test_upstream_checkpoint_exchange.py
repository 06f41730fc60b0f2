"""Checkpoints written by one implementation can be used for inference and resumed by the other."""

import shlex
import shutil

import pytest
import torch
from helpers import assert_same_hypotheses, assert_same_weights, load_checkpoint, run_command, write_lines
from upstream_comparison import COMMON_TRAIN_FLAGS, SMALL_MODEL_FLAGS


def test_upstream_reproduces_translations_of_multilingual_checkpoint(upstream, data, parent):
    flags = f"""{data} --path {parent} --task multilingual_translation --lang-pairs de-en,en-de,fa-en,en-fa
        --decoder-langtok -s en -t fa --num-workers 0"""
    assert run_command("generate", flags).get_texts("H") == upstream("generate", flags).get_texts("H")


def test_mid_epoch_resume_from_upstream_checkpoint_matches_upstream(upstream, golden, tmp_path):
    """With --eval-bleu, upstream's checkpoint also contains NumPy objects."""
    bleu_arguments = shlex.quote('{"beam": 1, "max_len_b": 5}')
    flags = f"""{golden}/data-bin -s de -t en --arch transformer {SMALL_MODEL_FLAGS} {COMMON_TRAIN_FLAGS} --lr 0.003
        --max-tokens 400 --log-interval 1 --eval-bleu --eval-bleu-args {bleu_arguments}"""
    upstream("train", flags, "--max-update 2 --save-dir", tmp_path / "expected")
    shutil.copytree(tmp_path / "expected", tmp_path / "actual")
    expected = upstream("train", flags, "--max-update 9 --save-dir", tmp_path / "expected")
    actual = run_command("train", flags, "--fp32 --max-update 9 --save-dir", tmp_path / "actual")
    assert len(actual.get_metrics("loss")) == 7
    for key in ("loss", "valid_loss", "valid_bleu"):
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=0.011), key


def flatten_optimizer_state(optimizer_state, step):
    """Concatenate the Adam moments of all parameters, in order, as upstream's GPU-only --fp16 stores them."""
    flat_state = {"step": step}
    for moment in ("exp_avg", "exp_avg_sq"):
        flat_state[moment] = torch.cat([state[moment].flatten() for state in optimizer_state["state"].values()])
    return {"state": {0: flat_state}, "param_groups": [{"params": [0]}]}


def test_upstream_checkpoint_with_lang_dict_fixed_dictionary_and_flat_optimizer_state(upstream, golden, tmp_path):
    lang_dict_path = write_lines(tmp_path / "languages", ["fr", "en", "de"])
    task_flags = f"""{golden}/data-bin --task translation_multi_simple_epoch --lang-pairs de-en,en-fr --decoder-langtok
        --encoder-langtok src --lang-dict {lang_dict_path} --fixed-dictionary {golden}/text/dict.txt"""
    train_flags = f"""{task_flags} --arch transformer {SMALL_MODEL_FLAGS} {COMMON_TRAIN_FLAGS} --lr 0.003 --batch-size 16
        --disable-validation --save-dir {tmp_path}"""
    upstream("train", train_flags, "--max-update 2")
    upstream_path = tmp_path / "checkpoint_last.pt"
    generate_flags = f"{task_flags} --path {upstream_path} -s en -t fr --beam 2 --max-len-b 4 --num-workers 0"
    assert_same_hypotheses(run_command("generate", generate_flags), upstream("generate", generate_flags))

    checkpoint = load_checkpoint(upstream_path)
    checkpoint["last_optimizer_state"] = flatten_optimizer_state(checkpoint["last_optimizer_state"], step=2)
    flat_path = tmp_path / "flat.pt"
    torch.save(checkpoint, flat_path)
    for restore_path, save_directory in ((upstream_path, tmp_path / "expected"), (flat_path, tmp_path / "actual")):
        result = run_command(
            "train", train_flags, f"--max-update 3 --restore-file {restore_path} --save-dir {save_directory}"
        )
        assert result.stderr == ""
    assert_same_weights(tmp_path / "actual/checkpoint_last.pt", tmp_path / "expected/checkpoint_last.pt")
