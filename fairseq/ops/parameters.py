"""Trainable parameters and their gradients as views of flat float32 buffers."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

_ALIGNMENT = 64  # in elements and in rows
_MAX_UNPADDED_ROWS = 256


def get_padded_row_count(row_count: int) -> int:
    """A vocabulary's matrix is padded with zero rows, because GPUs multiply unaligned sizes several times slower."""
    return row_count if row_count <= _MAX_UNPADDED_ROWS else row_count + -row_count % _ALIGNMENT


def get_gradient(parameter: Tensor) -> Tensor:
    """Return `parameter.grad`, which is allocated if it is None.

    Backward passes add large gradients to it in place. Returning them to autograd would cost two more memory passes.
    """
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class ParameterBuffer:
    def __init__(self, blocks: Sequence[Sequence[nn.Parameter]], device: torch.device) -> None:
        """Move the parameters into the buffer, in order. Those of a block are adjacent, and zeros pad each block."""
        self.spans: dict[Tensor, slice] = {}  # the span of a block's last parameter includes the padding
        size = 0
        for block in blocks:
            padded_size = get_padded_row_count(sum(map(len, block))) * block[0].shape[1:].numel()
            block_end = size + padded_size + -padded_size % _ALIGNMENT
            for parameter in block:
                end = block_end if parameter is block[-1] else size + parameter.numel()
                self.spans[parameter] = slice(size, end)
                size = end
        self.values, self.gradients = torch.zeros(size, device=device), torch.zeros(size, device=device)
        for parameter in chain.from_iterable(blocks):
            parameter.data = self.get_view(self.values, parameter).copy_(parameter.data)
            parameter.grad = self.get_view(self.gradients, parameter)

    def get_view(self, flat: Tensor, parameter: Tensor) -> Tensor:
        """Return the slice of `flat`, a tensor with this buffer's layout, that belongs to `parameter`."""
        return flat.narrow(0, self.spans[parameter].start, parameter.numel()).view(parameter.shape)

    def get_joined_view(self, flat: Tensor, parameters: Sequence[Tensor], row_count: int) -> Tensor | None:
        """Return `row_count` rows of `flat`, starting at `parameters[0]`, or None unless `parameters` are adjacent."""
        if any(parameter not in self.spans for parameter in parameters):
            return None
        start = end = self.spans[parameters[0]].start
        for parameter in parameters:
            if self.spans[parameter].start != end:
                return None
            end += parameter.numel()
        row_shape = parameters[0].shape[1:]
        return flat.narrow(0, start, row_count * row_shape.numel()).view(row_count, *row_shape)
