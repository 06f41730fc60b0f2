"""A model trained here gives our token ids and our greedy output in transformers and CTranslate2."""

import io
import json
import random
from itertools import chain

import pytest
import sentencepiece
from helpers import BILINGUAL, OPTIMIZER, SIZES, get_error_message, read_lines, run_command, write_lines
from library_helpers import (
    assert_same_translations,
    load_tokenizer,
    read_sources,
    translate_greedily,
    translate_with_export,
)
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from fairseq.hub import TransformerModel

PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
LEARNED_POSITIONS = "--encoder-learned-pos --decoder-learned-pos"
SIMPLE_EPOCH = "--task translation_multi_simple_epoch --lang-pairs de-en --encoder-langtok src --decoder-langtok"
MBART_TASK = "--task translation_from_pretrained_bart --langs de,en"


def train_model(data_bin, directory, flags):
    run_command(
        "train",
        data_bin,
        BILINGUAL,
        "--max-update 30 --warmup-updates 2 --max-tokens 200 --disable-validation --save-dir",
        directory,
        flags,
    )
    return directory / "checkpoint_last.pt"


def assert_exports_match(checkpoint, flags, sources, directory, formats=("transformers", "ctranslate2")):
    expected = translate_greedily(sources, directory, "--path", checkpoint, flags)
    for format_name in formats:
        run_command("adapters", f"export {checkpoint} {flags} --format {format_name} -o {directory}/{format_name}")
        assert_same_translations(translate_with_export(format_name, directory / format_name, sources), expected)


def read_model_type(directory):
    return json.loads((directory / "transformers/config.json").read_bytes())["model_type"]


@pytest.mark.parametrize(
    ("flags", "expected_model_type"),
    [
        ("--share-decoder-input-output-embed", "fsmt"),
        (f"{LEARNED_POSITIONS} --share-all-embeddings --activation-fn gelu_fast --no-scale-embedding", "fsmt"),
        (f"{PRE_NORM} {SIMPLE_EPOCH} --share-all-embeddings", "m2m_100"),
        (f"{PRE_NORM} --decoder-attention-heads 1 --activation-fn tanh", "m2m_100"),
        (f"{PRE_NORM} --encoder-learned-pos --activation-fn swish", "blenderbot"),
        ("--layernorm-embedding --max-source-positions 100", "bart"),
        (f"{PRE_NORM} {LEARNED_POSITIONS} {MBART_TASK} --layernorm-embedding --share-all-embeddings", "mbart"),
        ("--arch t5 --gated-ffn --activation-fn gelu", "t5"),
    ],
)
def test_architecture_is_exported_exactly(raw, data, tmp_path, flags, expected_model_type):
    assert_exports_match(train_model(data, tmp_path, flags), "", read_sources(raw), tmp_path)
    assert read_model_type(tmp_path) == expected_model_type


@pytest.mark.parametrize(
    "flags", ["--decoder-embed-dim 16", "--encoder-normalize-before", f"{PRE_NORM} --no-decoder-final-norm"]
)
def test_architecture_that_transformers_lacks_goes_to_ctranslate2(raw, data, tmp_path, flags):
    checkpoint = train_model(data, tmp_path, flags)
    message = get_error_message("adapters", f"export {checkpoint} --format transformers -o {tmp_path}/transformers")
    assert "use --format ctranslate2" in message
    assert_exports_match(checkpoint, "", read_sources(raw), tmp_path, ["ctranslate2"])


def learn_subword_model(name, lines, path):
    """Write a subword model to `path`. Return its preprocessing flags, and a function that segments a line with it."""
    if name == "subword_nmt":
        with path.open("w", encoding="utf-8") as stream:
            learn_bpe(map(str.lower, lines), stream, 100)
        bpe = BPE(io.StringIO(path.read_text(encoding="utf-8")))
        return f"--bpe-codes {path} --lowercase", lambda line: bpe.segment(line.lower())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=200, hard_vocab_limit=False, minloglevel=2
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return f"--sentencepiece-model {path}", lambda line: " ".join(processor.encode(line, out_type=str))


@pytest.mark.parametrize(
    ("name", "flags", "expected_model_type"), [("subword_nmt", "", "fsmt"), ("unigram", PRE_NORM, "blenderbot")]
)
def test_separate_dictionaries_share_one_tokenizer(raw, tmp_path, name, flags, expected_model_type):
    lines_by_language = {language: read_lines(raw / f"train.de-en.{language}") for language in ("de", "en")}
    subword_flags, segment = learn_subword_model(name, [*chain(*lines_by_language.values())], tmp_path / "subwords")
    for language, lines in lines_by_language.items():
        write_lines(tmp_path / f"train.{language}", map(segment, lines))
    run_command("preprocess", f"-s de -t en --trainpref {tmp_path}/train --destdir {tmp_path}/bin", subword_flags)
    sources = [*read_sources(raw), read_lines(raw / "test.en")[0]]  # English has subwords that German lacks
    assert_exports_match(train_model(tmp_path / "bin", tmp_path, flags), "", sources, tmp_path)
    assert read_model_type(tmp_path) == expected_model_type


def test_lora_on_multilingual_parent_is_exported_for_one_direction(raw, data, parent, tmp_path):
    flags = f"--finetune --finetune-from-model {parent} --lora-rank 2 --max-update 8 --disable-validation"
    run_command("train", data, OPTIMIZER, flags, "--save-dir", tmp_path)
    checkpoint, direction = tmp_path / "checkpoint_last.pt", "-s de -t fa"
    command = f"export {checkpoint} -o {tmp_path}/peft --format peft"
    assert "choose among de-en" in get_error_message("adapters", command)
    assert "name it with --base-model" in get_error_message("adapters", command, direction)
    assert_exports_match(checkpoint, direction, read_sources(raw), tmp_path)

    run_command("adapters", f"export {parent} {direction} --format transformers -o {tmp_path}/base")
    run_command("adapters", command, direction, f"--base-model {tmp_path}/base")
    expected = translate_greedily(read_sources(raw), tmp_path, "--path", checkpoint, direction)
    assert_same_translations(translate_with_export("peft", tmp_path / "peft", read_sources(raw)), expected)
    imported = translate_greedily(read_sources(raw), tmp_path, f"--path {parent} --adapters {tmp_path}/peft", direction)
    assert_same_translations(imported, expected)


@pytest.mark.parametrize(("source", "target"), [("de", "en"), ("fa", "en")])
def test_tokenizer_gives_our_ids_for_random_text(raw, parent, tmp_path, source, target):
    run_command("adapters", f"export {parent} -s {source} -t {target} --format transformers -o {tmp_path}")
    tokenizer = load_tokenizer(tmp_path)
    model = TransformerModel.from_pretrained(parent, source_lang=source, target_lang=target)
    words = " ".join(read_lines(raw / f"test.{source}")).split()
    fragments = [*words, *" " * len(words), *"\t\xa0\u200c\ufeff\u064a\ufefb\u0308ﬁ½€\u4e2d\U0001f600.,aaeenn"]
    rng = random.Random(0)
    for _ in range(200):
        line = "".join(rng.choices(fragments, k=rng.randint(1, 20)))
        assert tokenizer.encode(line) == model.encode(line).tolist(), line


def test_mask_predict_model_is_rejected(data, tmp_path):
    flags = f"-s de -t en --arch mask_predict_transformer {SIZES} --max-update 1 --disable-validation"
    run_command("train", data, flags, "--save-dir", tmp_path)
    message = get_error_message("adapters", f"export {tmp_path} --format ctranslate2 -o {tmp_path}/output")
    assert "cannot express --arch mask_predict_transformer" in message
