"""transformers as a peer: a Marian model with the same architecture, weights and batches."""

import json
import math
from collections.abc import Callable
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MarianConfig, MarianMTModel

from fairseq.cli.parsing import parse_arguments
from fairseq.config.command_table import TRAIN
from fairseq.config.commands import EngineConfig
from fairseq.config.lang_pair import LangPair
from fairseq.data.routed_pair import RoutedPair
from fairseq.distributed.workers import Workers
from fairseq.inference.engine import Engine
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.direction import Direction
from fairseq.text.dictionary import EOS, PAD
from fairseq.training.checkpoint_directory import CheckpointDirectory
from fairseq.training.components import RunComponents, create_components
from scripts.benchmark.peer_published import create_optimizer

_PAIR = LangPair("de", "en")


def _convert_to_marian(source_model: TranslationModel) -> Any:
    """Build a Marian model with the weights and dropout of `source_model`."""
    architecture = source_model.architecture
    route = RoutedPair.from_languages(*_PAIR.languages)
    encoder, decoder = source_model.get_encoder(route), source_model.get_decoder(route)
    settings: dict[str, Any] = {
        "vocab_size": len(decoder.embed_tokens.weight),
        "d_model": architecture.encoder_embed_dim,
        "encoder_layers": architecture.encoder_layers,
        "encoder_ffn_dim": architecture.encoder_ffn_embed_dim,
        "encoder_attention_heads": architecture.encoder_attention_heads,
        "decoder_layers": architecture.decoder_layers,
        "decoder_ffn_dim": architecture.decoder_ffn_embed_dim,
        "decoder_attention_heads": architecture.decoder_attention_heads,
        "activation_function": "relu",
        "scale_embedding": True,
        "dropout": decoder.shape.dropout,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        "decoder_start_token_id": EOS,
        "forced_eos_token_id": EOS,
    }
    model: Any = MarianMTModel(MarianConfig(share_encoder_decoder_embeddings=False, **settings))
    for marian_stack, stack in ((model.model.encoder, encoder), (model.model.decoder, decoder)):
        weights = {name: tensor for name, tensor in stack.state_dict().items() if "output_projection" not in name}
        marian_stack.load_state_dict(weights | {"embed_positions.weight": stack.get_buffer("embed_positions.table")})
    model.lm_head.weight = model.model.decoder.embed_tokens.weight
    return model.to(source_model.device)


def pad_sentences(sentences: list[np.ndarray], padding_value: int, device: torch.device) -> Tensor:
    padded = np.full((len(sentences), max(map(len, sentences))), padding_value)
    for row, tokens in zip(padded, sentences, strict=True):
        row[: len(tokens)] = tokens
    return torch.from_numpy(padded).to(device, non_blocking=True)


def create_training_run(arguments: list[str]) -> RunComponents:
    """Set up a fairseq-train run, to take its initial weights and its batches."""
    config = parse_arguments(TRAIN, arguments)
    return create_components(config, CheckpointDirectory(config.save), Workers())


def train_model(arguments: list[str], updates: int) -> None:
    """Train with bfloat16 autocast and fused AdamW. Both pairs share one encoder, which favours the peer."""
    run = create_training_run(arguments)
    model, device, planner = _convert_to_marian(run.trainer.model).train(), run.trainer.model.device, run.planner
    del run
    optimizer = create_optimizer(model)
    planned_updates = chain.from_iterable(planner.plan_epoch(epoch, 1) for epoch in count(1))
    for update in islice(planned_updates, updates):
        token_count = 0
        for (examples,) in map(planner.corpus.get_examples, update.get_batches()):
            source = pad_sentences(examples.source.to_arrays(), PAD, device)
            inputs = pad_sentences(examples.target.shift_right(EOS).to_arrays(), PAD, device)
            labels = pad_sentences(examples.target.to_arrays(), -100, device)
            with torch.autocast(device.type, torch.bfloat16):
                logits = model(source, source != PAD, inputs, use_cache=False).logits
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
            loss.backward()
            token_count += len(examples.target.tokens)
        optimizer.step()
        optimizer.zero_grad()
        print("train_inner |", json.dumps({"wpb": token_count, "loss": loss.item()}), flush=True)


def create_translator(checkpoint: Path, batch_size: int) -> Callable[[list[str]], list[str]]:
    engine = Engine.load(EngineConfig.from_values({"path": str(checkpoint)}))
    direction, device = engine.get_direction(_PAIR), engine.models[0].device
    model = _convert_to_marian(engine.models[0]).eval()

    def search_batch(sources: list[np.ndarray]) -> np.ndarray:
        source = pad_sentences(sources, PAD, device)
        output_ids = model.generate(
            source, attention_mask=source != PAD, num_beams=5, early_stopping=True, max_length=200
        )
        return output_ids.cpu().numpy()

    return create_batched_translator(direction, batch_size, search_batch)


def create_batched_translator(
    direction: Direction, batch_size: int, search_batch: Callable[[list[np.ndarray]], np.ndarray]
) -> Callable[[list[str]], list[str]]:
    """Wrap `search_batch`, which maps token ids to token ids, in tokenization and length-sorted batching."""

    def translate_lines(lines: list[str]) -> list[str]:
        sources = direction.source_dictionary.encode(direction.tokenize(lines)).to_arrays()
        order = np.argsort([len(tokens) for tokens in sources])
        results: dict[int, np.ndarray] = {}
        batch_count = math.ceil(len(order) / batch_size)
        for indices in np.array_split(order, batch_count):
            results.update(zip(indices, search_batch([sources[index] for index in indices]), strict=True))
        hypotheses = (direction.target_dictionary.decode(results[index]) for index in range(len(lines)))
        return [direction.detokenize(hypothesis, direction.lang_pair.target, None) for hypothesis in hypotheses]

    return translate_lines
