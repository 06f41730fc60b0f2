"""Selecting the device and precision, and configuring CPU threads and the memory allocator."""

import ctypes
import platform
from collections.abc import Callable, Sequence

import torch

from fairseq.config.device import DeviceConfig, SpeedConfig
from fairseq.errors import UserError, is_out_of_memory
from fairseq.ops.backend import Backend

# The maximum token counts of a micro-batch on a CPU.
_MICRO_BATCH_TOKENS = 1800
_LARGE_MODEL_MICRO_BATCH_TOKENS = 700


def count_usable_gpus(config: DeviceConfig) -> int:
    return torch.cuda.device_count() if not config.cpu and torch.cuda.is_available() else 0


def choose_device(config: DeviceConfig, index: int = 0) -> torch.device:
    return torch.device("cuda", index) if count_usable_gpus(config) else torch.device("cpu")


def choose_precision(config: DeviceConfig, device: torch.device, *, training: bool, int8: bool = False) -> torch.dtype:
    if int8 and config.has_explicit_precision:
        raise UserError("choose one of --fp32, --bf16, --fp16 and --int8")
    if int8:
        return torch.int8
    if config.fp16:
        return torch.float16
    if config.bf16 or (training and not config.fp32 and has_native_bf16(device)):
        return torch.bfloat16
    return torch.float32


def choose_inference_precision(
    config: DeviceConfig, speed: SpeedConfig, device: torch.device, exceeds_float16: bool = False
) -> torch.dtype:
    """An explicit precision flag takes precedence over the precision that --fast would select.

    `exceeds_float16` says that the model's activations may overflow in float16.
    """
    if speed.fast and not (speed.int8 or config.has_explicit_precision):
        if device.type == "cuda":
            return torch.bfloat16 if has_native_bf16(device) else torch.float32 if exceeds_float16 else torch.float16
        from fairseq.ops.cpu.matmul import has_fast_int8  # Numba takes a second to import

        return torch.int8 if has_fast_int8() and config.backend in (None, "cpu") else torch.float32
    return choose_precision(config, device, training=False, int8=speed.int8)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def describe_backend(backend: Backend) -> str:
    device, precision = backend.device, backend.frozen_precision
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    return f"{hardware}, with {str(precision).removeprefix('torch.')} matmuls and the {backend.name} back end"


def configure_allocator() -> None:
    """Make glibc reuse large freed blocks. By default it unmaps them, so every new tensor incurs page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(arena_max, 1)  # the arenas of other threads unmap regardless
        mallopt(trim_threshold, -1)


def count_micro_batches(token_count: int, is_large_model: bool, device: torch.device) -> int:
    """Return the number of micro-batches for a batch. On a CPU, smaller ones are as fast and need less memory."""
    if device.type != "cpu":
        return 1
    max_tokens = _LARGE_MODEL_MICRO_BATCH_TOKENS if is_large_model else _MICRO_BATCH_TOKENS
    return -(-token_count // max_tokens)


def run_with_oom_retry[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]], batch: Sequence[Item]
) -> list[Result]:
    """Return `function(batch)`. After an out-of-memory error, retry recursively on each half of `batch`."""
    try:
        return function(batch)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or len(batch) == 1:
            raise
    midpoint = len(batch) // 2
    return run_with_oom_retry(function, batch[:midpoint]) + run_with_oom_retry(function, batch[midpoint:])


def limit_thread_count(process_count: int) -> None:
    """Divide torch's thread count by `process_count`, the number of processes that share the cores."""
    torch.set_num_threads(max(torch.get_num_threads() // process_count, 1))


def count_parallel_batches(backend: Backend) -> int:
    """Return the number of batches to decode concurrently. The GIL limits the speedup beyond 8 threads."""
    return 1 if backend.is_asynchronous else min(torch.get_num_threads(), 8)
