"""Flags for the loss."""

from dataclasses import dataclass
from typing import ClassVar

from fairseq.config.flags import ConfigSection, flag
from fairseq.errors import UserError

MASKED_LOSS = "label_smoothed_length_cross_entropy"


@dataclass(frozen=True)
class CriterionConfig(ConfigSection):
    """Loss"""

    is_model_dependent: ClassVar[bool] = True

    criterion: str = flag(
        "cross_entropy", "the loss", choices=["cross_entropy", "label_smoothed_cross_entropy", MASKED_LOSS]
    )
    label_smoothing: float = flag(0.0, "the probability spread over the other tokens", at_least=0, at_most=1)
    sentence_avg: bool = flag(False, "divide the gradient by sentences instead of tokens")

    def validate(self) -> None:
        if self.label_smoothing and self.criterion == "cross_entropy":
            raise UserError("--label-smoothing needs --criterion label_smoothed_cross_entropy")


@dataclass(frozen=True)
class MaskedLossConfig(ConfigSection):
    """Loss for mask-predict"""

    length_loss_factor: float = flag(1.0, "the length loss's weight; AB-Net's original code has 0.1", at_least=0)
    source_noise: float = flag(0.0, "the fraction of each source to corrupt; that code has 0.1", at_least=0, at_most=1)
