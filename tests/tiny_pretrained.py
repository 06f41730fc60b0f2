"""Tiny models of every pretrained family, built with transformers and trained until they generate sentences.

The directories have the same files as the real repositories, which differ in tokenizer and weight format.
"""

import io
import json
import random

import sentencepiece
import torch
from helpers import read_lines
from safetensors.torch import load_file, save_file

# The language codes for German and English, by model family.
CODES = {
    "nllb": ("deu_Latn", "eng_Latn"),
    "m2m": ("de", "en"),
    "mbart": ("de_DE", "en_XX"),
    "marian": ("de", "en"),
    "marian-multi": ("de", "eng"),
    "bart": ("de", "en"),
    "t5": ("de", "en"),
    "mt5": ("de", "en"),
    "madlad": ("de", "en"),
}
T5_FAMILIES = ("t5", "mt5", "madlad")
SOURCE_PREFIXES = {"marian-multi": ">>eng<< ", "t5": "translate German to English: ", "madlad": "<2en> "}
SIZES = {"d_model": 32, "max_position_embeddings": 128, "dropout": 0.0, "attention_dropout": 0.0}
for side in ("encoder", "decoder"):
    SIZES |= {f"{side}_layers": 2, f"{side}_ffn_dim": 64, f"{side}_attention_heads": 2, f"{side}_layerdrop": 0.0}
# Three heads of 16 on a width of 32. Sentences are longer than the maximum distance, so they use every bucket.
_T5_SIZES = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 3, "num_layers": 2, "dropout_rate": 0.0}
_T5_SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
_SENTENCEPIECE_FILE = "sentencepiece.bpe.model"


def _train_sentencepiece(path, lines, model_type="bpe", **settings):
    """Write a SentencePiece model to `path`, and return its subwords without the three special tokens."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=260,
        hard_vocab_limit=False,
        model_type=model_type,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def _write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def _build_vocabulary(*symbols):
    return {symbol: index for index, symbol in enumerate(dict.fromkeys(symbols))}


def _set_up_nllb(directory, lines):
    import transformers

    first_added_id = len(_SPECIAL_TOKENS) + len(_train_sentencepiece(directory / _SENTENCEPIECE_FILE, lines))
    codes = transformers.models.nllb.tokenization_nllb.FAIRSEQ_LANGUAGE_CODES
    added_tokens = {
        token_id: {"content": token, "special": True}
        for token_id, token in enumerate([*codes, "<mask>"], first_added_id)
    }
    _write_json(directory / "tokenizer_config.json", {"added_tokens_decoder": added_tokens})
    tokenizer = transformers.NllbTokenizer.from_pretrained(directory, extra_special_tokens=codes)
    tokenizer.save_pretrained(directory)
    return tokenizer, transformers.M2M100ForConditionalGeneration, {"vocab_size": len(tokenizer) + 2}


def _set_up_m2m(directory, lines):
    import transformers

    subwords = _train_sentencepiece(directory / _SENTENCEPIECE_FILE, lines)
    # The ids differ from SentencePiece's, and one subword has no id.
    _write_json(directory / "vocab.json", _build_vocabulary(*_SPECIAL_TOKENS, *reversed(subwords[:-1])))
    tokenizer = transformers.M2M100Tokenizer(str(directory / "vocab.json"), str(directory / _SENTENCEPIECE_FILE))
    _write_json(directory / "special_tokens_map.json", {"additional_special_tokens": list(tokenizer.lang_token_to_id)})
    return tokenizer, transformers.M2M100ForConditionalGeneration, {"vocab_size": tokenizer.vocab_size + 108}


def _set_up_mbart(directory, lines):
    import transformers

    _train_sentencepiece(directory / _SENTENCEPIECE_FILE, lines, "unigram")
    tokenizer = transformers.MBart50Tokenizer.from_pretrained(directory)
    _write_json(directory / "special_tokens_map.json", {"additional_special_tokens": list(tokenizer.lang_code_to_id)})
    settings = {
        "vocab_size": len(tokenizer),
        "scale_embedding": True,
        "decoder_start_token_id": 2,
        "activation_function": "relu",
    }
    return tokenizer, transformers.MBartForConditionalGeneration, settings


def _set_up_bart(directory, lines):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(lines, 500, special_tokens=_SPECIAL_TOKENS, show_progress=False)
    bpe.save_model(str(directory))
    tokenizer = transformers.BartTokenizer.from_pretrained(directory)
    return tokenizer, transformers.BartForConditionalGeneration, {"vocab_size": bpe.get_vocab_size()}


def _set_up_marian(directory, source_lines, target_lines, *, is_multilingual):
    import transformers

    source_subwords = _train_sentencepiece(directory / "source.spm", source_lines, "unigram")
    target_subwords = _train_sentencepiece(directory / "target.spm", target_lines, "unigram")
    language_tokens = [">>fra<<", ">>eng<<"] if is_multilingual else []
    vocabulary = _build_vocabulary("</s>", "<unk>", *source_subwords, *target_subwords, *language_tokens, "<pad>")
    _write_json(directory / "vocab.json", vocabulary)
    target_lang = "mul" if is_multilingual else "en"
    _write_json(directory / "tokenizer_config.json", {"source_lang": "de", "target_lang": target_lang})
    settings = {
        "vocab_size": len(vocabulary),
        "pad_token_id": vocabulary["<pad>"],
        "decoder_start_token_id": vocabulary["<pad>"],
        "activation_function": "swish",
        "scale_embedding": True,
    }
    return transformers.MarianTokenizer.from_pretrained(directory), transformers.MarianMTModel, settings


def _set_up_t5(family, directory, lines):
    """MADLAD-400 has other special ids than T5, and its language tokens are subwords."""
    import transformers

    settings = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    if family == "madlad":
        _train_sentencepiece(directory / "spiece.model", lines, "unigram", user_defined_symbols=["<2en>", "<2fr>"])
        tokenizer = transformers.T5Tokenizer.from_pretrained(directory, extra_ids=0, pad_token="<s>")
        settings |= {"pad_token_id": 1, "eos_token_id": 2}
    else:
        special_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        _train_sentencepiece(directory / "spiece.model", [*lines, SOURCE_PREFIXES["t5"]], "unigram", **special_ids)
        tokenizer = transformers.T5Tokenizer.from_pretrained(directory, extra_ids=4 if family == "t5" else 0)
    if family == "t5":
        settings = {"task_specific_params": {"translation_de_to_en": {"prefix": SOURCE_PREFIXES["t5"]}}}
    if family != "mt5":  # mT5's repositories have only spiece.model
        tokenizer.save_pretrained(directory)
    if family == "madlad":  # T5Tokenizer assumes that <unk> has the id 2, which MADLAD-400's tokenizer.json corrects
        definition = json.loads((directory / "tokenizer.json").read_bytes())
        definition["model"]["unk_id"] = 0
        _write_json(directory / "tokenizer.json", definition)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(directory / "tokenizer.json"), pad_token="<s>"
        )
    model_class = (
        transformers.MT5ForConditionalGeneration if family == "mt5" else transformers.T5ForConditionalGeneration
    )
    return tokenizer, model_class, settings | {"vocab_size": len(tokenizer) + 3}


def _set_up_family(family, directory, source_lines, target_lines):
    """Write the tokenizer files, and return the tokenizer, the model class and the model's config settings."""
    if family.startswith("marian"):
        return _set_up_marian(directory, source_lines, target_lines, is_multilingual=family == "marian-multi")
    if family in T5_FAMILIES:
        return _set_up_t5(family, directory, source_lines + target_lines)
    set_up_functions = {"nllb": _set_up_nllb, "m2m": _set_up_m2m, "mbart": _set_up_mbart, "bart": _set_up_bart}
    return set_up_functions[family](directory, source_lines + target_lines)


def tokenize_batch(family, tokenizer, sources, targets=None):
    """Tokenize a batch as the transformers documentation prescribes for `family`."""
    if family in ("nllb", "m2m", "mbart"):
        tokenizer.src_lang, tokenizer.tgt_lang = CODES[family]
    sources = [SOURCE_PREFIXES.get(family, "") + line for line in sources]
    return tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")


def write_model(family, directory, raw):
    """Write the model's files, and `expected.pt` with transformers' outputs for the test set of `raw`."""
    directory.mkdir(parents=True)
    source_lines = read_lines(raw / "train.de-en.de")
    target_lines = read_lines(raw / "train.de-en.en")
    tokenizer, model_class, settings = _set_up_family(family, directory, source_lines, target_lines)

    torch.manual_seed(0)
    sizes = _T5_SIZES if family in T5_FAMILIES else SIZES | {"init_std": 0.1}
    model = model_class(model_class.config_class(**sizes, **settings))
    if family in ("mt5", "madlad"):  # transformers ties these when it creates them, and unties them when it loads them
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
    if family.startswith("marian"):
        model.final_logits_bias += 0.3 * torch.randn_like(model.final_logits_bias)
    _train_model(family, tokenizer, model, list(zip(source_lines, target_lines, strict=True)))
    _save_model(family, model.eval(), directory)

    sources = [*read_lines(raw / "test.de")[:8], "Der ﬁnale Preis: 3½ € für \u4e2d\u6587 und Ärzte…"]
    targets = [*read_lines(raw / "test.en")[:8], "The ﬁnal price isn't \u4e2d."]
    expected = [
        _compute_expected_outputs(family, tokenizer, model, source, target)
        for source, target in zip(sources, targets, strict=True)
    ]
    torch.save(expected, directory / "expected.pt")


def _train_model(family, tokenizer, model, sentence_pairs):
    rng = random.Random(0)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 0.006)
    for _ in range(80):
        sources, targets = zip(*rng.sample(sentence_pairs, 16), strict=True)
        batch = tokenize_batch(family, tokenizer, list(sources), list(targets))
        model(**_add_decoder_inputs(model, batch)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _save_model(family, model, directory):
    """Save sharded safetensors for mbart, torch's zip format for nllb and its legacy format for marian."""
    model.generation_config.forced_bos_token_id = 0 if family == "bart" else None
    model.save_pretrained(directory, max_shard_size="100KB" if family == "mbart" else "1GB")
    if family == "madlad":  # its file has the embeddings only under the decoder's name
        tensors = load_file(directory / "model.safetensors")
        tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
        save_file(tensors, directory / "model.safetensors")
    if family in ("nllb", "marian"):
        (directory / "model.safetensors").unlink()
        torch.save(model.state_dict(), directory / "pytorch_model.bin", _use_new_zipfile_serialization=family == "nllb")


def _add_decoder_inputs(model, batch):
    """Shift the labels right. mBART's built-in shift starts with the last label, which is the same </s>."""
    labels = batch["labels"]
    start_tokens = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
    return {
        **batch,
        "decoder_input_ids": torch.cat([start_tokens, labels[:, :-1]], 1),
        "labels": labels.masked_fill(labels == model.config.pad_token_id, -100),
    }


@torch.no_grad()
def _compute_expected_outputs(family, tokenizer, model, source, target):
    batch = tokenize_batch(family, tokenizer, [source], [target])
    generation_settings = {"num_beams": 1, "max_length": 60, "forced_eos_token_id": model.config.eos_token_id}
    prefix_length = 1  # the decoder start token
    if not family.startswith(("marian", *T5_FAMILIES)):
        generation_settings["forced_bos_token_id"] = int(batch["labels"][0, 0])
        prefix_length += 1
    greedy_ids = model.generate(batch["input_ids"], **generation_settings)[0]
    text = tokenizer.decode(greedy_ids[prefix_length:], skip_special_tokens=True)
    return {
        "source": source,
        "target": target,
        "source_ids": batch["input_ids"][0],
        "target_ids": batch["labels"][0],
        "logits": model(**_add_decoder_inputs(model, batch)).logits[0],
        "greedy": greedy_ids[1:],
        "text": " ".join(text.split()),
    }
