"""Beam search and sampling on random models, compared with unbatched, uncached reference implementations."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import apply_backend

from fairseq.config.adapters import AdapterConfig
from fairseq.config.inference import SearchConfig
from fairseq.config.model import ArchitectureConfig, DropoutConfig
from fairseq.data.examples import Examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.generation.search_types import SearchRequest
from fairseq.generation.sequence_generator import SequenceGenerator
from fairseq.models.batch import Batch
from fairseq.models.build import build_model
from fairseq.text.dictionary import EOS, PAD, UNK, SpecialIds
from fairseq.training.adapters import add_trainable_adapters
from fairseq.utils.ragged import Ragged

PAIR = RoutedPair.from_languages("a", "b")
EMPTY_PREFIX = np.array([], np.int64)


def create_random_model(seed, vocab_size):
    torch.manual_seed(seed)
    architecture = ArchitectureConfig(
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_embed_dim=16,
        encoder_embed_dim=12 if seed % 2 else 32,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
    )
    vocab_sizes = {("encoder", "a"): vocab_size, ("decoder", "b"): vocab_size}
    model = build_model(architecture, DropoutConfig(), [PAIR], vocab_sizes)
    model.initialize_parameters()
    add_trainable_adapters(model, [PAIR], PAIR.languages, AdapterConfig(adapter_latent_size=4))
    for parameter in model.named_adapter_parameters(PAIR.languages).values():
        torch.nn.init.normal_(parameter, std=0.3)
    return apply_backend(model, "cpu").eval()


def create_random_request(rng, vocab_size):
    token_ids = range(3, vocab_size)
    source = np.array([*rng.choices(token_ids, k=rng.randrange(6)), EOS])
    prefix = np.array(rng.choices(token_ids, k=rng.randrange(3)), np.int64)
    return SearchRequest(source, prefix, (), PAIR)


@torch.no_grad()
def compute_next_log_probs(model, source, prefix):
    """Return the log-probabilities of the token after `prefix`, from a full forward pass without the KV cache."""
    target = np.array([*prefix, EOS])
    batch = Batch.from_examples(
        [Examples(PAIR, Ragged.from_arrays([source]), Ragged.from_arrays([target]), EOS)], model.device
    )
    last_hidden_state = model(batch, lang_pair=PAIR)[-1]
    logits = last_hidden_state @ model.decoder.output_projection.weight.T
    return logits.log_softmax(0).tolist()


def repeats_last_ngram(tokens, ngram_size):
    """Return whether the last n-gram of `tokens` also occurs earlier in them."""
    ngrams = [tokens[start : start + ngram_size] for start in range(len(tokens) - ngram_size + 1)]
    return tokens[-ngram_size:] in ngrams[:-1]


def is_token_allowed(token, prefix, forced_prefix, config):
    step = len(prefix)
    if step == config.max_len_b:
        return token == EOS
    if step < len(forced_prefix):
        return token == forced_prefix[step]
    if token == EOS:
        return step >= config.min_len
    if config.no_repeat_ngram_size and repeats_last_ngram((EOS, *prefix, token), config.no_repeat_ngram_size):
        return False
    return token != PAD


def compute_pruning_cutoff(candidates, finished, length, config):
    """Return the score below which --beam-threshold drops an active hypothesis of `length` tokens."""
    cutoff = -math.inf
    if len(candidates) >= config.nbest:
        margin = config.beam_threshold * max(1, length / config.beam_threshold_length)
        nth_best_score, _ = candidates[config.nbest - 1]
        cutoff = nth_best_score - margin
    if len(finished) >= config.nbest:
        rescaled_scores = sorted(score * (length / len(tokens)) ** config.lenpen for score, tokens in finished)
        cutoff = max(cutoff, rescaled_scores[-config.nbest] - config.beam_threshold)
    return cutoff


def run_reference_beam_search(model, source, forced_prefix, config):
    """Return (length-normalized score, tokens) for the finished hypotheses, best first."""
    active = [(0.0, ())]
    finished = []
    length = 0
    while active and len(finished) < config.beam:
        length += 1
        candidates = []
        for score, prefix in active:
            for token, log_prob in enumerate(compute_next_log_probs(model, source, prefix)):
                if is_token_allowed(token, prefix, forced_prefix, config):
                    penalty = config.unkpen if token == UNK else 0
                    candidates.append((score + log_prob - penalty, (*prefix, token)))
        candidates.sort(reverse=True)
        finished += [(score, tokens) for score, tokens in candidates[: config.beam] if tokens[-1] == EOS]
        active = [(score, tokens) for score, tokens in candidates if tokens[-1] != EOS][: config.beam]
        if config.beam_threshold is not None:
            cutoff = compute_pruning_cutoff(candidates, finished, length, config)
            active = [(score, tokens) for score, tokens in active if score >= cutoff]
    normalized = [(score / len(tokens) ** config.lenpen, tokens) for score, tokens in finished[: config.beam]]
    return sorted(normalized, reverse=True)


@pytest.mark.parametrize("seed", range(24))
def test_batched_beam_search_matches_reference(seed):
    rng = random.Random(seed)
    vocab_size = rng.choice([6, 9, 21])
    model = create_random_model(seed, vocab_size)
    config = SearchConfig(
        beam=rng.choice([1, 2, 4, 7]),
        max_len_b=rng.randint(3, 7),
        min_len=rng.randrange(3),
        lenpen=rng.uniform(0, 2),
        unkpen=rng.choice([0, 1.5]),
        no_repeat_ngram_size=rng.choice([0, 1, 2, 3]),
    )
    if seed % 2:
        threshold, nbest = rng.uniform(0, 2), min(config.beam, rng.choice([1, 1, 3]))
        config = replace(config, beam_threshold=threshold, beam_threshold_length=2, nbest=nbest)
    requests = [create_random_request(rng, vocab_size) for _ in range(4)]

    results = SequenceGenerator([model], config, SpecialIds()).generate(requests)
    for request, hypotheses in zip(requests, results, strict=True):
        expected = run_reference_beam_search(model, request.source, request.prefix.tolist(), config)
        expected_scores = [score for score, _ in expected]
        expected_tokens = [tokens for _, tokens in expected]
        assert [tuple(hypothesis.tokens.tolist()) for hypothesis in hypotheses] == expected_tokens
        assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(expected_scores, abs=1e-4)


def compute_sampling_distribution(log_probs, temperature=1, sampling_topk=None, sampling_topp=None):
    """Return {token: probability} after temperature scaling and top-k or top-p truncation."""
    weights = {token: math.exp(log_prob / temperature) for token, log_prob in enumerate(log_probs) if token != PAD}
    tokens = sorted(weights, key=weights.get, reverse=True)
    if sampling_topk is not None:
        tokens = tokens[:sampling_topk]
    if sampling_topp is not None:
        cumulative_weights = np.cumsum([weights[token] for token in tokens])
        last_index = cumulative_weights.searchsorted(sampling_topp * sum(weights.values()))
        tokens = tokens[: last_index + 1]
    total_weight = sum(weights[token] for token in tokens)
    return {token: weights[token] / total_weight for token in tokens}


@pytest.mark.parametrize("sampling_keywords", [{}, {"sampling_topk": 3}, {"sampling_topp": 0.6}, {"temperature": 0.5}])
def test_sample_frequencies_match_model_distribution(sampling_keywords):
    model = create_random_model(seed=0, vocab_size=9)
    source = np.array([5, EOS])
    config = SearchConfig(sampling=True, beam=50, max_len_b=1, min_len=0, **sampling_keywords)
    requests = [SearchRequest(source, EMPTY_PREFIX, (1, index), PAIR) for index in range(80)]
    results = SequenceGenerator([model], config, SpecialIds()).generate(requests)
    token_counts = Counter(int(hypothesis.tokens[0]) for hypotheses in results for hypothesis in hypotheses)

    expected = compute_sampling_distribution(compute_next_log_probs(model, source, ()), **sampling_keywords)
    assert token_counts.total() == 4000
    assert token_counts.keys() <= expected.keys()
    for token, probability in expected.items():
        assert token_counts[token] / token_counts.total() == pytest.approx(probability, abs=0.03)
