"""The command lines of upstream's translation, mBART and NLLB examples."""

import argparse
import re

import numpy as np
import pytest
import torch
from helpers import (
    SIZES,
    assert_same_hypotheses,
    get_error_message,
    load_checkpoint,
    read_lines,
    run_command,
    write_lines,
)
from inference_helpers import parse_flags

from fairseq.tasks import splits

MBART_TASK_FLAGS = "--task translation_from_pretrained_bart --langs fr,de,en -s de -t en"


@pytest.fixture
def examples_directory(upstream_directory):
    return upstream_directory / "lib/python3.10/site-packages/fairseq/examples"


def join_continuation_lines(shell_text):
    return re.sub(r"\\\s*\n", " ", shell_text)


def test_translation_example_command_lines_parse(examples_directory):
    paths = [examples_directory / name / "README.md" for name in ("translation", "scaling_nmt", "multilingual")]
    paths += examples_directory.glob("multilingual/*.sh")
    text = join_continuation_lines("\n".join(path.read_text() for path in paths))
    text = text.replace("$lang_pairs", "de-en")
    text = re.sub(r"\$\{?(SRC|source_lang|target_lang)\}?", "de", text)
    command_lines = re.findall(r"^[^#\n`]*?fairseq-(\w+) +(-[^|>\n]*|[^ \n]+ +-[^|>\n]*)", text, re.MULTILINE)
    transformer_command_lines = [(command, flags) for command, flags in command_lines if "fconv" not in flags]
    assert len(transformer_command_lines) >= 20
    for command, flags in transformer_command_lines:
        assert parse_flags(command, flags)


def test_mbart_example_command_lines_parse(examples_directory):
    text = join_continuation_lines((examples_directory / "mbart/README.md").read_text())
    text = re.sub(r"\$\{?\w+\}?", "de", text)  # substitute the shell variables
    command_lines = re.findall(r"^fairseq-(\w+) ([^>\n]*)", text, re.MULTILINE)
    assert [command for command, _ in command_lines] == ["preprocess", "train", "generate"]
    for command, flags in command_lines:
        assert parse_flags(command, flags)


def write_mbart_release(checkpoint_path, release_directory):
    """Convert a checkpoint to the layout and metadata of the released mBART model."""
    checkpoint = load_checkpoint(checkpoint_path)
    del checkpoint["fairseq_adapters"], checkpoint["cfg"]
    checkpoint["args"] = argparse.Namespace(**vars(checkpoint["args"]) | {"task": "multilingual_denoising"})
    release_directory.mkdir()
    torch.save(checkpoint, release_directory / "model.pt")


def test_mbart_finetuning_and_generation_match_upstream(upstream, golden, tmp_path):
    train_flags = f"""{golden}/data-bin {MBART_TASK_FLAGS} --arch mbart_large --activation-fn relu {SIZES}
        --encoder-normalize-before --decoder-normalize-before --optimizer adam --lr 0.01 --dropout 0 --max-tokens 600
        --log-format json --log-interval 1 --num-workers 0 --no-epoch-checkpoints --disable-validation"""
    initial_path = tmp_path / "initial/checkpoint_last.pt"
    run_command("train", train_flags, "--fp32 --max-update 60 --save-dir", initial_path.parent)
    write_mbart_release(initial_path, tmp_path / "mbart.cc25")

    train_flags += " --reset-optimizer --reset-meters --reset-dataloader --reset-lr-scheduler --max-update 3"
    actual = run_command(
        "train", train_flags, f"--restore-file {tmp_path}/mbart.cc25 --fp32 --save-dir {tmp_path}/actual"
    )
    expected = upstream("train", train_flags, f"--restore-file {initial_path} --save-dir {tmp_path}/expected")
    for key in ("loss", "gnorm", "wpb"):
        assert len(actual.get_metrics(key)) == 3, key
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=0.003), key

    generate_flags = f"""{golden}/data-bin {MBART_TASK_FLAGS} --path {tmp_path}/expected/checkpoint_last.pt --beam 2
        --max-len-b 14 --prefix-size 8 --sacrebleu --bpe sentencepiece --sentencepiece-model {golden}/text/spm.model
        --num-workers 0"""
    actual = run_command("generate", generate_flags)
    expected = upstream("generate", generate_flags)
    assert min(len(text.split()) for text in actual.get_texts("H")) < 14, "no hypothesis ends before --max-len-b"
    assert_same_hypotheses(actual, expected)


def test_mbart_task_requires_langs(golden):
    flags = f"{golden}/data-bin -s de -t en --task translation_from_pretrained_bart"
    assert "needs --langs" in get_error_message("train", flags)


def write_nllb_data_bin(golden, data_bin):
    """Write a data-bin without a manifest, in which the split train_mining is a copy of train."""
    path_flags = f"--trainpref {golden}/text/train --testpref {golden}/text/test --srcdict {golden}/text/dict.txt"
    run_command("preprocess", "-s de -t en --joined-dictionary", path_flags, "--destdir", data_bin)
    (data_bin / "manifest.json").unlink()
    for path in list(data_bin.glob("train.*")):
        path.with_name(path.name.replace("train", "train_mining")).write_bytes(path.read_bytes())


def record_bitexts(monkeypatch):
    """Return a list that receives every parallel corpus that a task loads."""
    bitexts = []
    bitext_class = splits.Bitext

    def create_bitext(*args):
        bitext = bitext_class(*args)
        bitexts.append(bitext)
        return bitext

    monkeypatch.setattr(splits, "Bitext", create_bitext)
    return bitexts


def get_first_source_tokens(bitext):
    """Return the encoder input of the first sentence, including its language token and tags."""
    return bitext.framing.frame_source(bitext.source.take(np.arange(1))).tokens.tolist()


def test_nllb_data_source_tags_and_multiple_train_subsets(golden, monkeypatch, tmp_path):
    data_bin = tmp_path / "bin"
    write_nllb_data_bin(golden, data_bin)
    dictionary_path = golden / "text/dict.txt"
    langs_path = write_lines(tmp_path / "langs.txt", ["de,en,fr"])
    task_flags = f"""{data_bin} --task translation_multi_simple_epoch --lang-pairs de-en --encoder-langtok src
        --decoder-langtok --add-data-source-prefix-tags --enable-m2m-validation --fixed-dictionary {dictionary_path}
        --langs {langs_path}"""
    train_flags = f"""{task_flags} {SIZES} --share-all-embeddings --use-local-shard-size --replication-count 1 --fp32
        --max-update 1 --sampling-method temperature --sampling-temperature 1 --disable-validation --save-dir {tmp_path}"""
    assert "no such split" in get_error_message("train", train_flags, "--train-subset train,train_minig")

    bitexts = record_bitexts(monkeypatch)
    run_command("train", train_flags, "--train-subset train,train_mining")
    checkpoint = load_checkpoint(tmp_path / "checkpoint_last.pt")
    dictionaries = checkpoint.pop("fairseq_adapters")["dictionaries"]
    symbols = next(iter(dictionaries.values())).split("\n")
    base_vocab_size = 4 + len(read_lines(dictionary_path))  # four special symbols precede the file's entries
    assert symbols[base_vocab_size:] == "__de__ __en__ __fr__ <MINED_DATA> <MMT_BT_DATA> <SMT_BT_DATA>".split()
    primary_tokens, mined_tokens = map(get_first_source_tokens, bitexts)
    assert mined_tokens == [symbols.index("__de__"), symbols.index("<MINED_DATA>"), *primary_tokens[1:]]

    torch.save(checkpoint, tmp_path / "nllb.pt")  # without this package's metadata, like the released NLLB
    generate_flags = f"--path {tmp_path}/nllb.pt -s de -t en --max-len-b 3 --remove-bpe sentencepiece"
    result = run_command("generate", task_flags, generate_flags)
    assert len(result.get_texts()) == 64
    assert "rows have none" not in result.stderr
