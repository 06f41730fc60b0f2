"""A reader for the non-zip format that torch.save wrote before torch 1.6, which torch reads only by running code.

A file has five pickles: a magic number, a format version, system information, the content, and the keys of its
storages. Each storage follows in the order of those keys, as a little-endian int64 element count and the elements.
"""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC_NUMBER, _FORMAT_VERSION = 0x1950A86A20F9469CFC6C, 1001
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
# Pickle protocol 2 uses Python 2's names.
_PYTHON_2_NAMES = {"__builtin__.long": "builtins.int", "__builtin__.unicode": "builtins.str"}


class ForbiddenGlobalError(pickle.UnpicklingError):
    """A pickle refers to a class or function that is not allowed. The argument is its qualified name."""


def _create_tensor(storage: Tensor, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], *_: object) -> Tensor:
    return storage.as_strided(shape, stride, storage.storage_offset() + offset).detach()


def _get_parameter_data(data: Tensor, *_: object) -> Tensor:
    return data


def _encode_bytes(text: str, encoding: str) -> bytes:
    """Pickle protocol 2 stores bytes as Latin-1 text. Looking up another `encoding` would import its module."""
    if encoding != "latin1":
        raise ValueError(f"expected bytes encoded as latin1, got {encoding!r}")
    return text.encode("latin1")


# The subset of torch's allowlist for zip archives that checkpoints use.
_BASE_GLOBALS: dict[str, Any] = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{str(dtype): dtype for dtype in _STORAGE_DTYPES.values()},
    "torch._utils._rebuild_tensor": _create_tensor,
    "torch._utils._rebuild_tensor_v2": _create_tensor,
    "torch._utils._rebuild_parameter": _get_parameter_data,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "_codecs.encode": _encode_bytes,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Looks globals up in a table and never imports them. Allocates storages as flat, uninitialized tensors."""

    def __init__(self, stream: BinaryIO, allowed_globals: Mapping[str, Any], file_size: int) -> None:
        super().__init__(stream, encoding="utf-8")
        self._allowed_globals = {**_BASE_GLOBALS, **allowed_globals}
        self._unallocated_bytes = file_size
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        qualified_name = _PYTHON_2_NAMES.get(qualified_name, qualified_name.replace("__builtin__.", "builtins."))
        if qualified_name not in self._allowed_globals:
            raise ForbiddenGlobalError(qualified_name)
        return self._allowed_globals[qualified_name]

    def persistent_load(self, persistent_id: Any) -> Tensor:
        _, dtype, key, _device, element_count, view = persistent_id
        if key not in self.storages:
            self._unallocated_bytes -= element_count * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise ValueError(f"storage {key} with {element_count} elements exceeds the file's size")
            self.storages[key] = torch.empty(element_count, dtype=dtype, device="cpu")
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])


def load_legacy_file(path: Path, allowed_globals: Mapping[str, Any]) -> Any:
    """Return the content of `path`, with its tensors on the CPU. `allowed_globals` is keyed by qualified name."""
    file_size = path.stat().st_size
    with path.open("rb") as stream:

        def load_plain_data() -> Any:
            return _RestrictedUnpickler(stream, {}, 0).load()

        if load_plain_data() != _MAGIC_NUMBER or load_plain_data() != _FORMAT_VERSION:
            raise ValueError("the magic number or the format version is not torch's")
        load_plain_data()  # system information
        unpickler = _RestrictedUnpickler(stream, allowed_globals, file_size)
        content, keys = unpickler.load(), load_plain_data()
        if sorted(keys) != sorted(unpickler.storages):
            raise ValueError("the list of storage keys does not match the content")
        for key in keys:
            storage = unpickler.storages[key]
            element_count = int.from_bytes(stream.read(8), "little")
            byte_count = stream.readinto(storage.view(torch.uint8).numpy().data) if element_count else 0
            if element_count != storage.numel() or byte_count != storage.nbytes:
                raise ValueError(f"storage {key} is truncated")
    return content
