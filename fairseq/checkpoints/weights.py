"""Moving tensors between a model and a checkpoint, under upstream's names."""

import copy
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.formats.tensor_files import have_same_values
from fairseq.errors import UserError
from fairseq.models.stacks import LayerStack
from fairseq.models.translation_model import TranslationModel, parse_adapter_name
from fairseq.modules.adapter_spec import read_adapter_specs
from fairseq.modules.embeddings import SinusoidalPositions
from fairseq.modules.transformer_layer import TransformerLayer
from fairseq.ops.pages import release_pages
from fairseq.optim.adam import Moments

# Upstream's markers, and the stale copies of encoder weights that its 0.12.2 wrote.
_NOT_WEIGHTS = re.compile(r"(?!.*\.adapters\.).*(\.version|\._float_tensor|\.(in_proj|out_proj|fc1|fc2)_(weight|bias))")


_VOCABULARY_KEY = re.compile(r"(?P<stack>.*)\.adapters\.(?P<language>[^.]+)\.embed_tokens\.weight")


def create_adapters(model: TranslationModel, weights: Mapping[str, Tensor]) -> None:
    """Add the adapters and vocabularies that `weights` has and `model` lacks. Their values are not loaded."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for key, tensor in weights.items():
        if (match := _VOCABULARY_KEY.fullmatch(key)) and tensor.dim() == 2:
            stack = modules.get(match["stack"])
            if isinstance(stack, LayerStack) and match["language"] not in stack.adapters:
                stack.add_vocabulary(match["language"], len(tensor))
    for path, spec in read_adapter_specs(weights).items():
        layer_path, _, name = path.partition(".adapters.")
        layer = modules.get(layer_path)
        if isinstance(layer, TransformerLayer) and name not in layer.adapters:
            layer.adapters[name] = spec.create_adapter(layer)
            if spec.is_plugin:
                _require_same_shapes(spec.type_name, dict(layer.adapters[name].named_parameters(path)), weights, path)


def _require_same_shapes(
    type_name: str, parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor], path: str
) -> None:
    """A plug-in's code may have changed since it was trained."""
    stored_shapes = {(key, tensor.shape) for key, tensor in weights.items() if key.startswith(f"{path}.")}
    if differences := stored_shapes ^ {(key, parameter.shape) for key, parameter in parameters.items()}:
        raise UserError(
            f"the adapter type {type_name} does not match the stored tensors at {min(differences)[0]}; "
            "give --user-dir the version of the module that it was trained with"
        )


def create_output_bias(model: TranslationModel, weights: Mapping[str, Tensor]) -> None:
    """Add a bias to the output layer if `weights` has one, as Marian's do."""
    if (bias := weights.get("decoder.output_projection.bias")) is not None:
        output: Any = model.get_submodule("decoder.output_projection")
        output.bias = nn.Parameter(torch.empty(len(bias))) if output.bias is None else output.bias


def load_weights(model: TranslationModel, checkpoint: Checkpoint) -> None:
    """Load the weights into a new model. The checkpoint determines its adapters and its embeddings' row counts."""
    create_adapters(model, weights := checkpoint.weights)
    create_output_bias(model, weights)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key in weights:
        if key not in parameters and not _NOT_WEIGHTS.fullmatch(key):
            raise UserError(f"{checkpoint.path} has the tensor {key}, from a feature that is not supported")
    first_keys: dict[nn.Parameter, str] = {}
    for key in filter(weights.__contains__, parameters):
        first_key = first_keys.setdefault(parameters[key], key)
        if not have_same_values(weights[key], weights[first_key]):
            raise UserError(
                f"{checkpoint.path}: {key} and {first_key} differ, but its settings say that they are shared"
            )
    for key, parameter in model.named_parameters():
        if key not in weights and parameter in model.external_parameters:
            continue
        if key not in weights:
            raise UserError(f"{checkpoint.path} lacks the tensor {key}")
        shape = weights[key].shape
        if shape != (len(parameter) or shape[0], *parameter.shape[1:]):
            raise UserError(f"{checkpoint.path}: {key} is {list(shape)}, but its settings say {list(parameter.shape)}")
        # A copy, because another process may overwrite the memory-mapped file.
        parameter.data = weights[key].to(torch.float32, copy=True)


def get_model_weights(model: TranslationModel) -> dict[str, Tensor]:
    """Use upstream's names: a shared module under every pair, in one storage. An adapter is listed only once."""
    host_tensors = {
        parameter: parameter.detach().to("cpu", copy=parameter.requires_grad)  # not as a view of the flat buffer
        for parameter in model.parameters()
        if parameter.requires_grad or parameter not in model.external_parameters
    }
    first_names = dict(model.named_parameters())
    weights = {
        name: host_tensors[parameter]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter in host_tensors and (name in first_names or ".adapters." not in name)
    }
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LayerStack):
            weights[f"{name}.version"] = torch.tensor([3.0])
        elif isinstance(module, SinusoidalPositions):
            weights[f"{name}._float_tensor"] = torch.zeros(1)
    return weights


def compute_parent_fingerprint(model: TranslationModel) -> str:
    """Hash the non-adapter parameters, so a parent and its fine-tuned checkpoints have the same fingerprint."""
    digest = hashlib.sha256()
    for key, parameter in sorted(model.named_parameters()):
        if parse_adapter_name(key) is None:
            digest.update(key.encode())
            digest.update(parameter.detach().cpu().contiguous().numpy().data)
            release_pages(parameter)
    return digest.hexdigest()[:16]


def get_preserved_tensors(parent: Checkpoint) -> dict[str, Tensor]:
    """Return the parent's tensors that `get_model_weights` would not reproduce bit for bit."""
    preserved = {
        name: tensor
        for name, tensor in parent.weights.items()
        if _NOT_WEIGHTS.fullmatch(name) or (tensor.dtype != torch.float32 and ".adapters." not in name)
    }
    return copy.deepcopy(preserved)  # unlike cloning, this keeps shared storage shared


def _list_parameters_in_stored_order(model: TranslationModel, weights: dict[str, Tensor]) -> list[nn.Parameter]:
    """Optimizer state is indexed by the order in which parameters first appear among the weights."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return list(dict.fromkeys(parameters[name] for name in weights if name in parameters))


def encode_moments(
    model: TranslationModel, weights: dict[str, Tensor], moments: dict[nn.Parameter, Moments]
) -> dict[str, Any]:
    order = _list_parameters_in_stored_order(model, weights)
    state = {
        index: {
            "step": entry.step,
            "exp_avg": entry.exp_avg.to("cpu", copy=True),
            "exp_avg_sq": entry.exp_avg_sq.to("cpu", copy=True),
        }
        for index, parameter in enumerate(order)
        if (entry := moments.get(parameter))
    }
    return {"state": state, "param_groups": [{"params": list(range(len(order)))}]}


def read_moments(model: TranslationModel, checkpoint: Checkpoint) -> dict[nn.Parameter, Moments]:
    """The result is empty if the checkpoint has no Adam state that matches the model."""
    stored = checkpoint.content.get("last_optimizer_state") or {"state": {}, "param_groups": []}
    order = _list_parameters_in_stored_order(model, checkpoint.weights)
    entries = [stored["state"].get(index) for group in stored["param_groups"] for index in group["params"]]
    sizes = [parameter.numel() for parameter in order]
    if any(entry and "exp_avg_sq" not in entry for entry in entries):
        return {}
    if len(entries) == 1 and entries[0] and entries[0]["exp_avg"].numel() == sum(sizes):  # upstream's --fp16 is flat
        chunks = zip(entries[0]["exp_avg"].split(sizes), entries[0]["exp_avg_sq"].split(sizes), strict=True)
        entries = [{"step": entries[0]["step"], "exp_avg": first, "exp_avg_sq": second} for first, second in chunks]
    if len(entries) != len(order):
        return {}
    return {
        parameter: Moments(
            int(entry["step"]),
            *(entry[name].reshape_as(parameter).to(parameter, copy=True) for name in ("exp_avg", "exp_avg_sq")),
        )
        for parameter, entry in zip(order, entries, strict=True)
        if entry
    }
