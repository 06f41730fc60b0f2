"""Small random models with adapters, for comparing back ends without training."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from helpers import apply_backend

from fairseq.config.criterion import CriterionConfig
from fairseq.config.model import ArchitectureConfig, DropoutConfig
from fairseq.config.optimization import OptimizerConfig
from fairseq.config.presets import PRESETS
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.data.corpus import Bitext, Corpus, LengthLimits
from fairseq.data.examples import Framing
from fairseq.data.indexed import IndexedSentences
from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.distributed.workers import Workers
from fairseq.models.build import build_model
from fairseq.modules.transformer_layer import AdapterLayer
from fairseq.ops.packed_adapter import PackedAdapter, SiteWeights
from fairseq.optim.adam import Adam
from fairseq.text.dictionary import EOS
from fairseq.training.trainer import Trainer
from fairseq.utils.ragged import Ragged, compute_offsets

PAIR = RoutedPair.from_languages("a", "b")
T5_SIZES = PRESETS["t5"] | {"arch": "t5", "gated_ffn": True, "relative_bias_buckets": 4, "relative_bias_distance": 4}
# Decoder adapters: none; with a norm; without one and of another size; and two in a row.
ROUTES = [
    RoutedPair("a", "b", (AdapterSegment(("a",)),), (AdapterSegment(names),))
    for names in [("none",), ("b",), ("c",), ("b", "c")]
]


def build_random_model(backend, seed, vocabulary_size, precision=torch.float32, dropout=0.0, **sizes):
    """The same weights for the same seed. Its translations end after a few tokens."""
    torch.manual_seed(seed)
    defaults = {"encoder_layers": 1, "decoder_layers": 1, "encoder_embed_dim": 24, "encoder_ffn_embed_dim": 32}
    defaults |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    rates = DropoutConfig(
        dropout=dropout, attention_dropout=dropout, activation_dropout=dropout, adapter_dropout=dropout
    )
    tables = {("encoder", "a"): vocabulary_size, ("decoder", "b"): vocabulary_size}
    model = build_model(ArchitectureConfig(**defaults | sizes), rates, [PAIR], tables)
    model.initialize_parameters()
    width = model.decoder.shape.width
    for stack in (model.encoder, model.decoder):
        if stack.relative_bias:
            torch.nn.init.normal_(stack.relative_bias.weight)
    for stack, name, size in [(model.encoder, "a", 8), (model.decoder, "b", 8), (model.decoder, "c", 20)]:
        for layer in stack.layers:
            layer.adapters[name] = AdapterLayer(width, size, has_norm=name != "c")
            for parameter in layer.adapters[name].parameters():
                torch.nn.init.normal_(parameter, std=width**-0.5)
    with torch.no_grad():
        model.decoder.output_projection.weight.mul_(2)[EOS] *= 2
    return apply_backend(model, backend, precision).eval()


def attach_random_adapters(model, route, size):
    """Return `route` with new packed LoRA on the first site of each stack, and a bottleneck on its first layer."""
    sides = []
    for stack in model.get_stacks(route):
        down, up = torch.randn(size, stack.shape.width), torch.randn(stack.shape.width, size)
        bottleneck = SiteWeights(down, up, (torch.randn(size), torch.randn(len(up))), has_norm=True)
        sites = {0: SiteWeights(down, up), stack.layers[0].bottleneck_site: bottleneck}
        sides.append((PackedAdapter.from_sites(sites, stack.site_count, model.backend.activation_dtype),))
    return replace(route, packed_adapters=tuple(sides))


def draw_sentences(random, count, vocabulary_size, max_length=12):
    return [np.append(random.integers(4, vocabulary_size, random.integers(max_length)), EOS) for _ in range(count)]


def draw_examples(seed, vocabulary_size):
    """A corpus of 20 short sentence pairs."""
    random, sides = np.random.default_rng(seed), []
    for _ in range(2):
        tokens, lengths = Ragged.from_arrays(draw_sentences(random, 20, vocabulary_size))
        sides.append(
            IndexedSentences(
                Path("random"), tokens, lengths, compute_offsets(lengths) * tokens.itemsize, vocabulary_size
            )
        )
    return Corpus([Bitext(PAIR, Framing(), *sides)], LengthLimits(100, 100, skip=False))


def create_trainer(model, workers=None):
    parameters_by_pair = {PAIR: model.get_active_parameters(PAIR)}
    optimizer = Adam(OptimizerConfig(), model.backend, model.get_trainable_blocks(), parameters_by_pair, {}, {})
    return Trainer(model, CrossEntropyCriterion(CriterionConfig()), optimizer, None, workers or Workers(), seed=1)
