"""Assigning a back end to a model's layers."""

import torch
from torch import nn

from fairseq.ops.backend import Backend
from fairseq.ops.reference.backend import ReferenceBackend


class BackendModule(nn.Module):
    """A module that computes through `backend`, which `set_backend` assigns."""

    backend: Backend = ReferenceBackend(torch.device("cpu"), torch.float32)


def set_backend(model: nn.Module, backend: Backend) -> None:
    """Move `model` to the back end's device. Its parameters stay float32."""
    for module in model.to(backend.device).modules():
        if isinstance(module, BackendModule):
            module.backend = backend
