"""The parts of an adapter file that cannot be packed: the vocabulary of an added language, and plug-ins."""

import copy
import threading
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor

from fairseq.checkpoints.weights import create_adapters
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.backend_module import set_backend
from fairseq.modules.linear import Linear, Projection

_LOCK = threading.Lock()


class ModelExtension:
    """It has a private copy of the parent's modules, which shares the parent's weights, so it runs in its own batch."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        # A matrix is stored once in `tensors` and once prepared for the back end.
        self.byte_count = 2 * sum(tensor.nbytes for tensor in tensors.values())
        self._model: TranslationModel | None = None

    def get_model(self, parent: TranslationModel) -> TranslationModel:
        """Return the copy, which the first call creates. It lacks values for parameters that `tensors` do not fit."""
        with _LOCK:
            if self._model is None:
                self._model = self._create_model(parent)
            return self._model

    @torch.inference_mode(False)
    def _create_model(self, parent: TranslationModel) -> TranslationModel:
        attributes = (value for module in parent.modules() for value in (module, *vars(module).values()))
        layers = (value for value in attributes if isinstance(value, Linear | Projection))
        shared_objects = chain([parent.backend], parent.parameters(), parent.buffers(), layers)
        model = copy.deepcopy(parent, {id(value): value for value in shared_objects})
        create_adapters(model, self.tensors)
        parent_parameters = set(parent.parameters())
        for key, parameter in model.named_parameters():
            if (
                parameter not in parent_parameters
                and key in self.tensors
                and self.tensors[key].shape == parameter.shape
            ):
                parameter.requires_grad_(False).data = self.tensors[key].float()
        set_backend(model.eval(), parent.backend)
        return model
