"""A model of NLLB-600M's size with random weights, and the peers for pretrained models: peft and CTranslate2."""

import json
from collections.abc import Callable
from itertools import batched, count, islice
from pathlib import Path
from typing import Any

SOURCE, TARGET = "deu_Latn", "eng_Latn"
_VOCABULARY_SIZE = 256_206
_MODEL_SIZES = {
    "d_model": 1024,
    "encoder_layers": 12,
    "decoder_layers": 12,
    "encoder_ffn_dim": 4096,
    "decoder_ffn_dim": 4096,
}


def write_model(directory: Path, text_paths: list[str], config_overrides: dict[str, int]) -> None:
    """The tokenizer is trained on `text_paths`, and its vocabulary is smaller than the embedding matrix."""
    import sentencepiece
    import torch
    from safetensors.torch import save_file
    from transformers import M2M100Config, M2M100ForConditionalGeneration, NllbTokenizer

    directory.mkdir(exist_ok=True)
    settings: Any = {"vocab_size": 16_000, "hard_vocab_limit": False, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=text_paths, model_prefix=directory / "sentencepiece.bpe", **settings)
    NllbTokenizer.from_pretrained(directory, extra_special_tokens=[SOURCE, TARGET]).save_pretrained(directory)
    no_dropout = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "attention_dropout": 0.0}
    config_values: Any = {"vocab_size": _VOCABULARY_SIZE} | _MODEL_SIZES | no_dropout | config_overrides
    config = M2M100Config(**config_values)
    config.save_pretrained(directory)
    # The meta device skips the constructor's initialization, which writes every weight at least twice.
    with torch.device("meta"):
        model = M2M100ForConditionalGeneration(config)
    weights = {name: torch.zeros(parameter.shape) for name, parameter in model.named_parameters()}
    for name, weight in weights.items():
        if weight.dim() == 2:
            weight.normal_(std=config.init_std)
        elif name.endswith("layer_norm.weight"):
            weight.fill_(1)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def _load_model(directory: Path, precision: str) -> Any:
    import torch
    from transformers import AutoModelForSeq2SeqLM

    model: Any = AutoModelForSeq2SeqLM.from_pretrained(str(directory), dtype=getattr(torch, precision))
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def write_batches(arguments: list[str], skipped_updates: int, updates: int, path: Path) -> None:
    """Write the batches of a fairseq-train run, so that the peer's process does not have to load a second model."""
    from scripts.benchmark.peer_transformers import create_training_run

    planner = create_training_run(arguments).planner
    planned_updates = (update for epoch in count(1) for update in planner.plan_epoch(epoch, 1))
    batches = []
    for update in islice(planned_updates, skipped_updates, updates):
        examples = planner.corpus.get_examples(update.get_batches()[0])[0]
        sources = [tokens.tolist() for tokens in examples.source.to_arrays()]
        targets = [tokens.tolist() for tokens in examples.target.to_arrays()]
        batches.append([sources, targets])
    path.write_text(json.dumps(batches), encoding="utf-8")


def create_optimizer(model: Any) -> Any:
    """The fused AdamW optimizer that all peers train with."""
    import torch

    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable_parameters, 1e-6, fused=True)


def train_lora(directory: Path, batches_path: Path, rank: int, log_interval: int) -> None:
    """Where bfloat16 is native, the frozen weights are cast to it, which is faster and smaller than autocast."""
    import torch
    from peft import LoraConfig, get_peft_model
    from torch.nn.utils.rnn import pad_sequence

    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN attention builds a plan for every new batch shape
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    precision = "bfloat16" if torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported() else "float32"
    model = get_peft_model(_load_model(directory, precision), config, autocast_adapter_dtype=False)
    model.train(model.config.model_type != "t5")  # T5's benchmark has no dropout on either side
    pad_id = model.config.pad_token_id
    optimizer = create_optimizer(model)

    def pad_batch(sentences: list[list[int]], padding_value: int) -> torch.Tensor:
        tensors = [torch.tensor(tokens) for tokens in sentences]
        return pad_sequence(tensors, batch_first=True, padding_value=padding_value).to(model.device, non_blocking=True)

    for interval in batched(json.loads(batches_path.read_bytes()), log_interval):
        for sources, targets in interval:
            source, labels = pad_batch(sources, pad_id), pad_batch(targets, -100)
            loss = model(input_ids=source, attention_mask=source != pad_id, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        token_count = sum(len(target) for _, targets in interval for target in targets)
        print("train_inner |", json.dumps({"wpb": token_count / len(interval), "loss": loss.item()}), flush=True)


def create_transformers_translator(
    directory: Path, precision: str, batch_size: int, length: int
) -> Callable[[list[str]], list[str]]:
    from transformers import NllbTokenizer

    model, tokenizer = (
        _load_model(directory, precision).eval(),
        NllbTokenizer.from_pretrained(directory, src_lang=SOURCE),
    )
    search_options = {"num_beams": 5, "min_new_tokens": length, "max_new_tokens": length + 1}
    search_options["forced_bos_token_id"] = tokenizer.convert_tokens_to_ids(TARGET)

    def translate_lines(lines: list[str]) -> list[str]:
        """The results stay sorted by source length, because the output of random weights is not scored."""
        sorted_lines, results = sorted(lines, key=len), []
        for offset in range(0, len(lines), batch_size):
            inputs = tokenizer(sorted_lines[offset : offset + batch_size], padding=True, return_tensors="pt").to(
                model.device
            )
            results += tokenizer.batch_decode(model.generate(**inputs, **search_options), skip_special_tokens=True)
        return results

    return translate_lines


def convert_model(directory: Path, output_directory: Path, quantization: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(directory)).convert(str(output_directory), quantization=quantization, force=True)


def create_ctranslate2_translator(
    directory: Path, translator: Any, batch_size: int, length: int
) -> Callable[[list[str]], list[str]]:
    """`translator` is a ctranslate2.Translator of the converted model."""
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(directory / "sentencepiece.bpe.model"))
    search_options = {
        "beam_size": 5,
        "min_decoding_length": length,
        "max_decoding_length": length + 1,
        "max_batch_size": batch_size,
    }

    def translate_lines(lines: list[str]) -> list[str]:
        sources = [[SOURCE, *subwords, "</s>"] for subwords in tokenizer.encode(lines, out_type=str)]
        results = translator.translate_batch(sources, [[TARGET]] * len(lines), **search_options)
        return [tokenizer.decode(result.hypotheses[0][1:]) for result in results]

    return translate_lines


def create_t5_translator(model: str, translator: Any, batch_size: int, beam: int) -> Callable[[list[str]], list[str]]:
    """Translate English into German. `translator` is a ctranslate2.Translator of the converted `model`."""
    import sentencepiece
    from huggingface_hub import hf_hub_download

    tokenizer = sentencepiece.SentencePieceProcessor(model_file=hf_hub_download(model, "spiece.model"))

    def translate_lines(lines: list[str]) -> list[str]:
        prompted = tokenizer.encode([f"translate English to German: {line}" for line in lines], out_type=str)
        sources = [[*subwords, "</s>"] for subwords in prompted]
        results = translator.translate_batch(sources, beam_size=beam, max_batch_size=batch_size)
        return [tokenizer.decode(result.hypotheses[0]) for result in results]

    return translate_lines
