"""Pretrained models give the same token ids, logits and greedy output as transformers, and LoRA the same as peft."""

import pytest
import torch
from helpers import load_weights, run_command
from pretrained_support import BEST_CHECKPOINT, GREEDY_SEARCH, TRAINING_FLAGS, write_small_data_bin
from tiny_pretrained import CODES, tokenize_batch

from fairseq.config.lang_pair import LangPair
from fairseq.data.examples import Examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.batch import Batch
from fairseq.models.transformer import TransformerModel
from fairseq.utils.ragged import Ragged

# The transformers modules that each of our linear layers concatenates.
TRANSFORMERS_MODULES = {
    "self_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_out": ["self_attn.out_proj"],
    "cross_q": ["encoder_attn.q_proj"],
    "cross_kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_out": ["encoder_attn.out_proj"],
    "fc1": ["fc1"],
    "fc2": ["fc2"],
}


@torch.no_grad()
def compute_logits(network, examples, lang_pair):
    batch = Batch.from_examples([examples], network.device)
    return network.decoder.output_projection(network(batch, lang_pair=lang_pair))


def assert_matches_transformers(model_directory, family, transformers_outputs):
    """`transformers_outputs` is a list of records from the family's expected.pt."""
    pair = LangPair(*CODES[family])
    model = TransformerModel.from_pretrained(
        model_directory, cpu=True, source_lang=pair.source, target_lang=pair.target, **GREEDY_SEARCH
    )
    (network,) = model._engine.models
    direction = model._engine.get_direction(pair)
    for expected in transformers_outputs:
        source_subwords = direction.tokenize([expected["source"]])
        target_subwords = direction.tokenize([expected["target"]], True)
        source = direction.framing.frame_source(direction.source_dictionary.encode(source_subwords))
        target = direction.framing.frame_target(direction.target_dictionary.encode(target_subwords))
        assert source.tokens.tolist() == expected["source_ids"].tolist()
        assert target.tokens.tolist() == expected["target_ids"].tolist()

        examples = Examples(direction.lang_pair, source, target, direction.framing.decoder_start)
        assert (compute_logits(network, examples, direction.lang_pair) - expected["logits"]).abs().max() < 1e-4

        tokens = model.generate(model.encode(expected["source"]))[0]["tokens"]
        assert tokens.tolist() == expected["greedy"].tolist()
        assert model.decode(tokens) == expected["text"]

    # The last source has out-of-vocabulary symbols, which `translate` copies to its output.
    in_vocabulary_outputs = transformers_outputs[:-1]
    translations = model.translate([expected["source"] for expected in in_vocabulary_outputs])
    assert translations == [expected["text"] for expected in in_vocabulary_outputs]


@pytest.mark.parametrize("family", CODES)
def test_ids_logits_and_greedy_output_match_transformers(get_pretrained_directory, family):
    model_directory = get_pretrained_directory(family)
    transformers_outputs = torch.load(model_directory / "expected.pt")
    # The comparison is meaningful only if the model generates varied sentences.
    texts = [expected["text"] for expected in transformers_outputs]
    assert len(set(texts)) > 2
    assert all(len(text.split()) > 2 for text in texts[:8])
    assert_matches_transformers(model_directory, family, transformers_outputs)


def test_nllb_without_tokenizer_json_matches_transformers(copy_model):
    model_directory = copy_model("nllb")
    (model_directory / "tokenizer.json").unlink()
    assert_matches_transformers(model_directory, "nllb", torch.load(model_directory / "expected.pt"))


@pytest.mark.parametrize(("family", "tokenizer_class"), [("mbart", "MBart50Tokenizer"), ("m2m", "M2M100Tokenizer")])
def test_special_tokens_in_input_are_encoded_as_text(copy_model, family, tokenizer_class):
    """Uses tokenizer files saved by transformers, which differ from those on the hub."""
    import transformers

    model_directory = copy_model(family)
    (model_directory / "special_tokens_map.json").unlink()
    getattr(transformers, tokenizer_class).from_pretrained(model_directory).save_pretrained(model_directory)
    assert_matches_transformers(model_directory, family, torch.load(model_directory / "expected.pt")[:2])

    source, target = CODES[family]
    model = TransformerModel.from_pretrained(model_directory)
    token_ids = model.encode("Der </s> Hund <pad> <s>", source_lang=source, target_lang=target)
    assert min(token_ids[:-1]) > 2  # <s>, <pad> and </s> have the ids 0 to 2


@pytest.mark.parametrize("family", ["marian", "m2m", "nllb", "bart"])
def test_added_token_ids_match_transformers(copy_model, raw, tmp_path, family):
    import transformers

    model_directory = copy_model(family)
    source, target = CODES[family]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    tokenizer.add_tokens(["[[X]]", "[[X]]2"])
    tokenizer.add_tokens(["<formal>"], special_tokens=True)
    tokenizer.save_pretrained(model_directory)
    config = transformers.AutoConfig.from_pretrained(model_directory)
    transformers_model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    transformers_model.resize_token_embeddings(max(tokenizer.get_vocab().values()) + 1, mean_resizing=False)
    transformers_model.save_pretrained(model_directory)

    exported = tmp_path / "exported.pt"
    run_command("adapters", "export", model_directory, "-o", exported)
    model = TransformerModel.from_pretrained(exported, source_lang=source, target_lang=target)
    prefix_length = 0 if family == "marian" else 1  # `encode` omits the language token or <s>
    for line in ("<formal> Der [[X]] sieht [[X]]2 [[X]]", "Der Hund[[X]]."):
        expected_ids = tokenize_batch(family, tokenizer, [line])["input_ids"][0].tolist()
        assert model.encode(line).tolist() == expected_ids[prefix_length:]
    text = "The [[X]] sees [[X]]2"
    assert model.decode(tokenize_batch(family, tokenizer, [""], [text])["labels"][0]) == text

    data_bin = write_small_data_bin(raw, model_directory, tmp_path, (source, target))
    assert run_command("validate", data_bin, f"-s {source} -t {target} --path", exported).stdout


def copy_lora_factors(weights, peft_model):
    for key, tensor in weights.items():
        if ".lora." not in key:
            continue
        layer = key.partition(".adapters.")[0]
        *_, linear_name, factor = key.split(".")
        peft_factor = "lora_A" if factor == "down" else "lora_B"
        modules = TRANSFORMERS_MODULES[linear_name]
        for module, rows in zip(modules, tensor.chunk(len(modules)), strict=True):
            peft_model.get_parameter(f"model.{layer}.{module}.{peft_factor}.default.weight").data = rows


def test_merged_and_unmerged_lora_logits_match_peft(nllb_directory, nllb_data_bin, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import M2M100ForConditionalGeneration

    flags = f"--finetune --finetune-from-model {nllb_directory} --lora-rank 3 --max-update 6 --save-dir {tmp_path}"
    run_command("train", nllb_data_bin, flags, TRAINING_FLAGS)
    config = LoraConfig(r=3, lora_alpha=3, target_modules=["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"])
    base_model = M2M100ForConditionalGeneration.from_pretrained(nllb_directory)
    peft_model = get_peft_model(base_model, config).base_model.model.eval()
    copy_lora_factors(load_weights(tmp_path / BEST_CHECKPOINT), peft_model)

    base_output = torch.load(nllb_directory / "expected.pt")[0]
    source_ids = base_output["source_ids"]
    target_ids = base_output["target_ids"]
    expected_logits = peft_model(source_ids[None], labels=target_ids[None]).logits[0]
    assert (expected_logits - base_output["logits"]).abs().max() > 0.1

    network = TransformerModel.from_pretrained(tmp_path / BEST_CHECKPOINT, cpu=True)._engine.models[0]
    pair = RoutedPair.from_languages(*CODES["nllb"])
    examples = Examples(pair, Ragged.from_arrays([source_ids.numpy()]), Ragged.from_arrays([target_ids.numpy()]), 2)
    for is_trainable in (False, True):  # only frozen factors are merged into the weights
        network.requires_grad_(is_trainable)
        assert (compute_logits(network, examples, pair) - expected_logits).abs().max() < 1e-4
