"""Adding a language to a trained model with --new-langs and --finetune."""

from functools import partial

import pytest
from adapter_helpers import (
    FINETUNE_ANY_PARENT,
    SHORT_SEARCH,
    create_mixed_inputs,
    export_checkpoint,
    run_generate,
    train_adapters,
    translate_as_batch,
    translate_individually,
)
from helpers import (
    MULTILINGUAL,
    OPTIMIZER,
    PAIRS,
    SIZES,
    assert_same_hypotheses,
    assert_same_weights,
    get_error_message,
    load_weights,
    read_lines,
    run_command,
    write_lines,
)
from training_helpers import LAST_CHECKPOINT, find_changed_weights

from fairseq.models.transformer import TransformerModel

SIMPLE_EPOCH = f"--task translation_multi_simple_epoch --lang-pairs {PAIRS} {SIZES} {OPTIMIZER}"
PARENT_FLAGS = {
    "target token in encoder": f"{SIMPLE_EPOCH} --encoder-langtok tgt --decoder-langtok",
    "source token in encoder": f"{SIMPLE_EPOCH} --encoder-langtok src --decoder-langtok --share-all-embeddings",
    "family adapters": f"{SIMPLE_EPOCH} --decoder-langtok",
    "separate encoders": MULTILINGUAL.replace("--share-encoders", ""),
}


@pytest.fixture(params=["language adapters", *PARENT_FLAGS])
def base_checkpoint(request, data, adapted, tmp_path):
    """A model of de, en and fa."""
    if request.param == "language adapters":
        return adapted
    flags = f"--dropout 0 --max-update 100 --no-epoch-checkpoints --save-dir {tmp_path}/base"
    run_command("train", data, PARENT_FLAGS[request.param], flags)
    checkpoint = tmp_path / "base" / LAST_CHECKPOINT
    if request.param == "family adapters":
        return train_adapters(data, checkpoint, tmp_path / "families", "--adapter-families germanic=de,en iranian=fa")
    return checkpoint


def test_new_language_is_learned_without_changing_existing_directions(raw, data, base_checkpoint, prefixes, tmp_path):
    french_data = tmp_path / "bin"
    run_preprocess = partial(run_command, "preprocess", f"--pretrained {base_checkpoint} --destdir {french_data}")
    run_preprocess("--new-langs fr --vocab-size 400 --lang-pairs fr-en,en-fr", prefixes)
    run_preprocess(f"--lang-pairs fr-de,de-fr,de-en --testpref {raw}/test")
    assert len(read_lines(french_data / "dict.fr.txt")) <= 400
    assert len(read_lines(french_data / "dict.en.txt")) > 400

    train_flags = (
        f"{french_data} {FINETUNE_ANY_PARENT} --lang-pairs fr-en,en-fr --finetune-from-model {base_checkpoint}"
    )
    losses = run_command("train", train_flags, f"--max-update 80 --save-dir {tmp_path}/run").get_metrics("valid_loss")
    assert losses[-1] < losses[0] - 0.25

    # Existing weights and directions are unchanged.
    checkpoint = tmp_path / "run" / LAST_CHECKPOINT
    assert find_changed_weights(load_weights(base_checkpoint), load_weights(checkpoint)) == []
    for pair in ("de-en", "en-fa"):
        expected = run_generate(data, base_checkpoint, pair)
        assert_same_hypotheses(run_generate(data, checkpoint, pair), expected, tolerance=0)

    # The exported file adds the language to the base checkpoint.
    adapter_file = export_checkpoint(checkpoint, tmp_path / "fr.safetensors", "--lang fr")
    for source, target in (("fr", "de"), ("de", "fr")):
        expected = run_generate(french_data, checkpoint, f"{source}-{target}")
        flags = f"{SHORT_SEARCH} --lang-pairs {source}-{target} --path {base_checkpoint} --adapters {adapter_file}"
        actual = run_command("translate", flags, "--input", raw / f"test.{source}")
        assert actual.stdout.splitlines() == expected.get_texts()
        parent_model = TransformerModel.from_pretrained(base_checkpoint, adapter_dir=tmp_path, beam=2, max_len_b=20)
        lines = read_lines(raw / f"test.{source}")
        assert (
            parent_model.translate(lines, adapter="fr", source_lang=source, target_lang=target) == expected.get_texts()
        )

    # Resuming reproduces the weights.
    for max_update in (3, 6):
        run_command("train", train_flags, f"--max-update {max_update} --save-dir {tmp_path}/resumed")
    run_command("train", train_flags, f"--max-update 6 --save-dir {tmp_path}/uninterrupted")
    early_checkpoint = tmp_path / "uninterrupted" / LAST_CHECKPOINT
    assert_same_weights(tmp_path / "resumed" / LAST_CHECKPOINT, early_checkpoint)

    # Training also improves a zero-shot direction.
    flags = f"{french_data} --eval-lang-pairs de-fr --valid-subset test --log-format json --path"
    early_loss = run_command("validate", flags, early_checkpoint).get_metrics("test_loss")[0]
    final_loss = run_command("validate", flags, checkpoint).get_metrics("test_loss")[0]
    assert final_loss < early_loss - 1

    # A batch can mix new and existing languages.
    model = TransformerModel.from_pretrained(checkpoint, beam=2, max_len_b=20)
    inputs = create_mixed_inputs(raw, [("de", "fr"), ("fr", "de"), ("de", "en"), ("fr", "en"), ("en", "fr")])
    expected_texts = translate_individually(model, inputs)
    assert translate_as_batch(model, inputs) == expected_texts


def test_new_language_on_a_subword_nmt_parent_is_detokenized(raw, tmp_path):
    from subword_nmt.apply_bpe import BPE
    from subword_nmt.learn_bpe import learn_bpe

    codes_path = tmp_path / "codes"
    with codes_path.open("w", encoding="utf-8") as codes:
        learn_bpe(read_lines(raw / "train.de-en.de") + read_lines(raw / "train.de-en.en"), codes, 150)
    with codes_path.open(encoding="utf-8") as codes:
        bpe = BPE(codes)
    for language in ("de", "en"):
        write_lines(tmp_path / f"train.{language}", map(bpe.segment, read_lines(raw / f"train.de-en.{language}")))
    parent_data = tmp_path / "parent-bin"
    run_command(
        "preprocess", f"-s de -t en --trainpref {tmp_path}/train --bpe-codes {codes_path} --destdir {parent_data}"
    )
    run_command(
        "train", parent_data, SIZES, OPTIMIZER, f"--max-update 2 --disable-validation --save-dir {tmp_path}/parent"
    )
    parent = tmp_path / "parent" / LAST_CHECKPOINT

    flags = f"--pretrained {parent} --new-langs fr --vocab-size 300 -s de -t fr --trainpref {raw}/test"
    run_command("preprocess", flags, "--destdir", tmp_path / "bin")
    flags = "-s de -t fr --disable-validation --max-update 40"
    checkpoint = train_adapters(tmp_path / "bin", parent, tmp_path / "run", flags)
    output = run_command("translate", "-t fr --path", checkpoint, "--input", raw / "test.de").stdout
    assert "@@" not in output
    assert " la " in output


def test_languages_are_added_sequentially_to_a_parent_without_language_tokens(raw, prefixes, tmp_path):
    run_command("preprocess", f"--lang-pairs de-en,en-de --vocab-size 400 {prefixes} --destdir {tmp_path}/bin")
    run_command(
        "train", f"{tmp_path}/bin {SIMPLE_EPOCH} --lang-pairs de-en,en-de --max-update 2 --save-dir {tmp_path}/parent"
    )
    checkpoint = tmp_path / "parent" / LAST_CHECKPOINT
    run_translate = partial(run_command, "translate", SHORT_SEARCH, "-s en -t de --input", raw / "test.en", "--path")
    expected = run_translate(checkpoint).stdout

    train_flags = f"{FINETUNE_ANY_PARENT} --max-update 2 --finetune-from-model"
    flags = f"--decoder-adapter-layers none --save-dir {tmp_path}/rejected"
    message = get_error_message("train", tmp_path / "bin", train_flags, checkpoint, flags)
    assert "nothing would tell the target" in message

    # The first data-bin also has a dictionary for fa, which differs from the one that fa is trained with.
    for language, preprocess_flags in (
        ("fr", "--new-langs fr,fa --vocab-size 400 --lang-pairs en-fr,en-fa"),
        ("fa", "--new-langs fa --vocab-size 380 --lang-pairs en-fa"),
    ):
        data_bin = tmp_path / f"bin-{language}"
        run_command("preprocess", "--pretrained", checkpoint, preprocess_flags, prefixes, "--destdir", data_bin)
        run_command(
            "train", data_bin, train_flags, checkpoint, f"--lang-pairs en-{language} --save-dir {tmp_path}/{language}"
        )
        checkpoint = tmp_path / language / LAST_CHECKPOINT
        assert run_translate(checkpoint).stdout == expected
    assert "unseen directions: de-fa, de-fr" in run_command("adapters", "info", checkpoint).stdout


def test_invalid_new_language_flags_are_rejected(parent, prefixes, tmp_path):
    flags = f"--pretrained {parent} --destdir {tmp_path}/bin {prefixes} --lang-pairs fr-en,de-en"
    message = get_error_message("preprocess", flags)
    assert "only from de, en, fa. To add a language that it lacks, use fairseq-preprocess --new-langs fr" in message
    assert "de is known to the model" in get_error_message("preprocess", flags, "--new-langs fr,de")
    assert "--lowercase does not go with --pretrained" in get_error_message("preprocess", flags, "--lowercase")
    assert not (tmp_path / "bin").exists()

    run_command("preprocess", flags, "--new-langs fr --vocab-size 400")
    flags = f"{tmp_path}/bin {OPTIMIZER} --finetune-from-model {parent} --save-dir {tmp_path}/run --max-update 1"
    assert "adding fr needs --finetune" in get_error_message("train", flags, "--lang-pairs fr-en")
    message = get_error_message("train", flags, "--finetune --lang-pairs fr-en,de-en")
    assert "cannot train other adapters: remove de-en" in message
