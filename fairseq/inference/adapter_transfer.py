"""Passing adapters to replicas. A request carries only a path, and each replica reads the weights once."""

import pickle
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from fairseq.checkpoints.model_extension import ModelExtension
from fairseq.ops.packed_adapter import PackedAdapter

_replica_adapters: dict[Path, PackedAdapter | ModelExtension] = {}


class AdapterReference:
    """An adapter in a private temporary file that lasts as long as this object. It is unpickled as the adapter."""

    def __init__(self, adapter: PackedAdapter | ModelExtension) -> None:
        self.byte_count = adapter.byte_count
        if isinstance(adapter, ModelExtension):  # the sender also needs its modules, to plan batches
            self.get_model = adapter.get_model
        with tempfile.NamedTemporaryFile(prefix=f"fairseq-adapter-{uuid.uuid4().hex}", delete=False) as file:
            self._path = Path(file.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            pickle.dump(adapter, file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_adapter, (self._path,)


def _load_adapter(path: Path) -> PackedAdapter | ModelExtension:
    """Loading an adapter drops those whose references are gone, so the sender's cache bounds this one."""
    if path not in _replica_adapters:
        for removed_path in [other for other in _replica_adapters if not other.exists()]:
            del _replica_adapters[removed_path]
        _replica_adapters[path] = pickle.loads(path.read_bytes())
    return _replica_adapters[path]
