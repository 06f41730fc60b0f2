"""The loss of a model that decodes by mask-predict: masked target tokens, and the target length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fairseq.config.criterion import MaskedLossConfig
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.data import noise
from fairseq.data.examples import Examples, join_examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.batch import Batch, PackedTokens
from fairseq.models.mask_predict_model import MaskPredictModel
from fairseq.models.translation_model import TranslationModel
from fairseq.ops.backend import IGNORED_LABEL
from fairseq.ops.layout import Layout
from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import Ragged, compute_offsets


@dataclass(frozen=True)
class MaskedBatch(Batch):
    """`labels` covers only the masked tokens."""

    extended_source: Layout  # with the length token in front of each sentence
    masked_rows: Tensor  # [masked tokens]: their rows in `decoder_input`
    loss_weights: Tensor  # [masked tokens, 2]
    target_lengths: Tensor  # [sentences]

    def get_tensors(self) -> list[Tensor]:
        tensors = self.extended_source.table, self.masked_rows, self.loss_weights, self.target_lengths
        return [*super().get_tensors(), *tensors]


@dataclass(frozen=True)
class MaskedLengthCriterion(CrossEntropyCriterion):
    masking: MaskedLossConfig

    def build_batch(self, model: TranslationModel, groups: Sequence[Examples]) -> MaskedBatch:
        """Each masked token's negative log-likelihood is weighted by its sentence's length / masked token count."""
        assert isinstance(model, MaskPredictModel)
        device, (source, target) = model.device, join_examples(groups)
        source, decoder_input, is_masked = self._apply_noise(model, source, target)
        lengths, rows = target.lengths, np.flatnonzero(is_masked)
        masked_counts = np.add.reduceat(is_masked, compute_offsets(lengths), dtype=np.int64)
        weights = np.stack([np.ones(len(rows)), (lengths / masked_counts).repeat(masked_counts)], 1, dtype=np.float32)
        source_capacity, extended_capacity, target_capacity, masked_capacity, sentence_capacity = (
            model.backend.get_capacities(
                len(source.tokens), len(source.tokens) + len(lengths), len(is_masked), len(rows), len(lengths)
            )
        )
        return MaskedBatch(
            groups[0].lang_pair,
            PackedTokens.from_ragged(source, device, source_capacity),
            PackedTokens.from_ragged(decoder_input, device, target_capacity),
            to_device(target.tokens[rows], device, masked_capacity, IGNORED_LABEL),
            Layout.from_lengths(source.lengths + 1, device, extended_capacity),
            to_device(rows, device, masked_capacity),
            to_device(weights, device, masked_capacity),
            to_device(lengths, device, sentence_capacity, IGNORED_LABEL),
        )

    def __call__(
        self, model: TranslationModel, batch: Batch, *, lang_pair: RoutedPair, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A sentence's length loss is added to its first token's loss."""
        assert isinstance(model, MaskPredictModel) and isinstance(batch, MaskedBatch)
        sentence_count, decoder_input = len(batch.target_lengths), batch.decoder_input
        encoder_kv, length_logits = model.encode_source(
            batch.source, lang_pair=lang_pair, extended=batch.extended_source, row_count=sentence_count
        )
        states = model.decoder(decoder_input, encoder_kv, lang_pair=lang_pair).index_select(0, batch.masked_rows)
        # This criterion distributes the smoothing mass over the whole vocabulary, including the label.
        smoothing = self.config.label_smoothing * (1 - 1 / len(model.target_dictionary))
        output_weights = model.decoder.output_projection.projection.get_weights()
        loss, masked_losses = model.backend.compute_loss(
            model.decoder.apply_head(states), output_weights, batch.labels, smoothing, scale
        )
        length_losses = F.cross_entropy(
            length_logits, batch.target_lengths, reduction="none", ignore_index=IGNORED_LABEL
        )
        length_losses = self.masking.length_loss_factor * length_losses

        token_losses = masked_losses.new_zeros(len(decoder_input.tokens), 2)
        token_losses.index_add_(0, batch.masked_rows, masked_losses * batch.loss_weights)
        token_losses[:, 0].index_add_(0, decoder_input.layout.table[2, :sentence_count], length_losses.detach())
        return loss + scale * length_losses.sum(), token_losses

    def _apply_noise(
        self, model: MaskPredictModel, source: Ragged, target: Ragged
    ) -> tuple[Ragged, Ragged, np.ndarray]:
        """Return the source, the decoder's input, and a mask of the target tokens to predict."""
        if not model.training:
            is_masked = noise.create_fixed_mask(target)
            return (
                source,
                Ragged(np.where(is_masked, model.target_dictionary.mask, target.tokens), target.lengths),
                is_masked,
            )
        rng = noise.create_batch_generator()
        if self.masking.source_noise:
            span_mask = noise.sample_span_mask(source.lengths, self.masking.source_noise, rng)
            source = noise.corrupt_tokens(source, span_mask, model.source_dictionary, rng)
        is_masked = noise.sample_mask(target.lengths, rng)
        return source, noise.corrupt_tokens(target, is_masked, model.target_dictionary, rng), is_masked

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | self.masking.get_values()
