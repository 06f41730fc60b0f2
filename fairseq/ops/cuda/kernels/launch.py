"""Launching a kernel on the device of its tensors."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], anchor: Tensor, /, *arguments: Any, **constants: Any) -> None:
    """`anchor` is the kernel's first argument. Triton alone would use the current device, whichever that is."""
    with torch.cuda.device(anchor.device.index if anchor.is_cuda else -1):
        kernel[grid](anchor, *arguments, **constants, enable_fp_fusion=True)  # whose default varies by release
