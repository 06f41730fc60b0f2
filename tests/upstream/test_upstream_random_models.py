"""Training and generation match upstream on random configurations. FAIRSEQ_TEST_DRAWS sets their number."""

import os
import random

import pytest
from helpers import assert_same_hypotheses, run_command
from upstream_comparison import COMMON_TRAIN_FLAGS

SEED_COUNT = int(os.environ.get("FAIRSEQ_TEST_DRAWS", 6))
TASKS = ["translation", "multilingual_translation", "translation_multi_simple_epoch"]
LR_SCHEDULES = [
    "inverse_sqrt --warmup-updates 3",
    "inverse_sqrt --warmup-updates 2 --warmup-init-lr 0.001",
    "polynomial_decay --warmup-updates 2 --total-num-update 7 --power 2 --end-learning-rate 0.0001",
    "cosine --warmup-updates 2 --lr-period-updates 2 --t-mult 2 --min-lr 0.0001 --lr-shrink 0.5",
    "cosine",
    "fixed --warmup-updates 3",
    "fixed --force-anneal 2 --lr-shrink 0.5",
]


def sample_flag_subset(rng, *flags):
    return " ".join(flag for flag in flags if rng.random() < 0.35)


def sample_task_flags(rng, task):
    """Return the flags for all commands, the direction flags for generation, and the --arch flags for training."""
    langtok_flags = rng.choice(
        ["--decoder-langtok", "--encoder-langtok tgt", "--encoder-langtok src --decoder-langtok"]
    )
    direction_flags = rng.choice(["-s de -t en", "-s en -t fr"])
    if task == "translation":
        architecture = rng.choice(["transformer", "mbart_base"])
        return f"--task {task} {direction_flags}", "", f"--arch {architecture}"
    task_flags = f"--task {task} --lang-pairs de-en,en-de,fr-en,en-fr {langtok_flags}"
    if task == "multilingual_translation":
        sharing_flags = sample_flag_subset(
            rng, "--share-encoders", "--share-decoders", "--share-encoder-embeddings", "--share-decoder-embeddings"
        )
        return task_flags, direction_flags, f"--arch multilingual_transformer {sharing_flags}"
    style_flags = sample_flag_subset(
        rng, "--langs fr,xx,de,en", "--lang-tok-style mbart", "--lang-tok-replacing-bos-eos"
    )
    return f"{task_flags} {style_flags}", direction_flags, "--arch transformer"


def sample_model_flags(rng):
    embed_dim = rng.choice([32, 48])
    activation = rng.choice(["relu", "gelu", "gelu_accurate", "tanh", "linear"])
    flags = [f"--activation-fn {activation}"]
    for side in ("encoder", "decoder"):
        flags += [
            f"--{side}-layers {rng.randint(1, 2)}",
            f"--{side}-embed-dim {embed_dim}",
            f"--{side}-ffn-embed-dim {rng.choice([40, 64])}",
            f"--{side}-attention-heads {rng.choice([1, 2, 4])}",
            sample_flag_subset(rng, f"--{side}-normalize-before", f"--{side}-learned-pos"),
        ]
    flags.append(rng.choice(["", "--share-all-embeddings", "--share-decoder-input-output-embed"]))
    flags.append(sample_flag_subset(rng, "--layernorm-embedding", "--no-scale-embedding", "--no-decoder-final-norm"))
    return " ".join(flags)


def sample_optimization_flags(rng, task):
    schedule = rng.choice(LR_SCHEDULES)
    criterion = rng.choice(["cross_entropy", "label_smoothed_cross_entropy --label-smoothing 0.2"])
    if task == "translation_multi_simple_epoch":
        # Upstream orders the sentences of this task differently, so one batch must contain all of them.
        batch_flags = "--batch-size 256"
    else:
        batch_flags = rng.choice(["--max-tokens 700", "--batch-size 24 --update-freq 2"])
    extra_flags = sample_flag_subset(
        rng, "--clip-norm 0.5", "--weight-decay 0.1", "--adam-eps 1e-4", "--adam-betas '(0.8,0.9)'", "--sentence-avg"
    )
    return f"--lr 0.003 --lr-scheduler {schedule} --criterion {criterion} {batch_flags} {extra_flags}"


def sample_search_flags(rng):
    beam = rng.randint(1, 5)
    # Upstream applies --max-len-a to the longest source of a batch, so that flag needs --batch-size 1.
    length_flags = rng.choice(["--max-len-b 14 --batch-size 16", "--max-len-a 0.5 --max-len-b 6 --batch-size 1"])
    extra_flags = sample_flag_subset(
        rng,
        "--lenpen 0.5",
        "--unkpen 2",
        "--min-len 5",
        "--temperature 0.7",
        "--unnormalized",
        "--remove-bpe sentencepiece",
    )
    return f"--beam {beam} --nbest {rng.randint(1, beam)} {length_flags} {extra_flags}"


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_training_and_generation_match_upstream(upstream, golden, tmp_path, seed):
    rng = random.Random(seed)
    data_bin = golden / "data-bin"
    task = TASKS[seed % len(TASKS)]
    task_flags, direction_flags, arch_flags = sample_task_flags(rng, task)
    model_flags = f"{task_flags} {arch_flags} {sample_model_flags(rng)} {COMMON_TRAIN_FLAGS}"

    # The implementations alternate in writing the initial checkpoint, so both must read the other's format.
    run_pretraining = run_command if seed % 2 else upstream
    initial_path = tmp_path / "initial/checkpoint_last.pt"
    pretraining_flags = "--lr 0.01 --max-tokens 1500 --max-update 12 --disable-validation"
    run_pretraining("train", data_bin, model_flags, pretraining_flags, "--save-dir", initial_path.parent)

    train_flags = f"""{model_flags} {sample_optimization_flags(rng, task)} --seed {seed} --max-update 8 --log-interval 1
        --finetune-from-model {initial_path}"""
    expected = upstream("train", data_bin, train_flags, "--save-dir", tmp_path / "expected")
    actual = run_command("train", data_bin, train_flags, "--fp32 --save-dir", tmp_path / "actual")
    for key in ("loss", "gnorm", "wpb", "bsz", "valid_loss"):
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), rel=1e-3, abs=0.003), key
    assert actual.get_metrics("lr") == pytest.approx(expected.get_metrics("lr"), rel=1e-4)

    checkpoint_path = tmp_path / rng.choice(["actual", "expected"]) / "checkpoint_last.pt"
    use_ensemble = rng.random() < 0.3
    model_paths = f"{checkpoint_path}:{initial_path}" if use_ensemble else checkpoint_path
    generate_flags = f"{task_flags} {direction_flags} --path {model_paths} {sample_search_flags(rng)} --num-workers 0"
    actual = run_command("generate", data_bin, generate_flags)
    expected = upstream("generate", data_bin, generate_flags)
    assert_same_hypotheses(actual, expected)
