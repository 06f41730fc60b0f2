"""AB-Net's training objective: the masked-token and length loss, and the masking noise."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from abnet_support import PAIR, compute_logits, load_network, load_validation_ids
from helpers import CPU

from fairseq.config.criterion import MASKED_LOSS, CriterionConfig, MaskedLossConfig
from fairseq.criterions.masked_length import MaskedLengthCriterion
from fairseq.data import noise
from fairseq.data.data_bin import DataBin
from fairseq.data.examples import Examples
from fairseq.models.batch import PackedTokens
from fairseq.utils.ragged import Ragged

LABEL_SMOOTHING = 0.1
LENGTH_LOSS_WEIGHT = 0.3


def compute_reference_loss(model, source, target):
    is_masked = noise.create_fixed_mask(target)
    encoder_kv, length_logits = model.encode_source(PackedTokens.from_ragged(source, CPU), lang_pair=PAIR)
    inputs = Ragged(np.where(is_masked, model.target_dictionary.mask, target.tokens), target.lengths)
    logits = compute_logits(model, model.decoder(PackedTokens.from_ragged(inputs, CPU), encoder_kv, lang_pair=PAIR))
    labels = torch.from_numpy(target.tokens[is_masked])
    token_loss = F.cross_entropy(logits[is_masked], labels, label_smoothing=LABEL_SMOOTHING, reduction="sum")
    length_loss = F.cross_entropy(length_logits, torch.from_numpy(target.lengths), reduction="sum")
    return token_loss + LENGTH_LOSS_WEIGHT * length_loss


def test_loss_and_gradients_match_reference(berts, abnet):
    model = load_network(abnet).requires_grad_(True)
    source = load_validation_ids(berts, "de")
    target = load_validation_ids(berts, "en")
    criterion = MaskedLengthCriterion(
        CriterionConfig(MASKED_LOSS, LABEL_SMOOTHING), MaskedLossConfig(LENGTH_LOSS_WEIGHT)
    )
    batch = criterion.build_batch(model, [Examples(PAIR, source, target, 0)])
    loss, token_losses = criterion(model, batch, lang_pair=PAIR, scale=torch.ones(()))
    loss.backward()
    actual_gradients = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()

    expected_loss = compute_reference_loss(model, source, target)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert token_losses[:, 0].sum().item() == pytest.approx(expected_loss.item(), rel=1e-5)
    expected_loss.backward()
    for actual_gradient, parameter in zip(actual_gradients, model.parameters(), strict=True):
        assert (actual_gradient - parameter.grad).abs().max() < 1e-3 * max(1, parameter.grad.abs().max())


def test_noise_has_expected_distribution(berts):
    dictionary = DataBin.open(berts / "bin").load_dictionary("en")
    rng = np.random.default_rng(0)
    sentence_count, length = 5000, 20
    original_id = len(dictionary) - 1
    sentences = Ragged(np.full(sentence_count * length, original_id), np.full(sentence_count, length))

    # The number of masked tokens is uniform in [1, length], and every index is equally likely.
    is_masked = noise.sample_mask(sentences.lengths, rng)
    mask_count_histogram = np.bincount(is_masked.reshape(-1, length).sum(1))
    assert mask_count_histogram[0] == 0
    assert len(mask_count_histogram) == length + 1
    assert mask_count_histogram[1:].min() > 190
    assert is_masked.reshape(-1, length).mean(0) == pytest.approx(0.525, abs=0.03)

    tokens = noise.corrupt_tokens(sentences, is_masked, dictionary, rng).tokens
    assert (tokens[~is_masked] == original_id).all()
    assert set(tokens).isdisjoint(dictionary.specials)
    assert np.mean(tokens[is_masked] == dictionary.mask) == pytest.approx(0.8, abs=0.015)
    assert np.mean(tokens[is_masked] == original_id) == pytest.approx(0.1, abs=0.015)

    span_mask_counts = noise.sample_span_mask(sentences.lengths, 0.1, rng).reshape(-1, length).sum(1)
    assert set(span_mask_counts) == {2, 3}
    assert np.mean(span_mask_counts == 2) == pytest.approx(0.2, abs=0.02)
    assert noise.sample_span_mask(np.array([1, 1]), 0.1, rng).all()
