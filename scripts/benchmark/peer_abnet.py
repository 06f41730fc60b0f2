"""A plain float32 AB-Net on transformers' BERT, with the weights of a fairseq-adapters checkpoint."""

import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertForMaskedLM

from fairseq.config.commands import EngineConfig
from fairseq.data import noise
from fairseq.inference.engine import Engine
from fairseq.utils.ragged import Ragged
from scripts.benchmark.peer_published import create_optimizer
from scripts.benchmark.peer_transformers import create_batched_translator, create_training_run, pad_sentences

_LENGTH_BEAM_SIZE, _PASS_COUNT = 4, 10


def _convert_linear(layer: Any) -> nn.Linear:
    copy = nn.Linear(layer.weight.shape[1], len(layer.weight), layer.bias is not None)
    copy.load_state_dict(layer.state_dict())
    return copy


def _get_adapters(stack: Any) -> list[Any]:
    """The single adapter of every layer in `stack`."""
    return [next(iter(layer.adapters.values())) for layer in stack.layers]


def _convert_encoder_adapter(adapter: Any) -> nn.Sequential:
    return nn.Sequential(
        adapter.layer_norm, _convert_linear(adapter.down_proj), nn.ReLU(), _convert_linear(adapter.up_proj)
    )


class _DecoderAdapter(nn.Module):
    def __init__(self, adapter: Any) -> None:
        super().__init__()
        attention, self.shape = adapter.encoder_attn, adapter.shape
        self.q, self.k, self.v = (
            _convert_linear(attention.q_proj),
            _convert_linear(attention.k_proj),
            _convert_linear(attention.v_proj),
        )
        self.out = _convert_linear(attention.out_proj)
        self.feed_forward = nn.Sequential(_convert_linear(adapter.fc1), nn.ReLU(), _convert_linear(adapter.fc2))
        self.first_norm, self.second_norm = adapter.encoder_attn_layer_norm, adapter.final_layer_norm

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, source_mask: Tensor) -> Tensor:
        def split_heads(states: Tensor) -> Tensor:
            return states.unflatten(2, (self.shape.heads, -1)).transpose(1, 2)

        def attend(states: Tensor) -> Tensor:
            q, k, v = split_heads(self.q(states)), split_heads(keys), split_heads(values)
            context = F.scaled_dot_product_attention(q, k, v, source_mask[:, None, None])
            return self.out(context.transpose(1, 2).flatten(2))

        for norm, block in ((self.first_norm, attend), (self.second_norm, self.feed_forward)):
            branch = F.dropout(block(norm(x) if self.shape.normalize_before else x), self.shape.dropout, self.training)
            x = x + branch if self.shape.normalize_before else norm(x + branch)
        return x


class _ABNet(nn.Module):
    """Like fairseq-adapters, computes the encoder keys and values once, and logits only at masked positions."""

    def __init__(self, abnet: Any, bert_names: list[str]) -> None:
        super().__init__()
        dropout = abnet.encoder.shape.dropout
        dropout_options = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        source, target = (
            BertForMaskedLM.from_pretrained(name, **dropout_options).requires_grad_(False) for name in bert_names
        )
        self.source: Any = source.bert
        self.target: Any = target
        self.length_embeddings = abnet.embed_lengths.weight
        self.encoder_adapters = nn.ModuleList(map(_convert_encoder_adapter, _get_adapters(abnet.encoder)))
        self.decoder_adapters: Any = nn.ModuleList(map(_DecoderAdapter, _get_adapters(abnet.decoder)))

    def encode(self, sentences: list[np.ndarray]) -> tuple[list[Any], Tensor]:
        tokens = pad_sentences(sentences, -1, self.length_embeddings.device)
        x = self.source.embeddings(tokens.clamp(min=0))
        x = torch.cat([self.length_embeddings[0].expand(len(x), 1, -1), x], 1)
        mask = F.pad(tokens >= 0, (1, 0), value=True)
        for layer, adapter in zip(self.source.encoder.layer, self.encoder_adapters, strict=True):
            x = layer(x, mask[:, None, None])
            x = x + adapter(x)
        encoder_kvs = [(adapter.k(x[:, 1:]), adapter.v(x[:, 1:]), tokens >= 0) for adapter in self.decoder_adapters]
        return encoder_kvs, F.pad(x[:, 0] @ self.length_embeddings[1:].T, (1, 0), value=-torch.inf)

    def predict(self, tokens: Tensor, is_masked: Tensor, encoder_kvs: list[tuple[Tensor, ...]]) -> Tensor:
        """`tokens` are padded with -1."""
        x = self.target.bert.embeddings(tokens.clamp(min=0))
        for layer, adapter, encoder_kv in zip(
            self.target.bert.encoder.layer, self.decoder_adapters, encoder_kvs, strict=True
        ):
            x = adapter(layer(x, (tokens >= 0)[:, None, None]), *encoder_kv)
        return self.target.cls(x[is_masked])


def train_model(arguments: list[str], updates: int) -> None:
    run = create_training_run(arguments)
    abnet: Any = run.trainer.model
    model = _ABNet(abnet, [bert.name for bert in run.task.berts.values()]).train()
    planner = run.planner
    dictionary, device, generator = abnet.target_dictionary, abnet.device, np.random.default_rng(1)
    del run, abnet
    optimizer = create_optimizer(model)
    for update in islice(planner.plan_epoch(1, 1), updates):
        ((examples,),) = map(planner.corpus.get_examples, update.get_batches())
        target = examples.target
        is_selected = noise.sample_mask(target.lengths, generator)
        inputs = pad_sentences(noise.corrupt_tokens(target, is_selected, dictionary, generator).to_arrays(), -1, device)
        is_masked = pad_sentences(Ragged(is_selected, target.lengths).to_arrays(), 0, device).bool()
        encoder_kvs, length_logits = model.encode(examples.source.to_arrays())
        labels = torch.from_numpy(target.tokens[is_selected])
        loss = F.cross_entropy(
            model.predict(inputs, is_masked, encoder_kvs), labels, label_smoothing=0.1, reduction="sum"
        )
        loss = loss + F.cross_entropy(length_logits, torch.from_numpy(target.lengths).long(), reduction="sum")
        (loss / len(target.tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("train_inner |", json.dumps({"wpb": len(target.tokens), "loss": loss.item()}), flush=True)


def create_translator(checkpoint: Path, batch_size: int) -> Callable[[list[str]], list[str]]:
    """Mask-predict as in fairseq-adapters, with finished candidates removed from the batch."""
    engine = Engine.load(EngineConfig.from_values({"path": str(checkpoint), "cpu": True}))
    direction = engine.get_direction(engine.task.list_usable_pairs()[0])
    model = _ABNet(engine.models[0], [bert.name for bert in engine.task.berts.values()]).eval()
    specials, mask = direction.target_dictionary.specials, direction.target_dictionary.mask
    del engine

    @torch.no_grad()
    def search_batch(sources: list[np.ndarray]) -> np.ndarray:
        encoder_kvs, length_logits = model.encode(sources)
        lengths = 2 + length_logits[:, 2:].topk(_LENGTH_BEAM_SIZE).indices.view(-1, 1)  # [candidates, 1]
        positions = torch.arange(int(lengths.max()))
        source_indices = torch.arange(len(sources)).repeat_interleave(_LENGTH_BEAM_SIZE)
        is_masked = positions < lengths
        tokens, scores = torch.where(is_masked, mask, -1), torch.zeros(is_masked.shape)
        for pass_number in range(1, _PASS_COUNT + 1):
            if not (active := is_masked.any(1)).any():
                break
            previous_tokens = tokens.clone()
            active_kvs = [tuple(tensor[source_indices[active]] for tensor in encoder_kv) for encoder_kv in encoder_kvs]
            inputs = tokens.masked_fill(is_masked, mask)[active]
            log_probs = model.predict(inputs, is_masked[active], active_kvs).log_softmax(1)
            eos_scores = log_probs[:, specials.eos].clone()
            is_last = (positions == lengths - 1)[is_masked]
            log_probs[:, [specials.bos, specials.pad, specials.eos, mask]] = -torch.inf
            best_scores, best_tokens = log_probs.max(1)
            tokens[is_masked] = best_tokens.masked_fill(is_last, specials.eos)
            scores[is_masked] = eos_scores.where(is_last, best_scores)
            ranks = scores.masked_fill(tokens < 0, torch.inf).argsort(stable=True).argsort()
            is_unstable = (tokens != previous_tokens) | ((tokens == tokens.roll(1, 1)) & (tokens >= 0))
            is_masked = (ranks < lengths * (_PASS_COUNT - pass_number) // _PASS_COUNT) & is_unstable.any(
                1, keepdim=True
            )
        best_indices = (scores.sum(1) / ((5 + lengths[:, 0]) / 6)).view(-1, _LENGTH_BEAM_SIZE).argmax(1)
        tokens = tokens.masked_fill(tokens < 0, specials.pad).unflatten(0, (-1, _LENGTH_BEAM_SIZE))
        return tokens[torch.arange(len(sources)), best_indices].numpy()

    return create_batched_translator(direction, batch_size, search_batch)
