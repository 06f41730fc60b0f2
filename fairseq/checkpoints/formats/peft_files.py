"""Reading a LoRA adapter that peft saved: adapter_config.json and adapter_model.*."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fairseq.checkpoints.formats.tensor_files import read_tensors
from fairseq.errors import UserError, format_list
from fairseq.utils.pretrained_files import PretrainedFiles, read_json

CONFIG_NAME = "adapter_config.json"
WEIGHT_FILE_NAMES = "adapter_model.safetensors", "adapter_model.bin"
TENSOR_PREFIX = "base_model.model."
MERGE_REMEDY = "merge it into its base model with peft's merge_and_unload(), and save that to a new directory"

_FACTOR_NAME = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
# Any other setting must be null, false or empty, so that a LoRA variant of a later peft release is refused too.
_ACCEPTED_SETTINGS = {
    # Read below.
    *("peft_type", "base_model_name_or_path", "revision", "bias", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    # They select the modules, which the tensor names also give.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # They do not affect the output of a saved adapter.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("runtime_config", "megatron_core", "qalora_group_size", "merge_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The other methods, such as PiSSA, also change the base model's weights.
_ACCEPTED_INITIALIZATIONS = True, False, None, "gaussian", "eva", "orthogonal", "nora"


class LoraUpdate(NamedTuple):
    """The update `scale * up @ down` to one weight matrix."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float

    @property
    def alpha(self) -> float:
        """`scale` times the rank, without the rounding error of having divided by that rank."""
        return float(f"{self.scale * len(self.down):.12g}")


@dataclass(frozen=True)
class PeftAdapter:
    path: Path
    base_name: str | None  # a hub name or a directory, as peft recorded it
    updates: dict[str, LoraUpdate]  # by the module's name in transformers

    @classmethod
    def load(cls, path: Path) -> "PeftAdapter":
        config = _read_config(path)
        tensors, _ = read_tensors(PretrainedFiles(str(path), None), WEIGHT_FILE_NAMES)
        tensors = {name.removeprefix(TENSOR_PREFIX): tensor for name, tensor in tensors.items()}
        if other_names := sorted(name for name in tensors if not _FACTOR_NAME.fullmatch(name)):
            raise UserError(f"{path} has {other_names[0]}, but only LoRA on linear layers is supported; {MERGE_REMEDY}")
        if not tensors:
            raise UserError(f"{path} has no LoRA tensors")
        module_names = sorted({name.rpartition(".lora_")[0] for name in tensors})
        updates = {name: _read_update(name, tensors, config, path) for name in module_names}
        return cls(path, config.get("base_model_name_or_path"), updates)


def is_peft_directory(path: Path) -> bool:
    return (path / CONFIG_NAME).is_file()


def locate_base_model(path: Path) -> Path:
    """Return the directory or hub name of the base model of the peft directory `path`."""
    if (path / "config.json").is_file():
        return path
    config = _read_config(path)
    name, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    if name and Path(name, "config.json").is_file():
        return Path(name)
    if re.fullmatch(r"t5-\w+", name):  # the first T5 models had no owner in their names
        name = f"google-t5/{name}"
    if not re.fullmatch(r"\w[\w.-]*/[\w.+-]+", name):
        raise UserError(
            f"{path}: base_model_name_or_path is {name!r:.200}, which is not a model's directory or hub name; "
            "name the base model instead, and give this directory with --adapters"
        )
    return Path(f"{name}@{revision}" if revision else name)


def _read_config(directory: Path) -> dict[str, Any]:
    if not is_peft_directory(directory):
        raise UserError(f"{directory} is a directory without peft's {CONFIG_NAME}; name an adapter file or directory")
    config = read_json(path := directory / CONFIG_NAME)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{path}: peft_type is {config.get('peft_type')!s:.60}, but only LORA is supported")
    expected_types: dict[str, Any] = {"rank_pattern": dict, "alpha_pattern": dict, "use_rslora": bool}
    for name, expected_type in (expected_types | {"base_model_name_or_path": str, "revision": str}).items():
        if not isinstance(config.get(name), expected_type | None):
            raise UserError(f"{path}: {name} must be a {expected_type.__name__}, not {config[name]!r:.60}")
    unsupported_names = [name for name, value in config.items() if value and name not in _ACCEPTED_SETTINGS]
    if config.get("bias") not in (None, "none"):
        unsupported_names.append("bias")
    if config.get("init_lora_weights") not in _ACCEPTED_INITIALIZATIONS:
        unsupported_names.append("init_lora_weights")
    if unsupported_names:
        settings = format_list(f"{name}={config[name]!r:.60}" for name in unsupported_names)
        raise UserError(f"{path} sets {settings:.300}, which is not supported; {MERGE_REMEDY}")
    return config


def _read_update(module_name: str, tensors: dict[str, Tensor], config: dict[str, Any], path: Path) -> LoraUpdate:
    rank = _get_module_setting(module_name, config.get("rank_pattern"), config.get("r", 8), path)
    alpha = _get_module_setting(module_name, config.get("alpha_pattern"), config.get("lora_alpha", 8), path)
    down, up = (tensors.get(f"{module_name}.lora_{factor}.weight", torch.empty(0)) for factor in "AB")
    if down.dim() != 2 or up.dim() != 2 or not rank == len(down) == up.shape[1]:
        raise UserError(
            f"{path}: {CONFIG_NAME} gives {module_name} the rank {rank}, "
            f"but its lora_A is {list(down.shape)} and its lora_B is {list(up.shape)}"
        )
    if not (down.isfinite().all() and up.isfinite().all()):
        raise UserError(f"{path}: the factors of {module_name} contain NaN or infinity")
    down, up = (factor.to(torch.float32, copy=True) for factor in (down, up))
    return LoraUpdate(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _get_module_setting(module_name: str, patterns: dict[str, Any] | None, default: object, path: Path) -> float:
    """Return a module's rank or alpha. The first pattern that matches whole trailing parts of its name applies."""
    try:
        values = [value for key, value in (patterns or {}).items() if re.search(rf"(^|\.)({key})$", module_name)]
    except re.error as error:
        raise UserError(f"{path / CONFIG_NAME} has an invalid rank_pattern or alpha_pattern: {error}") from None
    value = values[0] if values else default
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UserError(f"{path / CONFIG_NAME}: r and lora_alpha must be positive numbers, not {value!r:.60}")
    return value
