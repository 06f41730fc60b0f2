"""Creating the criterion, and checking that it matches the architecture."""

from collections.abc import Mapping
from typing import Any

from fairseq.config.criterion import MASKED_LOSS, CriterionConfig, MaskedLossConfig
from fairseq.config.flags import refuse_flags
from fairseq.config.model import ArchitectureConfig
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.masked_length import MaskedLengthCriterion
from fairseq.errors import UserError


def create_criterion(
    config: CriterionConfig, masking: MaskedLossConfig, architecture: ArchitectureConfig, defaults: Mapping[str, Any]
) -> CrossEntropyCriterion:
    """`defaults` supplies the flags that are not explicit, as a checkpoint's settings do in fairseq-validate."""
    is_mask_predict = architecture.decodes_in_parallel
    config = config.with_defaults(({"criterion": MASKED_LOSS} if is_mask_predict else {}) | dict(defaults))
    if is_mask_predict != (config.criterion == MASKED_LOSS):
        raise UserError(
            f"--criterion {config.criterion} does not go with --arch {architecture.arch}: "
            f"the presets for mask-predict and {MASKED_LOSS} require each other"
        )
    if is_mask_predict:
        return MaskedLengthCriterion(config, masking.with_defaults(defaults))
    refuse_flags(masking.explicit_names, f"goes only with --criterion {MASKED_LOSS}")
    return CrossEntropyCriterion(config)
