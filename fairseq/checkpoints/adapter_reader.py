"""Reading adapter files for a loaded parent without modifying it, so that their adapters' names cannot collide."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fairseq.checkpoints.adapter_file import AdapterFile
from fairseq.checkpoints.adapter_loading import (
    extend_task,
    read_adapters,
    require_same_parent,
    require_same_shapes,
    require_same_tensors,
)
from fairseq.checkpoints.adapter_packing import PackedAdapters, list_stacks, pack_adapters
from fairseq.checkpoints.loading import LoadedModel
from fairseq.checkpoints.model_extension import ModelExtension
from fairseq.checkpoints.weights import compute_parent_fingerprint
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel, parse_adapter_name
from fairseq.modules.adapter_spec import read_adapter_specs
from fairseq.modules.transformer_layer import TransformerLayer
from fairseq.tasks.adapter_bases import compute_fingerprints, get_adapter_name, require_same_base
from fairseq.tasks.task import Task

_PARENT_NAME = Path("the model")  # in error messages


class AdapterReader:
    """Thread-safe. It hashes the parent once."""

    def __init__(self, parent: LoadedModel, wrap_weights: Callable[[Any], Any] | None) -> None:
        """`wrap_weights` returns what a direction carries in place of a `PackedAdapter` or a `ModelExtension`."""
        self._parent, self._wrap_weights, model = parent, wrap_weights or (lambda weights: weights), parent.model
        self._fingerprint, self._adapter_fingerprints = compute_parent_fingerprint(model), compute_fingerprints(model)

    @torch.inference_mode(False)
    def read(self, path: Path) -> LoadedModel:
        """Return a model whose directions are those that `--adapters path` gives, and carry the file's weights."""
        model, extension = self._parent.model, None
        file = read_adapters(path, self._parent.task, model)
        task, parent_names = self._extend_task(file, path), self._parent.task.adapters.entries
        tensors = {key: tensor for key, tensor in file.tensors.items() if parse_adapter_name(key) not in parent_names}
        has_plugins = any(spec.is_plugin for spec in read_adapter_specs(tensors).values())
        # A packed adapter applies last, so it cannot be the base of a plug-in.
        if unpacked := {key: tensor.clone() for key, tensor in tensors.items() if has_plugins or ".layers." not in key}:
            extension = self._wrap_weights(ModelExtension(unpacked))
            model = extension.get_model(model)
            parameters = model.named_adapter_parameters(file.adapters.keys() - parent_names)
            require_same_shapes(parameters, unpacked, path)
        packed = _pack_tensors(model, {key: tensors[key] for key in tensors.keys() - unpacked.keys()}, path)
        packed = {key: self._wrap_weights(adapter) for key, adapter in packed.items()}
        return replace(self._parent, task=task, model=model, packed_adapters=packed, extension=extension)

    def _extend_task(self, file: AdapterFile, path: Path) -> Task:
        """Apply the checks of `load_adapter_files`."""
        source_paths = dict.fromkeys(self._parent.task.adapters.entries, _PARENT_NAME)
        require_same_parent(file, path, lambda: self._fingerprint, _PARENT_NAME)
        require_same_tensors(self._parent.model, file, path, source_paths)
        task, new_names = extend_task(self._parent.task, file, path), file.adapters.keys() - source_paths.keys()
        task.adapters.require_base_kinds()
        source_paths |= dict.fromkeys(new_names, path)
        for name, expected in file.bases.items():
            # The adapters of one file come from one checkpoint, so they match each other.
            fingerprints = {part: value for part, value in expected.items() if get_adapter_name(part) in new_names}
            require_same_base(task.adapters, name, expected, fingerprints | self._adapter_fingerprints, source_paths)
        return task


def _pack_tensors(model: TranslationModel, tensors: Mapping[str, Tensor], path: Path) -> PackedAdapters:
    modules_by_path, dtype = dict(model.named_modules()), model.backend.activation_dtype
    adapters: dict[tuple[TransformerLayer, str], nn.Module] = {}
    parameters: dict[str, nn.Parameter] = {}
    for adapter_path, spec in read_adapter_specs(tensors).items():
        layer_path, _, name = adapter_path.partition(".adapters.")
        if isinstance(layer := modules_by_path.get(layer_path), TransformerLayer):
            adapters[layer, name] = spec.create_adapter(layer)
            parameters.update(adapters[layer, name].named_parameters(adapter_path))
    require_same_shapes(parameters, tensors, path)
    for key, parameter in parameters.items():
        parameter.data = tensors[key].float()
    packed = pack_adapters(list_stacks(model), adapters, dtype)
    for parameter in parameters.values():  # the modules have reference cycles, which would delay freeing the weights
        parameter.data = torch.empty(0)
    if not all(adapter.is_finite for adapter in packed.values()):
        raise UserError(f"{path} has weights that are NaN, or too large for {dtype}")
    return packed
