"""A checkpoint file: upstream's envelope, plus the key `fairseq_adapters`."""

import argparse
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq.checkpoints.formats import transformers_config
from fairseq.checkpoints.formats.checksums import Checksums, match_checksums, read_checksums
from fairseq.checkpoints.formats.peft_files import is_peft_directory, locate_base_model
from fairseq.checkpoints.formats.torch_files import load_torch_file
from fairseq.checkpoints.formats.upstream_names import convert_legacy_tensors
from fairseq.checkpoints.formats.upstream_objects import replace_stubs
from fairseq.checkpoints.migration import migrate_record
from fairseq.config.flags import format_flag
from fairseq.config.model import ArchitectureConfig
from fairseq.config.presets import PRESETS
from fairseq.errors import UserError
from fairseq.modules.adapter_spec import has_extended_adapters

METADATA_KEY = "fairseq_adapters"
FORMAT_VERSION = 4
_BASE_FORMAT_VERSION = 3  # written unless an adapter is a plug-in or scaled LoRA

# Settings of upstream's that change what a model computes, which this package would silently ignore.
_UNSUPPORTED_SETTINGS = ("adaptive_softmax_cutoff", "adaptive_input", "no_cross_attention", "cross_self_attention")


class DamagedCheckpointError(UserError):
    """The file is truncated, fails a checksum, or is not a checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]
    checksums: Checksums = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Never runs code from the file. A zip archive's tensors are memory-mapped, and read on first use."""
        if transformers_config.is_transformers_model(path):
            has_adapter = is_peft_directory(path)  # `load_model` applies it
            base_path = locate_base_model(path) if has_adapter else path
            settings, metadata = transformers_config.read_transformers_config(
                base_path, has_adapter and base_path == path
            )
            return cls(path, create_envelope(settings, {}, metadata))
        if not path.is_file():
            raise UserError(f"there is no checkpoint file {path}")
        try:
            storages: list[torch.UntypedStorage] = []
            content = load_torch_file(path, storages)
            checksums = read_checksums(path, storages) if storages else {}
            if isinstance(content, dict) and METADATA_KEY not in content:
                replace_stubs(content)
        except (UserError, PermissionError):
            raise
        except Exception as error:  # a corrupt file can raise almost any exception type
            raise DamagedCheckpointError(f"{path} is damaged, cut short or not a checkpoint") from error
        if not isinstance(content, dict) or "model" not in content or not (content.get("cfg") or content.get("args")):
            raise UserError(f"{path} is not a fairseq checkpoint: it lacks a model or its settings")
        if (version := content.get(METADATA_KEY, {}).get("format_version", 0)) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, which needs a newer fairseq-adapters")
        return cls(path, content, checksums)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Empty for a checkpoint of upstream or of the original fork."""
        return migrate_record(self.content[METADATA_KEY]) if METADATA_KEY in self.content else {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The model's and the task's settings in one dictionary, by flag name."""
        config = self.content.get("cfg") or {"model": self.content["args"]}
        model, task = _flatten_section(config.get("model")), _flatten_section(config.get("task"))
        # In a section, `_name` is the value of --arch or --task.
        names = {"arch": model.get("arch") or model.get("_name"), "task": task.get("_name") or model.get("task")}
        return {name: value for name, value in (task | model | names).items() if value is not None}

    @cached_property
    def architecture(self) -> ArchitectureConfig:
        if re.fullmatch(r"transformer_\d+_\d+\w*", self.settings.get("arch", "")):  # NLLB's presets; sizes are stored
            self.settings["arch"] = "transformer"
        if self.settings.get("arch") not in PRESETS:
            raise UserError(f"{self.path} holds a {self.settings.get('arch')} model; only Transformers are supported")
        for name in _UNSUPPORTED_SETTINGS:
            if self.settings.get(name):
                raise UserError(f"{self.path} was trained with {format_flag(name)}, which is not supported")
        return ArchitectureConfig.from_values(self.settings).resolve_preset()

    @cached_property
    def stored_weights(self) -> dict[str, Tensor]:
        """The `model` entry as it is in the file, verified on first use."""
        self._verify_tensors(self.content["model"].values(), "weights")
        return self.content["model"]

    def verify_all_tensors(self) -> None:
        """Also verify the optimizer state, which is twice as large as the weights and which only training reads."""
        _ = self.stored_weights
        entries = (self.content.get("last_optimizer_state") or {}).get("state", {}).values()
        self._verify_tensors((value for entry in entries for value in entry.values()), "optimizer state")

    def _verify_tensors(self, values: Iterable[object], description: str) -> None:
        if not match_checksums((value for value in values if isinstance(value, Tensor)), self.checksums):
            raise DamagedCheckpointError(
                f"{self.path} is damaged: checksum mismatch in its {description}; use another copy or checkpoint"
            )

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The original fork's parents hold random adapters, which their forward pass skips."""
        is_adapted = self.settings.get("finetune", False)
        # Format 4 has only current names, and a plug-in's parameter may be named like a legacy tensor.
        is_current = self.metadata.get("format_version", 0) > _BASE_FORMAT_VERSION
        weights = self.stored_weights if is_current else convert_legacy_tensors(self.stored_weights)
        if "finetune" not in self.settings and (name := next((name for name in weights if ".adapters." in name), None)):
            raise UserError(f"{self.path} has the tensor {name}, from another program's adapters; save it without them")
        return {name: tensor for name, tensor in weights.items() if is_adapted or ".adapters." not in name}

    def compute_fingerprint(self) -> str:
        parent = self.metadata.get("published")
        digest = hashlib.sha256(f"{parent['name']} {parent['revision']}".encode() if parent else b"")
        for tensor in {tensor.data_ptr(): tensor for _, tensor in sorted(self.weights.items())}.values():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


def _flatten_section(section: Any, prefix: str = "") -> dict[str, Any]:
    """Runs configured through Hydra nest `embed_dim` under `encoder`."""
    flat: dict[str, Any] = {}
    for name, value in (vars(section) if isinstance(section, argparse.Namespace) else section or {}).items():
        flat |= _flatten_section(value, f"{name}_") if name in ("encoder", "decoder") else {prefix + name: value}
    return flat


def create_envelope(settings: dict[str, Any], weights: dict[str, Tensor], metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of every checkpoint. Upstream supplies defaults for the settings that `args` lacks."""
    version = FORMAT_VERSION if has_extended_adapters(weights) else _BASE_FORMAT_VERSION
    sections = {"model": settings["arch"], "task": settings["task"]}
    return {
        "args": argparse.Namespace(**settings),
        "cfg": {section: argparse.Namespace(**settings, _name=name) for section, name in sections.items()},
        "model": weights,
        "criterion": None,
        "task_state": {},
        METADATA_KEY: {**metadata, "format_version": version},
    }


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    """Not atomic: `path` is the temporary file of `replacing` or `open_model_output`."""
    with path.open("wb") as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:  # on a full disk, torch's failure to close its archive masks the OSError
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
