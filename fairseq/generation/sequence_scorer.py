"""Scoring reference translations in one forward pass, which also yields their cross-attention weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairseq.data.examples import Examples
from fairseq.generation.ensemble import combine_logits
from fairseq.generation.search_types import Hypothesis
from fairseq.models.batch import Batch
from fairseq.models.translation_model import TranslationModel
from fairseq.utils.ragged import Ragged

_EARLY_LAYER_EXPONENT = 0.6


@dataclass(kw_only=True)
class AlignedHypothesis(Hypothesis):
    alignment: np.ndarray  # [tokens, source tokens]: unnormalized weights, more accurate than `attention`


@torch.no_grad()
def score_examples(models: Sequence[TranslationModel], examples: Examples) -> list[Hypothesis]:
    """Return `AlignedHypothesis` objects.

    A score is the mean log-probability. The attention is the last layer's, averaged over heads and models.
    """
    batch, lang_pair = Batch.from_examples([examples], models[0].device), examples.lang_pair
    model_logits, model_weights = [], []
    for model in models:
        decoder = model.get_decoder(lang_pair)
        encoder_kv = model.compute_encoder_kv(batch.source, lang_pair=lang_pair)
        for layer_kv in encoder_kv:
            layer_kv.keeps_weights = True
        states = decoder(batch.decoder_input, encoder_kv, lang_pair=lang_pair)
        model_logits.append(decoder.get_output_projection(lang_pair)(states))
        layer_weights = [layer_kv.weights for layer_kv in encoder_kv if layer_kv.weights is not None]
        model_weights.append(torch.stack([layer_weights[-1], _compute_alignment(layer_weights)], 1))
    logits, weights = combine_logits(model_logits), torch.stack(model_weights).mean(0).cpu().numpy()
    normalizers = models[0].backend.compute_log_normalizers(logits)
    token_scores = (logits.gather(1, batch.labels[:, None])[:, 0] - normalizers).cpu().numpy()
    sentence_scores = Ragged(token_scores, examples.target.lengths).to_arrays()
    sentences = zip(examples.target.to_arrays(), sentence_scores, weights, examples.source.lengths, strict=True)
    hypotheses: list[Hypothesis] = []
    for tokens, scores, padded_weights, source_length in sentences:
        attention, alignment = padded_weights[:, : len(tokens), :source_length]
        mean_score = float(scores.mean())
        hypotheses.append(AlignedHypothesis(tokens, scores, mean_score, attention=attention, alignment=alignment))
    return hypotheses


def _compute_alignment(layer_weights: Sequence[Tensor]) -> Tensor:
    """Combine the layers' cross-attention weights, each [sentences, target tokens, source tokens].

    The first third of the layers attend to the source of the decoder's input token, so they are read one step later.
    The others attend to the source of its output token. The result is a weighted geometric mean of the two groups.
    """
    weights, early_count = torch.stack(list(layer_weights)), round(len(layer_weights) / 3)
    late_weights = weights[early_count:].mean(0)
    if not early_count:
        return late_weights
    early_weights = weights[:early_count].mean(0).roll(-1, 1)
    return early_weights**_EARLY_LAYER_EXPONENT * late_weights ** (1 - _EARLY_LAYER_EXPONENT)
