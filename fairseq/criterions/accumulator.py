"""Running the loss on batches, and summing it for each language pair."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq.criterions.cross_entropy import CrossEntropyCriterion, LossSums
from fairseq.data.examples import Examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.translation_model import TranslationModel
from fairseq.ops.transfer import to_device


class LossAccumulator:
    """Loss sums for each pair, which stay on the device until they are read."""

    def __init__(self, pairs: Sequence[RoutedPair], device: torch.device) -> None:
        self.pairs, self.device = list(pairs), device
        self._losses = torch.zeros(len(pairs), 2, device=device)
        self._counts = np.zeros((len(pairs), 2), np.float32)

    def add_batch(
        self, model: TranslationModel, criterion: CrossEntropyCriterion, groups: list[Examples], scale: float = 1.0
    ) -> None:
        """Run the model on `groups`. If gradients are enabled, also accumulate those of `scale` * loss."""
        batch = criterion.build_batch(model, groups)
        device_scale = torch.full((), scale, device=self.device, dtype=torch.float32)
        lang_pair = batch.lang_pair

        def compute_losses() -> Tensor:
            loss, token_losses = criterion(model, batch, lang_pair=lang_pair, scale=device_scale)
            if loss.requires_grad:  # not in validation, nor if --adapter-dropout skipped every trainable adapter
                loss.backward()
            return token_losses

        key = criterion, model.training, model.get_route_key(lang_pair, 0), model.get_route_key(lang_pair, 1)
        token_losses = model.backend.run_graph(key, compute_losses, [*batch.get_tensors(), device_scale])
        start = 0
        for group in groups:
            row, token_count = self.pairs.index(group.lang_pair), len(group.target.tokens)
            self._losses[row].add_(token_losses[start : start + token_count].sum(0))
            self._counts[row] += token_count, len(group.target.lengths)
            start += token_count

    def clear(self) -> None:
        self._losses.zero_()
        self._counts.fill(0)

    def as_tensor(self) -> Tensor:
        """Return [pairs * 4], in the order of the fields of `LossSums`."""
        return torch.cat([self._losses, to_device(self._counts, self.device)], 1).flatten()

    def decode_sums(self, values: Sequence[float]) -> dict[RoutedPair, LossSums]:
        """`values` has the layout of `as_tensor`."""
        return {pair: LossSums(*values[4 * row : 4 * row + 4]) for row, pair in enumerate(self.pairs)}
