"""The commands on the CUDA back end, against the reference back end. Without a GPU, Triton's interpreter runs them."""

import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import (
    BILINGUAL,
    CUDA_DEVICE,
    MULTILINGUAL,
    OPTIMIZER,
    SIZES,
    assert_same_hypotheses,
    assert_same_weights,
    get_error_message,
    load_weights,
    read_lines,
    run_command,
    split_arguments,
    write_lines,
)
from tiny_berts import write_bert
from tiny_pretrained import CODES, write_model

from fairseq.models.transformer import TransformerModel
from fairseq.ops import selection
from fairseq.ops.cuda.kernels import dropout

HAS_GPU = CUDA_DEVICE.type == "cuda"
CUDA, REFERENCE = "--backend cuda", "--backend reference --cpu"
# The third batch of a shape is the first to be replayed. The interpreter takes a second for a batch.
UPDATE_COUNT, SENTENCE_COUNT = (12, 20) if HAS_GPU else (3, 2)
SMALL = f"--batch-size {SENTENCE_COUNT} --distributed-world-size 1 --log-interval 1 --log-format json --no-epoch-checkpoints"
# A key's bias has no gradient but rounding noise, which a small epsilon would amplify.
EXACT = f"{SMALL} --dropout 0 --adam-eps 1e-4 --weight-decay 0.1 --max-update {UPDATE_COUNT} --disable-validation"
LAST = "checkpoint_last.pt"


def assert_training_matches_reference(directory, *flags, precision="--fp32", tolerance=0.003):
    expected = run_command("train", *flags, "--fp32", REFERENCE, "--save-dir", directory / "reference")
    actual = run_command("train", *flags, precision, CUDA, "--save-dir", directory / "cuda")
    assert "the cuda back end" in actual.stdout
    assert len(actual.get_metrics("loss")) > 1
    for key in ("loss", "gnorm", "wpb"):
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=tolerance, rel=tolerance), key
    if precision == "--fp32":
        first, second = (load_weights(directory / name / LAST) for name in ("reference", "cuda"))
        assert max(float((first[name] - second[name]).abs().max()) for name in first) < 5e-4


@pytest.mark.parametrize(
    "flags",
    [
        f"{BILINGUAL} --clip-norm 0.5 --share-all-embeddings",
        f"{BILINGUAL} --encoder-normalize-before --decoder-normalize-before --activation-fn gelu --decoder-learned-pos"
        " --layernorm-embedding --checkpoint-activations --sentence-avg",
        f"{MULTILINGUAL} --lang-pairs de-en,en-fa --update-freq 2",
    ],
    ids=["clipped", "pre-norm", "pairs"],
)
def test_parent_training_matches_reference(data, tmp_path, flags):
    limit = "" if HAS_GPU or "--update-freq" not in flags else "--max-update 2"
    assert_training_matches_reference(
        tmp_path, data, flags.replace("--lang-pairs de-en,en-de,fa-en,en-fa", ""), EXACT, limit
    )


@pytest.mark.parametrize("precision", ["--fp16", "--bf16"] if HAS_GPU else ["--fp16"])
@pytest.mark.parametrize("kind", ["", "--lora-rank 4"], ids=["bottleneck", "lora"])
def test_adapter_training_matches_reference_in_half_precision(data, parent, tmp_path, kind, precision):
    flags = (
        data,
        f"--finetune --finetune-from-model {parent} --lr 0.003 --warmup-updates 0 --lang-pairs de-en,fa-en",
        kind,
        EXACT,
    )
    assert_training_matches_reference(tmp_path, *flags, precision=precision, tolerance=0.02)


def test_pretrained_parent_matches_reference(raw, cache_directory, tmp_path):
    model, (source, target) = (
        cache_directory("published-marian", partial(write_model, "marian", raw=raw)),
        CODES["marian"],
    )
    run_command(
        "preprocess",
        f"--pretrained {model} -s {source} -t {target} --trainpref {raw}/train.de-en --destdir {tmp_path}/bin",
    )
    flags = f"--finetune --finetune-from-model {model} --lora-rank 4 --lr 0.003 --warmup-updates 0"
    assert_training_matches_reference(tmp_path, tmp_path / "bin", flags, EXACT)


def test_t5_training_matches_reference(data, tmp_path):
    limit = "" if HAS_GPU else "--max-update 2"
    flags = "--arch t5 --gated-ffn --head-dim 16 --relative-bias-buckets 8 --relative-bias-distance 6"
    assert_training_matches_reference(tmp_path, data, BILINGUAL, flags, EXACT, limit)


def test_abnet_matches_reference(raw, tmp_path):
    for language in ("de", "en"):
        lines = read_lines(
            write_lines(tmp_path / f"train.{language}", read_lines(raw / f"train.de-en.{language}")[:60])
        )
        write_bert(tmp_path / language, language, lines, lowercase=False, width=16)
    berts = f"--bert-model-name {tmp_path}/de --decoder-bert-model-name {tmp_path}/en"
    test = write_lines(tmp_path / "test.de", read_lines(tmp_path / "train.de")[:SENTENCE_COUNT])
    run_command("preprocess", f"-s de -t en {berts} --trainpref {tmp_path}/train --destdir {tmp_path}/bin")
    flags = "--arch transformer_nat_ymask_bert_two_adapter_deep_small --adapter-dimension 16 --decoder-ffn-embed-dim 16"
    flags += " --decoder-attention-heads 1 --bert-dropout 0 --attention-dropout 0 --source-noise 0.1 --lr 0.003 --warmup-updates 0"
    assert_training_matches_reference(tmp_path, tmp_path / "bin", berts, flags, EXACT)
    search = f"--path {tmp_path}/cuda/{LAST} --input {test} --beam 2 --mask-pred-iter 2 --max-len-b 9"
    assert_same_hypotheses(run_command("interactive", search, CUDA), run_command("interactive", search, REFERENCE))


def test_resume_after_overflow_is_bit_identical(data, parent, tmp_path):
    """The resumed run takes eager passes where the other replays graphs."""
    rates = "--dropout 0.2 --attention-dropout 0.1 --activation-dropout 0.1"
    flags = f"{data} {BILINGUAL} {SMALL} {CUDA} {rates} --fp16 --fp16-init-scale 131072 --fp16-scale-window 1 --disable-validation"
    result = run_command("train", flags, f"--max-update {UPDATE_COUNT} --save-dir {tmp_path}/whole")
    assert "float16 overflow" in result.stdout
    for limit in (UPDATE_COUNT - 1, UPDATE_COUNT):
        run_command("train", flags, f"--max-update {limit} --save-dir {tmp_path}/resumed")
    assert_same_weights(tmp_path / "whole" / LAST, tmp_path / "resumed" / LAST)


def test_two_workers_equal_one_with_update_freq(data, tmp_path):
    """Both use the same GPU, which gloo allows."""
    flags = f"{data} {BILINGUAL} {EXACT.replace('--distributed-world-size 1', '')} --fp32"
    run_command("train", flags, REFERENCE, "--update-freq 2 --save-dir", tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
        job["MASTER_PORT"] = str(listener.getsockname()[1])
    command = [
        sys.executable,
        *split_arguments(
            "-m fairseq.cli train", flags, CUDA, "--distributed-backend gloo --save-dir", tmp_path / "two"
        ),
    ]
    start_worker = partial(subprocess.Popen, command, stderr=subprocess.PIPE, text=True)
    for worker in [start_worker(env=os.environ | job | {"RANK": str(rank)}) for rank in range(2)]:
        errors = worker.communicate(timeout=300)[1]
        assert worker.returncode == 0, errors
        assert "nanobind: leaked" not in errors
    first, second = (load_weights(tmp_path / name / LAST) for name in ("one", "two"))
    assert max(float((first[name] - second[name]).abs().max()) for name in first) < 5e-4


def test_validation_and_back_translation_match_reference(raw, parent, tmp_path):
    for name, path in {
        "monolingual.de": "train.de-en.de",
        "text.de": "valid.de-en.de",
        "text.en": "valid.de-en.en",
    }.items():
        write_lines(tmp_path / name, sorted(read_lines(raw / path), key=len)[:SENTENCE_COUNT])
    start = f"--pretrained {parent} --destdir {tmp_path}/bin --lang-pairs"
    run_command("preprocess", start, f"de-en --trainpref {tmp_path}/text --validpref {tmp_path}/text")
    run_command("preprocess", start, f"de-de --trainpref {tmp_path}/monolingual")
    flags = f"{tmp_path}/bin {SMALL} --finetune --finetune-from-model {parent} --lang-pairs de-en --backtranslate en-de"
    flags += f""" --fp32 --dropout 0 --lr 0.003 --warmup-updates 0 --max-epoch {5 if HAS_GPU else 1} --no-save --eval-bleu --eval-bleu-args '{{"beam": 1}}'"""
    actual, expected = run_command("train", flags, CUDA), run_command("train", flags, REFERENCE)
    for key in ("loss", "wpb", "valid_loss", "valid_bleu"):
        assert actual.get_metrics(key)
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=0.003), key


@pytest.mark.parametrize(
    "search",
    ["--beam 2 --nbest 2 --print-alignment --prefix-size 2", "--beam 2 --no-repeat-ngram-size 2 --max-len-b 5"],
    ids=["device", "host"],
)
def test_generate_matches_reference(data, adapted, search):
    flags = f"{data} -s de -t en --path {adapted} {search} --num-shards {20 // SENTENCE_COUNT}"
    assert_same_hypotheses(run_command("generate", flags, CUDA), run_command("generate", flags, REFERENCE))


def test_mixed_directions_match_reference(raw, adapted):
    lines = sorted(read_lines(raw / "test.en"), key=len)[:SENTENCE_COUNT]
    options = {"source_lang": "en", "target_lang": ["de", "fa"] * (SENTENCE_COUNT // 2), "beam": 2}
    expected = TransformerModel.from_pretrained(adapted, backend="reference", cpu=True).translate(lines, **options)
    with torch.inference_mode():  # as users' scripts often have it
        model = TransformerModel.from_pretrained(adapted, backend="cuda")
        assert model.translate(lines, **options) == expected
        if HAS_GPU:
            assert model.translate(lines, **options) == model.cpu().translate(lines, **options) == expected
            assert sum(map(str.__eq__, model.cuda().half().translate(lines, **options), expected)) >= 0.8 * len(lines)


def test_readme_commands_run_on_real_text(test_data, tmp_path):
    for pair, corpus in {"de-en": "iwslt14", "fa-en": "mizan"}.items():
        sides = [read_lines(test_data / f"data/{corpus}/train.{pair}.{language}") for language in pair.split("-")]
        rows = [row for row in dict(zip(*sides, strict=True)).items() if 20 < len(row[0]) < 40 and len(row[1]) < 40]
        for split, part in {"train": rows[:300], "valid": rows[300 : 300 + SENTENCE_COUNT]}.items():
            for language, lines in zip(pair.split("-"), zip(*part, strict=True), strict=True):
                write_lines(tmp_path / f"{split}.{pair}.{language}", lines)
    pairs, data = "--lang-pairs de-en,fa-en", tmp_path / "bin"
    run_command(
        "preprocess",
        f"{pairs} --trainpref {tmp_path}/train --validpref {tmp_path}/valid --vocab-size 500 --destdir {data}",
    )
    flags = f"{data} {pairs} --task multilingual_translation --arch multilingual_transformer_iwslt_de_en {SIZES} {OPTIMIZER}"
    flags += f" --share-decoders --share-decoder-input-output-embed --dropout 0.3 --weight-decay 0.0001 {SMALL} {CUDA}"
    flags += "" if HAS_GPU else " --fp32"
    run_command("train", flags, f"--max-update 2 --save-dir {tmp_path}/parent")
    run_command(
        "train",
        flags,
        f"--finetune --restore-file {tmp_path}/parent/checkpoint_best.pt --max-update 4 --save-dir {tmp_path}/adapted",
    )
    search = f"--path {tmp_path}/adapted/{LAST} -s de -t en --max-len-b 3 --input {tmp_path}/valid.de-en.de"
    translations = run_command("translate", search, CUDA).stdout.splitlines()
    assert len(translations) == SENTENCE_COUNT
    assert translations == run_command("translate", search, REFERENCE).stdout.splitlines()


def test_fallback_to_reference_logs_its_cause(monkeypatch, caplog):
    def fail(_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(dropout, "draw_gate", fail)
    monkeypatch.setattr(selection, "_probe_triton", selection._probe_triton.__wrapped__)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)
    for capability, head_dim, cause in [
        ((9, 0), 64, "C compiler. Please"),
        ((7, 5), 64, "has 7.5"),
        ((9, 0), 512, "512 wide"),
    ]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, capability=capability: capability)
        caplog.clear()
        with caplog.at_level("WARNING", "fairseq"):
            assert selection.create_backend(None, torch.device("cuda", 0), torch.float32, head_dim).name == "reference"
        assert [cause in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("flags", "cause"), [(f"--cpu {CUDA}", "needs a GPU"), (f"{REFERENCE} --int8", "--int8 does not go with --backend")]
)
def test_unusable_backend_is_rejected(monkeypatch, data, parent, flags, cause):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert cause in get_error_message("generate", data, "-s de -t en --path", parent, flags)
