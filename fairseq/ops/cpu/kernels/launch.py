"""Compiling kernels, and calling them on torch tensors with torch's thread count."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fairseq.ops.cpu.kernels.cache import KernelCache
from fairseq.ops.cpu.kernels.openmp import run_parallel
from fairseq.ops.cpu.kernels.simd import HAS_FP16_CONVERSION, LANES

# A kernel uses threads if one of its first two arrays has at least this many elements.
_MIN_THREADED_SIZE = 1 << 15
# If the first array has at least this many, each thread gets several tasks, for load balancing.
_MIN_BALANCED_SIZE = 1 << 18
_TASKS_PER_THREAD = 4

# Numba invalidates its cache only when a function's own file changes, so the cached name includes this checksum.
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit_inline = numba.njit(forceinline=True, **_JIT_OPTIONS)
jit_function = numba.njit(**_JIT_OPTIONS)  # for large functions, where inlining would only slow compilation

_kernel_function: Any


def _run_kernel(thread_count: int, task_count: int, *arguments: Any) -> None:
    if run_parallel(_kernel_function, thread_count, task_count, arguments):  # noqa: F821 (`Kernel` binds it)
        raise MemoryError  # the only exception that a kernel can raise


class Kernel:
    """Wraps `function(task_index, task_count, output, ...)`, which computes one task's partition of the output.

    It is compiled on first use, and cached on disk. Callers omit the first two arguments, and may pass tensors for
    arrays.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        entry_globals = globals() | {"_kernel_function": numba.njit(function, **_JIT_OPTIONS)}
        entry = FunctionType(_run_kernel.__code__, entry_globals)
        entry.__qualname__ = f"{function.__name__}_{_SOURCE_CHECKSUM:08x}"
        self._compiled = numba.njit(entry, nogil=True, no_cfunc_wrapper=True)
        with suppress(RuntimeError):  # there may be no writable cache directory
            self._compiled._cache = KernelCache(entry)

    def __call__(self, *arguments: Any) -> None:
        record_call((self, arguments))
        self.run([to_array(value) if isinstance(value, Tensor) else value for value in arguments])

    def run(self, arrays: Sequence[Any]) -> None:
        size = arrays[0].size
        is_threaded = size >= _MIN_THREADED_SIZE or arrays[1].size >= _MIN_THREADED_SIZE
        thread_count = torch.get_num_threads() if is_threaded else 1
        is_balanced = thread_count > 1 and size >= _MIN_BALANCED_SIZE
        task_count = _TASKS_PER_THREAD * thread_count if is_balanced else thread_count
        self._compiled(thread_count, task_count, *arrays)


KernelCall = tuple[Any, tuple[Any, ...]]  # an object with a `run` method, and its arguments
_recorded_calls: ContextVar[list[KernelCall] | None] = ContextVar("recorded_calls", default=None)


@contextmanager
def record_calls() -> Iterator[list[KernelCall]]:
    """Yield a list that collects the kernel calls that this thread makes inside the context."""
    calls: list[KernelCall] = []
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def record_call(call: KernelCall) -> None:
    if (calls := _recorded_calls.get()) is not None:
        calls.append(call)


def is_recording() -> bool:
    return _recorded_calls.get() is not None


def to_array(tensor: Tensor) -> Any:
    """Return a NumPy view of `tensor`, with bfloat16 as uint16 and float16 as int16, as `simd` expects."""
    dtype = tensor.dtype
    if dtype is torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    array = tensor.numpy()  # kernels run with autograd off, so `numpy()` accepts a parameter
    return array.view(np.int16) if dtype is torch.float16 else array


def get_max_task_count() -> int:
    return _TASKS_PER_THREAD * torch.get_num_threads()


def can_use_kernels(tensor: Tensor, width: int = LANES) -> bool:
    """Return whether the kernels support the device and dtype of `tensor`, and row slices of `width` elements."""
    return tensor.is_cpu and width % LANES == 0 and (HAS_FP16_CONVERSION or tensor.dtype != torch.float16)


def draw_seed(dropout: float) -> int:
    """Draw a dropout seed from torch's generator, so that `torch.manual_seed` makes it reproducible."""
    return int(torch.randint(1 << 31, ())) if dropout else 0


@jit_inline
def get_task_range(count: int, task_index: int, task_count: int) -> range:
    """Return the indices, out of `count`, that task `task_index` processes."""
    return range(count * task_index // task_count, count * (task_index + 1) // task_count)


@jit_inline
def round_up(count: int, multiple: int = LANES) -> int:
    return (count + multiple - 1) // multiple * multiple
