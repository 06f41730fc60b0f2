"""Releasing the resident pages of memory-mapped weights, which are not needed after the weights are packed."""

import ctypes
import mmap
import sys

from torch import Tensor

_MAPPED_STATE_ATTRIBUTE = "_mapped_state"
_MADVISE = ctypes.CDLL(None).madvise


def mark_mapped(parameter: Tensor) -> None:
    """Mark `parameter` as memory-mapped, which the caller guarantees. Modifying or moving it invalidates the mark."""
    setattr(parameter, _MAPPED_STATE_ATTRIBUTE, (parameter.data_ptr(), parameter._version))


def is_mapped(parameter: Tensor) -> bool:
    """Return whether `parameter` is frozen, memory-mapped from a checkpoint, and unmodified."""
    state = parameter.data_ptr(), parameter._version
    return getattr(parameter, _MAPPED_STATE_ATTRIBUTE, None) == state and not parameter.requires_grad


def release_pages(parameter: Tensor, rows: slice = slice(None)) -> None:
    """Release the pages of `parameter[rows]`, which the OS reads again on demand.

    This does nothing unless `is_mapped(parameter)`, because releasing a page discards modifications to it.
    """
    if not is_mapped(parameter) or sys.platform != "linux":
        return
    view = parameter.data[rows]
    # Round inward, because the first and last pages may be shared with adjacent tensors.
    start = -(-view.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (view.data_ptr() + view.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        _MADVISE(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
