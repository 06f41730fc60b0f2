"""Numba's on-disk cache, with every failure treated as a cache miss."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps


class _ChecksummedEntries(CompileResultCacheImpl):
    """Numba would link and run corrupt machine code, so each entry carries a checksum."""

    def reduce(self, compile_result: Any) -> tuple[int, bytes]:
        payload = dumps(super().reduce(compile_result))
        return zlib.crc32(payload), payload

    def rebuild(self, target_context: Any, entry: tuple[int, bytes]) -> Any:
        checksum, payload = entry
        return super().rebuild(target_context, pickle.loads(payload)) if zlib.crc32(payload) == checksum else None


class KernelCache(FunctionCache):
    _impl_class = _ChecksummedEntries

    def load_overload(self, argument_types: tuple[Any, ...], target_context: Any) -> Any:
        """Return the cached compile result for `argument_types`, or None to compile it again."""
        try:
            result = super().load_overload(argument_types, target_context)
        except Exception:  # unpickling corrupt data can raise any type
            with suppress(OSError):
                self.flush()  # saving reads the index too, so a corrupt one must be replaced
            return None
        # Two processes that save different signatures concurrently can choose the same file name.
        return result if result and result.signature.args == argument_types else None

    def save_overload(self, argument_types: tuple[Any, ...], compile_result: Any) -> None:
        with suppress(Exception):  # a full disk, or a corrupt index in a read-only directory
            super().save_overload(argument_types, compile_result)
