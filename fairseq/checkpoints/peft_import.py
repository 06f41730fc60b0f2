"""Converting a peft adapter to our LoRA, which has factors for every matrix of a layer, with one rank and one alpha.

A matrix with a lower rank or without an update is padded with zeros in both factors. Each factor's gradient is
proportional to the other factor, so training leaves the padding at zero.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from fairseq.checkpoints.adapter_file import AdapterFile
from fairseq.checkpoints.external_weights import has_pretrained_weights
from fairseq.checkpoints.formats.peft_files import CONFIG_NAME, MERGE_REMEDY, LoraUpdate, PeftAdapter
from fairseq.checkpoints.formats.tensor_files import read_tensors
from fairseq.checkpoints.formats.transformers_names import MODEL_PREFIX, to_transformers_name
from fairseq.checkpoints.formats.transformers_weights import compute_fingerprint
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.linear import Linear, LoRA
from fairseq.modules.transformer_layer import TransformerLayer
from fairseq.tasks.adapter_registry import AdapterRegistry
from fairseq.tasks.task import Task
from fairseq.utils.pretrained_files import PretrainedFiles
from fairseq.utils.serialization import to_record

logger = logging.getLogger(__name__)

type Updates = Mapping[nn.Module, LoraUpdate]  # by the linear layer that each one changes


def read_peft_updates(path: Path, task: Task, model: TranslationModel) -> Updates:
    """Read the peft directory `path`, and verify that it is for `model`."""
    if task.architecture.is_single_pair:
        raise UserError(f"{path} is a peft adapter, which --arch {task.architecture.arch} does not support")
    adapter = PeftAdapter.load(path)
    _require_same_base(adapter, task, model)
    updates_by_name = {name.removeprefix(MODEL_PREFIX): update for name, update in adapter.updates.items()}
    updates: dict[nn.Module, LoraUpdate] = {}
    unmatched_names = set(updates_by_name)
    for name, linear in _iterate_linear_layers(model):
        if update := updates_by_name.get(name):
            if (shape := [len(update.up), update.down.shape[1]]) != list(linear.weight.shape):
                raise UserError(
                    f"{path} was trained on another base model ({adapter.base_name}): "
                    f"its {name} is {shape}, and this model's is {list(linear.weight.shape)}"
                )
            updates[linear] = update
            unmatched_names.discard(name)
    if "lm_head" in unmatched_names:
        raise UserError(f"{path} has LoRA on lm_head, which is not supported; {MERGE_REMEDY}")
    if unmatched_names:
        raise UserError(
            f"{path} was trained on another base model ({adapter.base_name}): this model has no {min(unmatched_names)}"
        )
    return updates


def create_padded_lora(layer: TransformerLayer, updates: Updates) -> LoRA | None:
    """Return the adapter that applies `updates` to `layer`, or None if none of them is for that layer."""
    layer_updates = [updates[module] for module in layer.modules() if module in updates]
    if not layer_updates:
        return None
    widest = max(layer_updates, key=lambda update: len(update.down))
    lora = LoRA(layer.get_projections(), len(widest.down), widest.alpha)
    with torch.no_grad():
        for projection, factors in lora.by_projection.items():
            blocks = (factor.zero_().chunk(len(projection.layers)) for factor in (factors.down, factors.up))
            for linear, down, up in zip(projection.layers, *blocks, strict=True):
                if update := updates.get(linear):
                    down[: len(update.down)] = update.down
                    up[:, : len(update.down)] = update.up * (update.scale / factors.scale)
    return lora


def convert_peft_directory(path: Path, task: Task, model: TranslationModel, domain: str | None = None) -> AdapterFile:
    """A peft adapter applies to every direction, so it becomes a domain. The default name is that of its directory."""
    updates = read_peft_updates(path, task, model)
    domain = domain or re.sub(r"^none$|^-|[^\w-]", "_", path.resolve().name)
    registry, (name,) = AdapterRegistry(task.architecture).plan_training(task.pairs, None, {}, domain)
    tensors: dict[str, Tensor] = {}
    for layer_path, layer in model.named_modules():
        if isinstance(layer, TransformerLayer) and (lora := create_padded_lora(layer, updates)):
            tensors |= lora.state_dict(prefix=f"{layer_path}.adapters.{name}.")
    return AdapterFile(None, {name: to_record(registry.entries[name])}, [], {}, tensors, {name: {}})


def _iterate_linear_layers(model: TranslationModel) -> Iterator[tuple[str, Linear]]:
    """Yield the linear layers that LoRA applies to, under transformers' names. A multilingual model repeats names."""
    for path, module in model.named_modules():
        if isinstance(module, Linear) and (match := re.search(r"(en|de)coder\.layers\.\d+\.(?!adapters\.).+", path)):
            yield to_transformers_name(model.architecture.arch, match[0], model.architecture.gated_ffn), module


def _require_same_base(adapter: PeftAdapter, task: Task, model: TranslationModel) -> None:
    """peft records only the name of its base model. A directory is compared by its weights, and a hub name as text."""
    spec, base_name = task.pretrained, adapter.base_name
    if spec is None or not base_name:
        return
    has_same_name = Path(base_name).name.lower() == Path(spec.name).name.lower()
    if not has_pretrained_weights(model, spec):
        if has_same_name:
            logger.warning(f"{adapter.path} was trained on {base_name}: ensure that no training changed those weights")
        return
    if spec.fingerprint is not None and Path(base_name, "config.json").is_file():
        is_same = compute_fingerprint(read_tensors(PretrainedFiles(base_name, None))[0]) == spec.fingerprint
    elif spec.revision and re.fullmatch(r"\w[\w.-]*(/[\w.+-]+)?", base_name):
        is_same = has_same_name
    else:
        is_same = True
        if not has_same_name:
            logger.warning(f"{adapter.path} was trained on {base_name}: ensure that {spec.name} has the same weights")
    if not is_same:
        raise UserError(
            f"{adapter.path} was trained on another base model ({base_name}) than {spec.name}; load it onto that "
            f"model or, if both have the same weights, correct base_model_name_or_path in its {CONFIG_NAME}"
        )
