"""Writing a direction's LoRA adapters as one peft adapter."""

import logging
import re
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from fairseq.checkpoints.exporters.json_files import write_json
from fairseq.checkpoints.exporters.routed_model import RoutedModel
from fairseq.checkpoints.external_weights import has_pretrained_weights
from fairseq.checkpoints.formats.peft_files import CONFIG_NAME, TENSOR_PREFIX, WEIGHT_FILE_NAMES, LoraUpdate
from fairseq.checkpoints.formats.tensor_files import write_safetensors
from fairseq.errors import UserError

logger = logging.getLogger(__name__)


def write_peft_adapter(routed: RoutedModel, directory: Path, base_name: str | None) -> None:
    """`base_name` is the value of --base-model."""
    module_names, updates = [], {}
    for our_name, _, layer_updates in routed.iterate_linear_layers():
        module_names.append(name := routed.get_transformers_name(routed.task.architecture.arch, our_name))
        if layer_updates and len((update := _combine_updates(layer_updates)).down):
            updates[name] = update
    if not updates:
        raise UserError("the model has no LoRA adapter for peft; export the whole model with --format transformers")
    revision = None
    if base_name is None:
        base_name, revision = _get_parent_name(routed)
    rank, rank_pattern = _split_default({name: len(update.down) for name, update in updates.items()})
    alpha, alpha_pattern = _split_default({name: _compute_alpha(update) for name, update in updates.items()})
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "inference_mode": True,
        "target_modules": _shorten_target_names(list(updates), module_names),
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": alpha,
        "alpha_pattern": alpha_pattern,
    }
    write_json(directory / CONFIG_NAME, config)
    tensors: dict[str, Tensor] = {}
    for name, (down, up, _) in updates.items():
        tensors |= {f"{TENSOR_PREFIX}{name}.lora_A.weight": down, f"{TENSOR_PREFIX}{name}.lora_B.weight": up}
    write_safetensors(directory / WEIGHT_FILE_NAMES[0], tensors)


def _combine_updates(updates: list[LoraUpdate]) -> LoraUpdate:
    """Concatenate stacked adapters along the rank, and drop the zero padding of an imported peft adapter."""
    scale = updates[0].scale
    down = torch.cat([update.down for update in updates])
    up = torch.cat([update.up * (update.scale / scale) for update in updates], dim=1)
    is_used = down.any(dim=1) | up.any(dim=0)
    return LoraUpdate(down[is_used], up[:, is_used], scale)


def _compute_alpha(update: LoraUpdate) -> float:
    return int(update.alpha) if update.alpha.is_integer() else update.alpha


def _split_default(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the most common value, and a peft pattern for each module that has another."""
    default = mode(values.values())
    return default, {re.escape(name): value for name, value in values.items() if value != default}


def _shorten_target_names(target_names: list[str], module_names: list[str]) -> list[str]:
    """Return only the names' last parts, such as q_proj, if those select the same modules among `module_names`."""
    suffixes = {name.rpartition(".")[2] for name in target_names}
    selected_names = [name for name in module_names if name.rpartition(".")[2] in suffixes]
    return sorted(suffixes) if selected_names == target_names else target_names


def _get_parent_name(routed: RoutedModel) -> tuple[str, str | None]:
    """Return the name and the revision under which transformers loads the weights that the adapters apply to."""
    spec = routed.task.pretrained
    if spec is None or not has_pretrained_weights(routed.model, spec):
        raise UserError(
            "peft needs a base model in transformers' format, and this parent was trained here; use --format "
            "transformers, which merges the adapter, or export the parent in that format and name it with --base-model"
        )
    source = routed.locate_parent_files()
    if source.revision:
        return source.name, source.revision
    name = str(Path(source.name).resolve())
    logger.warning(f"{CONFIG_NAME} has the local path {name} as its base model; --base-model records another name")
    return name, None
