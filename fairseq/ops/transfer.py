"""Copies between the host and a device that do not wait for the device's queue."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device, capacity: int | None = None, fill: int = 0) -> Tensor:
    """Upload `array`. With `capacity`, its first axis is padded to that length with `fill`."""
    if capacity is not None and capacity > len(array):
        array = np.concatenate([array, np.full((capacity - len(array), *array.shape[1:]), fill, array.dtype)])
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def start_download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Enqueue a copy to the host. The returned function waits for that copy, and not for work enqueued after it."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return copy.numpy
    event = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> np.ndarray:
        event.synchronize()
        return copy.numpy()

    return wait_for_copy
