"""Memory-mapping, checking and writing a pretrained model's weight files: safetensors or torch's format."""

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fairseq.checkpoints.formats.checksums import verify_archive
from fairseq.checkpoints.formats.torch_files import is_zip_archive, load_torch_file
from fairseq.errors import UserError, format_list
from fairseq.ops.pages import release_pages
from fairseq.utils.pretrained_files import PretrainedFiles, read_json

_WEIGHT_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_MAX_LISTED_TENSORS = 3
_BLOCK_WORDS = 512  # 64-bit words
# Odd, so that a change in any one word changes a block's sum, and distinct, so that swapping two words does too.
_MULTIPLIERS = (2 * np.arange(_BLOCK_WORDS, dtype=np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)


def read_tensors(
    source: PretrainedFiles, file_names: Iterable[str] = _WEIGHT_FILE_NAMES
) -> tuple[dict[str, Tensor], bool]:
    """Return the tensors of `source`, and whether all are memory-mapped, which torch's legacy format prevents."""
    paths = [source.get_file(*file_names)]
    if paths[0].suffix == ".json":
        shard_names = sorted(set(read_json(paths[0]).get("weight_map", {}).values()))
        paths = [source.get_file(Path(name).name) for name in shard_names]
    tensors: dict[str, Tensor] = {}
    are_mapped = True
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                tensors |= _map_safetensors(path)
            else:
                is_zip = is_zip_archive(path)
                are_mapped &= is_zip
                if is_zip and not source.revision:
                    verify_archive(path)
                tensors |= load_torch_file(path)
        except (UserError, PermissionError):
            raise
        except Exception as error:  # a corrupt file can raise almost any exception type
            raise UserError(f"{path} is damaged, truncated or not a weights file") from error
    return tensors, are_mapped


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    """Map `path` directly: `release_pages` needs views of the file, which safetensors does not guarantee."""
    content = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    header_size = int(content[:8].view(torch.int64))
    header, body = json.loads(content[8 : 8 + header_size].numpy().tobytes()), content[8 + header_size :].numpy()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] in _DTYPES:
            start, end = entry["data_offsets"]
            tensors[name] = torch.frombuffer(body[start:end], dtype=_DTYPES[entry["dtype"]]).view(entry["shape"])
        else:  # no parameter has this dtype; an empty placeholder lets the caller reject the tensor by name
            tensors[name] = torch.empty(0)
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Not atomic. Tensors that share their memory are stored as separate copies."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    addresses, separate_tensors = set(), {}
    for name, tensor in tensors.items():
        separate_tensors[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor.contiguous()
        addresses.add(tensor.data_ptr())
    path.touch()
    mode = path.stat().st_mode  # follows the umask, whereas safetensors creates a file that only its owner can read
    try:
        save_file(separate_tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def refuse_unused_tensors(names: Collection[str], model_name: str) -> None:
    if names:
        omitted_count = len(names) - _MAX_LISTED_TENSORS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        raise UserError(
            f"{model_name} has tensors that the model in its config.json does not use: "
            f"{format_list(sorted(names)[:_MAX_LISTED_TENSORS])}{suffix}. "
            "Correct config.json, or save the model without them"
        )


def have_same_values(first: Tensor, second: Tensor) -> bool:
    """Compare the bits as float32, so that NaN equals NaN. Views of the same memory are not read."""
    is_same_view = first.data_ptr() == second.data_ptr() and first.stride() == second.stride()
    return first.shape == second.shape and (
        is_same_view or torch.equal(first.float().view(torch.int32), second.float().view(torch.int32))
    )


def compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return a checksum of every value as float32, whatever the file's format.

    It is the CRC-32 of weighted sums of 4 KiB blocks, which is several times as fast as that of the bytes.
    """
    checksum = 0
    for _, tensor in sorted(tensors.items()):
        values = tensor.detach().float().reshape(-1).numpy()
        blocks, remainder = np.split(values, [len(values) - len(values) % (2 * _BLOCK_WORDS)])
        sums = np.einsum("ij,j->i", blocks.view(np.uint64).reshape(-1, _BLOCK_WORDS), _MULTIPLIERS)
        checksum = zlib.crc32(remainder.data, zlib.crc32(sums.data, checksum))
        release_pages(tensor)
    return checksum


def compute_sampled_digest(tensors: Mapping[str, Tensor], names: Iterable[str]) -> int:
    """Return the CRC-32 of the first values of each tensor in `names`. Some checkpoints record only this."""
    digest = 0
    for name in sorted(names):
        digest = zlib.crc32(tensors[name].flatten()[:4096].float().numpy().tobytes(), digest)
    return digest
