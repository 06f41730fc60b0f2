"""Parameter sharing, language tokens and language codes in the multilingual tasks."""

import re
import shutil

import pytest
from helpers import MULTILINGUAL, PAIRS, SIZES, get_error_message, load_weights, run_command
from training_helpers import LAST_CHECKPOINT


def count_distinct_tensors(weights, name_pattern):
    return len({tensor.data_ptr() for name, tensor in weights.items() if re.search(name_pattern, name)})


@pytest.mark.parametrize(
    ("flags", "encoder_count", "decoder_count", "embedding_count"),
    [
        ("", 3, 3, 9),
        ("--share-encoder-embeddings --share-decoder-input-output-embed", 3, 3, 4),
        ("--share-decoder-embeddings", 3, 3, 7),
        ("--share-encoders", 1, 3, 7),
        ("--share-decoders --encoder-langtok tgt", 3, 1, 5),
        ("--share-all-embeddings", 3, 3, 1),
    ],
)
def test_sharing_flags_tie_parameters(data, tmp_path, flags, encoder_count, decoder_count, embedding_count):
    unshared_flags = MULTILINGUAL.partition("--share")[0]
    run_command("train", data, unshared_flags, flags, "--max-update 1 --disable-validation --save-dir", tmp_path)
    weights = load_weights(tmp_path / LAST_CHECKPOINT)
    assert count_distinct_tensors(weights, "encoder.layers.0.fc1.w") == encoder_count
    assert count_distinct_tensors(weights, "decoder.layers.0.fc1.w") == decoder_count
    assert count_distinct_tensors(weights, "embed_tokens|output_projection") == embedding_count


@pytest.mark.parametrize(
    "task_flags",
    [
        MULTILINGUAL.replace("--decoder-langtok", ""),
        f"--task translation_multi_simple_epoch --lang-pairs en-de,en-fa {SIZES}",
    ],
    ids=["multilingual_translation", "translation_multi_simple_epoch"],
)
def test_several_target_languages_require_a_language_token(data, task_flags):
    assert "add --decoder-langtok" in get_error_message("train", data, task_flags, "--no-save")


def test_model_without_language_tokens_supports_only_the_last_trained_target(data, tmp_path):
    flags = f"{data} --task translation_multi_simple_epoch {SIZES} --langs de,en,fa,xx --max-update 1"
    first_checkpoint = tmp_path / "first" / LAST_CHECKPOINT
    second_checkpoint = tmp_path / "second" / LAST_CHECKPOINT
    run_command("train", flags, "--lang-pairs en-de --save-dir", first_checkpoint.parent)
    run_command(
        "train",
        flags,
        f"--lang-pairs en-fa --finetune-from-model {first_checkpoint} --save-dir",
        second_checkpoint.parent,
    )
    for target in ("de", "xx"):
        assert "only into fa" in get_error_message("generate", data, f"-s en -t {target} --path", second_checkpoint)


def test_language_codes_may_contain_separators_or_equal_module_attributes(raw, tmp_path):
    # `to` is also a method of torch.nn.Module.
    for original_code, code in {"de": "to", "fa": "pt-BR", "en": "deu_Latn"}.items():
        shutil.copy(raw / f"test.{original_code}", tmp_path / f"all.{code}")
    pairs = "to-pt-BR,pt-BR-deu_Latn"
    run_command(
        "preprocess",
        f"--lang-pairs {pairs} --trainpref {tmp_path}/all --validpref {tmp_path}/all --destdir {tmp_path}/bin",
    )
    flags = f"{tmp_path}/bin {MULTILINGUAL.replace(PAIRS, pairs)} --max-update 2"
    run_command("train", flags, "--save-dir", tmp_path / "parent")
    run_command(
        "train",
        flags,
        f"--finetune --finetune-from-model {tmp_path}/parent/{LAST_CHECKPOINT} --save-dir {tmp_path}/out",
    )

    checkpoint = tmp_path / "out" / LAST_CHECKPOINT
    result = run_command("translate", f"--path {checkpoint} -s to -t deu_Latn --max-len-b 3 --input {tmp_path}/all.to")
    assert result.stdout.count("\n") == 20
    assert any(".adapters.to." in name for name in load_weights(checkpoint))
