"""An adapter file: some adapters' tensors in the safetensors format, with a description in its header."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from fairseq.checkpoints.checkpoint import METADATA_KEY
from fairseq.errors import UserError
from fairseq.modules.adapter_spec import has_extended_adapters
from fairseq.utils.files import open_model_output
from fairseq.utils.serialization import Key, from_record, to_record

FORMAT_VERSION = 3
_BASE_FORMAT_VERSION = 2  # written unless an adapter is a plug-in or scaled LoRA
SUFFIX = ".safetensors"


@dataclass(frozen=True)
class AdapterFile:
    parent_fingerprint: Annotated[str | None, Key("parent")]  # None if converted from a peft directory
    adapters: Annotated[dict[str, dict[str, Any]], Key("adapters")]  # the registry's entries
    trained_pairs: Annotated[list[tuple[str, str]], Key("trained")]  # the directions that they were trained on
    vocabularies: Annotated[dict[str, dict[str, str]], Key("added")]  # dictionary and subword model, by language
    tensors: Annotated[dict[str, Tensor], Key("tensors")]
    # For each adapter, the fingerprints of those that it was trained over. Format version 1 has none.
    bases: Annotated[dict[str, dict[str, str]], Key("bases")] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "AdapterFile":
        from safetensors import SafetensorError, safe_open

        if not path.is_file():
            raise UserError(f"there is no adapter file {path}")
        try:
            with safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {})[METADATA_KEY])
                if (version := description.pop("format_version")) > FORMAT_VERSION:
                    raise UserError(f"{path} has format version {version}, which needs a newer fairseq-adapters")
                expected_checksum = description.pop("checksum") if version > 1 else None
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                if expected_checksum not in (None, _compute_checksum(description, tensors)):
                    raise UserError(f"{path} is damaged: checksum mismatch; copy or export it again")
                return from_record(cls, description | {"tensors": tensors})
        except UserError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"{path} is damaged, cut short or not written by `fairseq-adapters export`") from None

    def save(self, path: Path) -> None:
        from safetensors.torch import save

        description = to_record(self)
        del description["tensors"]
        checksum = _compute_checksum(description, self.tensors)
        version = FORMAT_VERSION if has_extended_adapters(self.tensors) else _BASE_FORMAT_VERSION
        header = {METADATA_KEY: json.dumps(description | {"format_version": version, "checksum": checksum})}
        with open_model_output(path) as temporary_path:
            temporary_path.write_bytes(save(self.tensors, header))


def _compute_checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(description, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(key.encode(), checksum))
    return checksum
