"""Mask-predict decoding with a trained AB-Net."""

import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import sacrebleu
import torch
from abnet_support import PAIR, compute_logits, load_network, load_validation_ids
from helpers import CPU, assert_same_hypotheses, get_error_message, read_lines, run_command, write_lines

from fairseq.config.inference import SearchConfig
from fairseq.generation.mask_predict import MaskPredictGenerator
from fairseq.generation.search_types import SearchRequest
from fairseq.models.batch import PackedTokens
from fairseq.models.transformer import TransformerModel
from fairseq.utils.ragged import Ragged


class ReferenceHypothesis(NamedTuple):
    score: float
    tokens: list[int]
    iteration_count: int


def decode_fixed_length(model, encoder_kv, length, max_iterations):
    """Return the sum of the log probabilities, the tokens and the iteration count for one target length."""
    mask_id = model.target_dictionary.mask
    specials = model.target_dictionary.specials
    banned_ids = (mask_id, *specials[:3])
    tokens = [mask_id] * length
    scores = [0.0] * length
    masked_indices = list(range(length))
    for iteration in range(1, max_iterations + 1):
        previous_tokens = list(tokens)
        inputs = np.array(tokens)
        inputs[masked_indices] = mask_id
        states = model.decoder(PackedTokens.from_ragged(Ragged.from_arrays([inputs]), CPU), encoder_kv, lang_pair=PAIR)
        log_probs = compute_logits(model, states).log_softmax(1).tolist()
        allowed_ids = [token for token in range(len(log_probs[0])) if token not in banned_ids]
        for index in masked_indices:
            tokens[index] = specials.eos if index == length - 1 else max(allowed_ids, key=log_probs[index].__getitem__)
            scores[index] = log_probs[index][tokens[index]]
        mask_count = length * (max_iterations - iteration) // max_iterations
        masked_indices = sorted(range(length), key=scores.__getitem__)[:mask_count]
        has_repeated_token = any(first == second for first, second in pairwise(tokens))
        has_converged = tokens == previous_tokens and not has_repeated_token
        if has_converged or not masked_indices:
            break
    return sum(scores), tokens, iteration


@torch.no_grad()
def run_reference_mask_predict(model, source, config):
    """Decode `source` without batching, and return the hypotheses in order of descending score."""
    encoder_kv, length_logits = model.encode_source(
        PackedTokens.from_ragged(Ragged.from_arrays([source]), CPU), lang_pair=PAIR
    )
    length_log_probs = length_logits.log_softmax(1)[0]
    allowed_lengths = range(config.min_len + 1, config.max_len_b + 2)
    best_lengths = sorted(allowed_lengths, key=lambda length: -length_logits[0, length])[: config.beam]
    hypotheses = []
    for length in best_lengths:
        token_score, tokens, iteration_count = decode_fixed_length(model, encoder_kv, length, config.mask_pred_iter)
        score = token_score + config.length_weight * float(length_log_probs[length])
        length_penalty = ((5 + length) / 6) ** config.lenpen
        hypotheses.append(ReferenceHypothesis(score / length_penalty, tokens, iteration_count))
    return sorted(hypotheses, reverse=True)


@pytest.mark.parametrize(("seed", "max_iterations"), list(enumerate([1, 2, 4, 10, 30])))
def test_batched_mask_predict_matches_reference(berts, abnet, seed, max_iterations):
    rng = random.Random(seed)
    model = load_network(abnet)
    config = SearchConfig(
        beam=rng.choice([1, 3, 6]),
        mask_pred_iter=max_iterations,
        min_len=rng.randrange(4),
        max_len_b=rng.choice([4, 30]),
        lenpen=rng.uniform(0, 2),
        length_weight=seed % 2,
        retain_iter_history=True,
    )
    sources = rng.sample(load_validation_ids(berts, "de").to_arrays(), 4)
    requests = [SearchRequest(source, np.zeros(0), (), PAIR) for source in sources]
    results = MaskPredictGenerator([model], config).generate(requests)
    for source, hypotheses in zip(sources, results, strict=True):
        for actual, expected in zip(hypotheses, run_reference_mask_predict(model, source, config), strict=True):
            assert actual.tokens.tolist() == expected.tokens
            assert len(actual.iteration_history) == expected.iteration_count
            assert actual.score == pytest.approx(expected.score, abs=1e-3)


def test_overfitted_model_reproduces_detokenized_references(berts, abnet):
    references = [line.lower() for line in read_lines(berts / "train.en")]
    result = run_command("generate", berts / "bin", "--scoring sacrebleu --path", abnet)
    hypotheses = result.get_texts()
    assert sacrebleu.corpus_bleu(hypotheses, [references]).score > 85
    assert "with beam=4" in result.last_line
    assert "case:lc" in result.stdout
    assert len(set(hypotheses) & set(references)) > 12

    assert run_command("translate", "--path", abnet, "--input", berts / "train.de").stdout.splitlines() == hypotheses
    assert TransformerModel.from_pretrained(abnet).translate(read_lines(berts / "train.de")) == hypotheses
    int8_result = run_command("generate", berts / "bin", "--cpu --int8 --path", abnet)
    assert sacrebleu.corpus_bleu(int8_result.get_texts(), [references]).score > 80


def test_scores_and_iteration_history_are_consistent_and_independent_of_batching(berts, abnet):
    flags = f"{berts}/bin --gen-subset valid --nbest 2 --lenpen 0 --retain-iter-history"
    result = run_command("generate", flags, "--path", abnet)
    assert_same_hypotheses(run_command("generate", flags, "--path", abnet, "--batch-size 1"), result)
    assert_same_hypotheses(run_command("generate", flags, f"--path {abnet}:{abnet}"), result)

    score, subwords = result.get_lines("H")[0][0]
    (token_score_field,) = result.get_lines("P")[0][0]
    token_scores = [float(token_score) for token_score in token_score_field.split()]
    assert float(score) == pytest.approx(sum(token_scores), abs=0.01)
    assert float(score) < 0
    assert len(token_scores) == len(subwords.split()) + 1

    best_hypothesis_lines = result.stdout.split("\nH-0")[1].splitlines()
    history = [line.split("\t")[1] for line in best_hypothesis_lines if line.startswith("E-0_")]
    assert len(history) > 1
    assert history[-1] == subwords


def test_input_longer_than_bert_position_limit_is_rejected(abnet, tmp_path):
    input_path = write_lines(tmp_path / "long", ["gut", "a " * 96])
    message = get_error_message("translate", "--path", abnet, "--input", input_path)
    assert "line 2: 97 tokens, where the limit is 96" in message


@pytest.mark.parametrize(
    "flag", ["--sampling", "--no-repeat-ngram-size 2", "--prefix-size 1", "--score-reference", "--print-alignment"]
)
def test_autoregressive_search_flag_is_rejected(berts, abnet, flag):
    assert "mask-predict" in get_error_message("generate", berts / "bin", "--path", abnet, flag)
