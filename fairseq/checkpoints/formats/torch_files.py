"""Loading a file that torch.save wrote, in either of its formats, without running code from it."""

import argparse
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairseq.checkpoints.formats.torch_legacy_files import ForbiddenGlobalError, load_legacy_file
from fairseq.checkpoints.formats.upstream_objects import STUB_GLOBALS
from fairseq.errors import UserError


def _get_allowed_globals() -> dict[str, Any]:
    """Return by qualified name the types in upstream's settings, the NumPy types of --eval-bleu, and the stubs."""
    numpy_builders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
    dtype_classes = [type(np.dtype(code)) for code in "ilqfd?"]
    plain_types = [argparse.Namespace, defaultdict, bool, bytes, dict, float, int, list, str, tuple]
    allowed = [*plain_types, np.ndarray, np.dtype, *numpy_builders, *dtype_classes]
    return {
        **{f"{item.__module__}.{item.__qualname__}": item for item in allowed},
        **{f"numpy.core.multiarray.{builder.__name__}": builder for builder in numpy_builders},  # NumPy 1's names
        **STUB_GLOBALS,
    }


def is_zip_archive(path: Path) -> bool:
    """Test the first bytes of `path`, as torch does. A non-zip file's tensors may contain a zip end marker."""
    with path.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"


def load_torch_file(path: Path, mapped_storages: list[torch.UntypedStorage] | None = None) -> Any:
    """Return the content of `path` on the CPU. A zip archive's tensors are memory-mapped, and others are read.

    Each storage that is mapped is appended to `mapped_storages`.
    Raises UserError if the file refers to a class or function that is not allowed.
    A corrupt file can raise almost any exception type.
    """

    def keep_on_cpu(storage: Any, _location: str) -> Any:
        if mapped_storages is not None:
            mapped_storages.append(storage)
        return storage

    allowed_globals = _get_allowed_globals()
    try:
        if not is_zip_archive(path):
            return load_legacy_file(path, allowed_globals)
        with torch.serialization.safe_globals([(item, name) for name, item in allowed_globals.items()]):
            return torch.load(path, map_location=keep_on_cpu, weights_only=True, mmap=True)
    except ForbiddenGlobalError as error:
        name = error.args[0]
    except pickle.UnpicklingError as error:
        if not (match := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise
        name = match[1]
    raise UserError(f"{path} is refused: loading its {name:.200} object could run code")
