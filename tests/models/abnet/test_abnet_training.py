"""Training AB-Net, and architectures that combine its components with a standard Transformer's."""

import pytest
import sacrebleu
import torch
from abnet_support import ABNET_FLAGS, LAST_CHECKPOINT, TRAINING_FLAGS, get_bert_flags, train_with_berts
from helpers import (
    SIZES,
    assert_same_weights,
    get_error_message,
    get_installed_command,
    load_weights,
    read_lines,
    run_command,
    run_process,
)

DECODER_SIZES = "--decoder-layers 1 --decoder-embed-dim 32 --decoder-ffn-embed-dim 64 --decoder-attention-heads 2"


def test_training_is_reproducible_across_resume_batching_and_workers(berts, tmp_path):
    flags = f"{ABNET_FLAGS} --source-noise 0.1 --label-smoothing 0.1 --batch-size 8 --update-freq 2"
    uninterrupted = train_with_berts(berts, flags, f"--save-dir {tmp_path}/uninterrupted --max-update 5")
    checkpoint = tmp_path / "uninterrupted" / LAST_CHECKPOINT
    for max_update in (3, 5):
        train_with_berts(berts, flags, f"--save-dir {tmp_path}/resumed --max-update {max_update}")
    assert_same_weights(checkpoint, tmp_path / "resumed" / LAST_CHECKPOINT)

    final_loss = uninterrupted.get_metrics("valid_loss")[-1]
    for validation_flags in ("--batch-size 1", "--seed 5"):
        validation = run_command("validate", berts / "bin", "--log-format json --path", checkpoint, validation_flags)
        assert validation.get_metrics("valid_loss") == pytest.approx([final_loss], abs=0.002)

    distributed_flags = f"--save-dir {tmp_path}/distributed --max-update 5 --update-freq 1 --distributed-world-size 2"
    command = get_installed_command(
        "train", berts / "bin", TRAINING_FLAGS, get_bert_flags(berts), flags, distributed_flags
    )
    distributed = run_process(command)
    for key in ("train_loss", "valid_loss"):
        assert distributed.get_metrics(key) == pytest.approx(uninterrupted.get_metrics(key), abs=0.005)


@pytest.mark.parametrize(
    ("flags", "trained_components"),
    [
        ("", set()),
        ("--finetune-embeddings", {"embed"}),
        ("--finetune-whole-encoder", {"embed", "layers", "head"}),
        ("--train-from-scratch", {"embed", "layers", "head"}),
    ],
)
def test_flags_select_trained_bert_parameters(berts, abnet, tmp_path, flags, trained_components):
    common_flags = "--max-update 3 --disable-validation --enc-top-layer-adapter 1 --dec-top-layer-adapter 1"
    train_with_berts(berts, ABNET_FLAGS, flags, common_flags, "--save-dir", tmp_path)
    frozen_weights = load_weights(abnet)
    weights = load_weights(tmp_path / LAST_CHECKPOINT)
    adapted_layers = {name.partition(".adapters.")[0] for name in weights if ".adapters." in name}
    assert adapted_layers == {"encoder.layers.1", "decoder.layers.1"}

    for prefix in ("encoder.embed", "encoder.layers", "decoder.embed", "decoder.layers", "decoder.head"):
        base_names = [name for name in weights if name.startswith(prefix) and ".adapters." not in name]
        has_changed = any(not torch.equal(frozen_weights[name], weights[name]) for name in base_names)
        component = prefix.partition(".")[2]
        assert has_changed == (component in trained_components), prefix


@pytest.mark.parametrize(
    ("architecture_flags", "uses_word_pieces"),
    [
        ("--arch bert_encoder_transformer --adapter-dimension 16", True),
        ("--arch mask_predict_transformer", True),
        ("--arch mask_predict_transformer --share-all-embeddings", False),
        ("--arch transformer", True),
    ],
)
def test_encoder_and_decoder_combination_fits_training_set(berts, tmp_path, architecture_flags, uses_word_pieces):
    if uses_word_pieces:
        data_bin = berts / "bin"
    else:
        data_bin = tmp_path / "bin"
        prefixes = f"--trainpref {berts}/train --testpref {berts}/train"
        run_command("preprocess", "--lang-pairs de-en --vocab-size 400", prefixes, "--destdir", data_bin)
    model_flags = f"{get_bert_flags(berts)} {DECODER_SIZES}" if "bert" in architecture_flags else SIZES
    run_flags = f"--dropout 0 --max-update 350 --disable-validation --save-interval 1000 --save-dir {tmp_path}"
    run_command("train", data_bin, TRAINING_FLAGS, model_flags, architecture_flags, run_flags)
    hypotheses = run_command("generate", data_bin, "--path", tmp_path / LAST_CHECKPOINT).get_texts()
    assert sacrebleu.corpus_bleu(hypotheses, [read_lines(berts / "train.en")], lowercase=True).score > 60


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--criterion cross_entropy", "does not go with --arch"),
        ("--bert-model-name {berts}/en", "not the vocabulary of"),
        ("--bert-model-name {berts}/bin", "config.json"),
        ("--max-source-positions 1024", "has 96 positions"),
        ("--dec-top-layer-adapter 2", "nothing would read the source"),
        ("--encoder-layers 1", "--encoder-layers is 1, but its BERT has 2"),
        ("--encoder-layers 2 --decoder-embed-dim 32", "error: --decoder-embed-dim is 32, but its BERT has 64"),
        ("--encoder-normalize-before", "--encoder-normalize-before has no effect"),
        ("--adapter-latent-size 8", "--adapter-latent-size has no effect"),
        ("--arch bert_encoder_transformer --dec-top-layer-adapter 1", "--dec-top-layer-adapter has no effect"),
        ("--task multilingual_translation --lang-pairs de-en", "does not go with"),
        ("--arch transformer --source-noise 0.1", "--source-noise goes only with"),
        ("--arch transformer --finetune-embeddings", "--finetune-embeddings is for a model with BERTs"),
    ],
)
def test_invalid_training_flags_are_rejected(berts, flags, expected_message):
    model_flags = SIZES if "--arch transformer" in flags else f"{get_bert_flags(berts)} {ABNET_FLAGS}"
    valid_flags = f"{berts}/bin {TRAINING_FLAGS} {model_flags} --no-save --max-update 1"
    assert expected_message in get_error_message("train", valid_flags, flags.format(berts=berts))
