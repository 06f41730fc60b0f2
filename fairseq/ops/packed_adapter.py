"""Adapters that are inputs of a batch instead of modules of the model, so that each row can have different ones.

A site is the index of a linear layer, or of a layer's bottleneck, in its stack. A kernel reads a row's address, which
points to an adapter's table, and the table's entry for the site, which points to the weights.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq.ops.transfer import to_device

PANEL_WIDTH = 16  # a matrix is stored as [outputs / PANEL_WIDTH, inputs, PANEL_WIDTH]
SIZE_FIELD, NORM_FIELD, ADDRESS_FIELD = range(ENTRY_SIZE := 3)
NORM_EPSILON = 1e-5
_MIN_CAPACITY = 64  # all ranks and bottleneck sizes up to this share a recorded step
_PLACEMENT_LOCK = threading.Lock()


class SiteWeights(NamedTuple):
    """LoRA adds up(down(x)) to a linear layer's output, and a bottleneck adds up(relu(down(norm(x)))) to x."""

    down: Tensor  # [size, inputs]
    up: Tensor  # [outputs, size]
    biases: tuple[Tensor, ...] = ()  # only a bottleneck has them: those of `down` and of `up`
    has_norm: bool = False  # a layer norm without parameters


class AdapterCapacity(NamedTuple):
    """The constants of a recorded step or a graph. It applies to all adapters within these limits."""

    depth: int = 0  # the number of adapters that a row passes through
    rank: int = 0
    bottleneck_size: int = 0

    def include(self, *others: "AdapterCapacity") -> "AdapterCapacity":
        return AdapterCapacity(*map(max, zip(self, *others, strict=True)))


NO_CAPACITY = AdapterCapacity()


def _pad_size(size: int) -> int:
    return size + -size % PANEL_WIDTH


def _compute_capacity(sizes: Sequence[int]) -> int:
    return max(1 << (max(sizes) - 1).bit_length(), _MIN_CAPACITY) if sizes else 0


def _pad_tensor(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape == shape:
        return tensor
    return F.pad(tensor, [n for old, new in zip(tensor.shape[::-1], shape[::-1], strict=True) for n in (0, new - old)])


class PackedAdapter:
    """One adapter's weights for one stack, in one buffer. They do not change, and are compared by identity."""

    def __init__(self, entries: np.ndarray, values: Tensor, capacity: AdapterCapacity) -> None:
        """`entries` is [sites, ENTRY_SIZE], with offsets in `values` as addresses. An unused site has size 0."""
        self.entries, self.values, self.capacity = entries, values, capacity
        self._table: Tensor | None = None

    @classmethod
    def from_sites(cls, sites: Mapping[int, SiteWeights], site_count: int, dtype: torch.dtype) -> Self:
        """Each site stores `down`, `up` and the biases. Zeros pad the size and the outputs to whole panels."""
        entries, offset, blocks = np.zeros((site_count, ENTRY_SIZE), np.int64), 0, []
        for site, (down, up, biases, has_norm) in sites.items():
            size, output_count = _pad_size(len(down)), _pad_size(len(up))
            matrices = _pad_tensor(down, size, down.shape[1]), _pad_tensor(up, output_count, size)
            site_blocks = [matrix.view(-1, PANEL_WIDTH, matrix.shape[1]).transpose(1, 2) for matrix in matrices]
            site_blocks += [_pad_tensor(bias, _pad_size(len(bias))) for bias in biases]
            entries[site] = size, has_norm, offset
            offset += sum(block.numel() for block in site_blocks)
            blocks += site_blocks
        values = torch.empty(offset, dtype=dtype)
        for block, destination in zip(blocks, values.split([block.numel() for block in blocks]), strict=False):
            destination.view(block.shape).copy_(block)
        ranks = [len(weights.down) for weights in sites.values() if not weights.biases]
        bottleneck_sizes = [len(weights.down) for weights in sites.values() if weights.biases]
        return cls(entries, values, AdapterCapacity(1, _compute_capacity(ranks), _compute_capacity(bottleneck_sizes)))

    @property
    def byte_count(self) -> int:
        return self.values.nbytes + self.entries.nbytes

    @property
    def is_finite(self) -> bool:
        return not len(self.values) or all(bound.isfinite() for bound in self.values.aminmax())

    def get_address(self, device: torch.device, dtype: torch.dtype) -> int:
        """Return the address of the table. The first call moves the weights to `device`, as `dtype`."""
        with _PLACEMENT_LOCK:
            if self._table is None:
                self.values, table = self.values.to(dtype).to(device), self.entries.copy()
                table[:, ADDRESS_FIELD] = self.values.data_ptr() + table[:, ADDRESS_FIELD] * dtype.itemsize
                self._table = torch.from_numpy(table).to(device)
        if (self.values.device.type, self.values.dtype) != (device.type, dtype):
            raise RuntimeError(f"an adapter in {self.values.dtype} on {self.values.device} cannot run as {dtype}")
        return self._table.data_ptr()

    def unpack_site(self, site: int, input_count: int, output_count: int, has_biases: bool) -> SiteWeights | None:
        """Return the weights of `site` in float32, with a padded size."""
        size, has_norm, offset = self.entries[site].tolist()
        if not size:
            return None
        padded_count = _pad_size(output_count)
        lengths = [size * input_count, padded_count * size, *((size, padded_count) if has_biases else ())]
        down, up, *biases = self.values[offset : offset + sum(lengths)].float().split(lengths)
        down = down.view(-1, input_count, PANEL_WIDTH).transpose(1, 2).flatten(0, 1)
        up = up.view(-1, size, PANEL_WIDTH).transpose(1, 2).flatten(0, 1)[:output_count]
        return SiteWeights(down, up, (biases[0], biases[1][:output_count]) if biases else (), bool(has_norm))


@dataclass(frozen=True, eq=False)
class RowAdapters:
    """The packed adapters of each row of a batch. It keeps their memory allocated."""

    addresses: np.ndarray  # [rows, capacity.depth]: the adapters' tables in the order in which they apply, or 0
    adapters: Mapping[int, PackedAdapter]  # by address
    capacity: AdapterCapacity
    device: torch.device

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Sequence[PackedAdapter]],
        device: torch.device,
        dtype: torch.dtype,
        min_capacity: AdapterCapacity = NO_CAPACITY,
    ) -> Self | None:
        """Return None if no row has an adapter, and `min_capacity` is empty too."""
        if not (min_capacity.depth or any(rows)):
            return None
        address_by_adapter = {adapter: adapter.get_address(device, dtype) for adapter in set().union(*rows)}
        depth = AdapterCapacity(max(map(len, rows), default=0))
        capacity = min_capacity.include(depth, *(adapter.capacity for adapter in address_by_adapter))
        padded_rows = [[*map(address_by_adapter.get, row), *[0] * (capacity.depth - len(row))] for row in rows]
        adapters = {address: adapter for adapter, address in address_by_adapter.items()}
        return cls(np.array(padded_rows, np.int64).reshape(-1, capacity.depth), adapters, capacity, device)

    def list_rows(self) -> list[tuple[PackedAdapter, ...]]:
        return [tuple(self.adapters[address] for address in row if address) for row in self.addresses.tolist()]

    def select_rows(self, indices: np.ndarray) -> Self:
        addresses = self.addresses[indices]
        used_addresses = self.adapters.keys() & addresses.ravel().tolist()
        return replace(self, addresses=addresses, adapters={key: self.adapters[key] for key in used_addresses})

    def repeat_rows(self, counts: np.ndarray | int, row_capacity: int = 0) -> Self:
        """Repeat row i `counts[i]` times, and append rows without adapters up to `row_capacity`."""
        addresses = self.addresses.repeat(counts, 0)
        if row_capacity > len(addresses):
            addresses = np.pad(addresses, ((0, row_capacity - len(addresses)), (0, 0)))
        return replace(self, addresses=addresses)

    @cached_property
    def table(self) -> Tensor:
        """`addresses` on the device. A recorded or captured function reads only this attribute and `capacity`."""
        return to_device(self.addresses, self.device)
