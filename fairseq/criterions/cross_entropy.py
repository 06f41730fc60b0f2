"""Cross-entropy, with or without label smoothing, and its metrics."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Annotated, Any

from torch import Tensor

from fairseq.config.criterion import CriterionConfig
from fairseq.data.examples import Examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.batch import Batch
from fairseq.models.translation_model import TranslationModel
from fairseq.utils.serialization import Key


@dataclass(frozen=True)
class LossSums:
    loss: Annotated[float, Key("loss")] = 0.0  # in nats
    nll_loss: Annotated[float, Key("nll_loss")] = 0.0
    token_count: Annotated[float, Key("tokens")] = 0
    sentence_count: Annotated[float, Key("sentences")] = 0

    def __add__(self, other: "LossSums") -> "LossSums":
        return LossSums(*(left + right for left, right in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class CrossEntropyCriterion:
    config: CriterionConfig

    def build_batch(self, model: TranslationModel, groups: Sequence[Examples]) -> Batch:
        """The host's part of the loss: `__call__` reads only the batch's tensors, so a graph can capture it."""
        return Batch.from_examples(groups, model.device, model.backend)

    def __call__(
        self, model: TranslationModel, batch: Batch, *, lang_pair: RoutedPair, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scaled total loss, and [target rows, 2]: each token's loss and negative log-likelihood."""
        hidden = model(batch, lang_pair=lang_pair)
        output_weights = model.get_decoder(lang_pair).get_output_projection(lang_pair).projection.get_weights()
        return model.backend.compute_loss(hidden, output_weights, batch.labels, self.config.label_smoothing, scale)

    def get_settings(self) -> dict[str, Any]:
        """Return the flag values that a checkpoint stores."""
        return self.config.get_values()

    def get_sample_size(self, sums: LossSums) -> float:
        return sums.sentence_count if self.config.sentence_avg else sums.token_count

    def compute_metrics(self, sums: LossSums) -> dict[str, float]:
        """Return the metrics under upstream's log keys. Losses are in bits."""
        nll_per_token = sums.nll_loss / sums.token_count / math.log(2)
        metrics = {"loss": sums.loss / self.get_sample_size(sums) / math.log(2)}
        if self.config.criterion != "cross_entropy" or self.config.sentence_avg:
            metrics["nll_loss"] = nll_per_token
        return metrics | {"ppl": 2 ** min(nll_per_token, 1000)}
