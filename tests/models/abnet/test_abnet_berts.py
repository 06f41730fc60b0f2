"""AB-Net's BERTs: parity with transformers, loading from the hub, and invalid model files."""

import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import torch
from abnet_support import (
    ABNET_FLAGS,
    LAST_CHECKPOINT,
    PAIR,
    TRAINING_FLAGS,
    compute_logits,
    get_bert_flags,
    load_network,
    load_validation_ids,
)
from helpers import (
    CPU,
    assert_same_hypotheses,
    get_error_message,
    load_checkpoint,
    load_weights,
    read_lines,
    run_command,
)
from tiny_berts import write_bert

from fairseq.data.data_bin import DataBin
from fairseq.models.batch import PackedTokens


def split_into_single_sentence_batches(token_ids):
    return [torch.from_numpy(sentence)[None] for sentence in token_ids.to_arrays()]


def test_token_ids_match_transformers_tokenizer(berts):
    from transformers import AutoTokenizer

    for language in PAIR.languages:
        tokenizer = AutoTokenizer.from_pretrained(berts / language)
        ids_with_cls = tokenizer(read_lines(berts / f"valid.{language}")).input_ids
        actual = [sentence.tolist() for sentence in load_validation_ids(berts, language).to_arrays()]
        assert actual == [ids[1:] for ids in ids_with_cls]


def test_detokenization_restores_punctuation(berts):
    pipeline = DataBin.open(berts / "bin").pipeline
    line = "a man's t-shirt, at 3.5 or 1,000 [sep] isn't red."
    (subwords,) = pipeline.encode([line.upper()], "en")
    assert pipeline.detokenize(pipeline.join_subwords(subwords), "en") == line


@torch.no_grad()
def test_trained_stacks_without_adapters_match_transformers(berts, abnet):
    """This also shows that training leaves the BERT weights unchanged."""
    from transformers import BertForMaskedLM

    model = load_network(abnet)
    for layer in (*model.encoder.layers, *model.decoder.layers):
        layer.adapters.clear()

    source_bert = BertForMaskedLM.from_pretrained(berts / "de")
    source_ids = load_validation_ids(berts, "de")
    actual_states = model.encoder(PackedTokens.from_ragged(source_ids, CPU), lang_pair=PAIR)
    expected_states = [source_bert.bert(batch)[0][0] for batch in split_into_single_sentence_batches(source_ids)]
    assert (actual_states - torch.cat(expected_states)).abs().max() < 1e-4

    target_bert = BertForMaskedLM.from_pretrained(berts / "en")
    target_ids = load_validation_ids(berts, "en")
    actual_logits = compute_logits(model, model.decoder(PackedTokens.from_ragged(target_ids, CPU), [], lang_pair=PAIR))
    expected_logits = [target_bert(batch).logits[0] for batch in split_into_single_sentence_batches(target_ids)]
    assert (actual_logits - torch.cat(expected_logits)).abs().max() < 1e-4


def test_checkpoint_references_hub_berts_instead_of_storing_them(monkeypatch, berts, tmp_path):
    for language in PAIR.languages:
        shutil.copytree(berts / language, tmp_path / f"owner/{language}/commit")

    def download_file(repository, file_name, revision):
        assert revision in ("main", "commit")
        path = tmp_path / repository / "commit" / file_name
        if not path.parent.exists():
            raise FileNotFoundError("offline")
        if not path.exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(file_name, response=Mock())
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    training_flags = berts / "bin", TRAINING_FLAGS, ABNET_FLAGS, "--disable-validation --finetune-embeddings"
    hub_bert_flags = "--bert-model-name owner/de --decoder-bert-model-name owner/en"
    local_bert_flags = get_bert_flags(berts)
    for max_update in (2, 4):
        run_command("train", *training_flags, hub_bert_flags, f"--max-update {max_update} --save-dir {tmp_path}/hub")
    run_command("train", *training_flags, local_bert_flags, f"--max-update 4 --save-dir {tmp_path}/local")
    hub_checkpoint = tmp_path / "hub" / LAST_CHECKPOINT
    full_checkpoint = tmp_path / "local" / LAST_CHECKPOINT

    omitted_names = load_weights(full_checkpoint).keys() - load_weights(hub_checkpoint).keys()
    assert omitted_names
    assert not any("embed" in name for name in omitted_names)
    assert not any("adapters" in name for name in omitted_names)
    assert load_checkpoint(hub_checkpoint)["fairseq_adapters"]["berts"]["encoder"]["revision"] == "commit"

    generation_flags = f"{berts}/bin --max-len-b 9 --path {hub_checkpoint}"
    expected = run_command("generate", generation_flags, "--path", full_checkpoint)
    assert_same_hypotheses(run_command("generate", generation_flags), expected, tolerance=0)

    # When the hub is unavailable, local copies work if they have the same weights.
    shutil.rmtree(tmp_path / "owner")
    assert "owner/de" in get_error_message("generate", generation_flags)
    assert_same_hypotheses(run_command("generate", generation_flags, local_bert_flags), expected, tolerance=0)
    write_bert(tmp_path / "other", "de", read_lines(berts / "train.de"), lowercase=False, width=32, seed=1)
    message = get_error_message("generate", generation_flags, local_bert_flags, "--bert-model-name", tmp_path / "other")
    assert "does not have the weights" in message


def test_corrupt_or_unsupported_bert_is_rejected(berts, tmp_path):
    bert_copy = shutil.copytree(berts / "de", tmp_path / "copy")
    flags = berts / "bin", TRAINING_FLAGS, get_bert_flags(berts), ABNET_FLAGS, "--no-save --bert-model-name", bert_copy
    (bert_copy / "model.safetensors").write_bytes((berts / "de/model.safetensors").read_bytes()[:5000])
    assert "model.safetensors is damaged" in get_error_message("train", *flags)
    (bert_copy / "config.json").write_text(json.dumps({"model_type": "roberta"}))
    assert "model_type is roberta" in get_error_message("train", *flags)
    preprocess_flags = f"-s de -t en --bert-model-name {bert_copy} --trainpref {berts}/train --destdir {tmp_path}/bin"
    assert "--decoder-bert-model-name" in get_error_message("preprocess", preprocess_flags)
