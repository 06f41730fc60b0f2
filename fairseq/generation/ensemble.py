"""Combining the predictions of several models."""

from collections.abc import Sequence

import torch
from torch import Tensor


def combine_logits(model_logits: Sequence[Tensor], temperature: float = 1.0) -> Tensor:
    """Return the logits of the mean of the models' probabilities. Each tensor is [rows, classes]."""
    if temperature != 1:
        model_logits = [logits.float() / temperature for logits in model_logits]
    if len(model_logits) == 1:
        return model_logits[0]
    return torch.stack([logits.log_softmax(1, dtype=torch.float32) for logits in model_logits]).logsumexp(0)
