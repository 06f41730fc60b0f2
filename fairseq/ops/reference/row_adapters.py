"""The formulas of `RowAdapters`, in float32."""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fairseq.ops.packed_adapter import NORM_EPSILON, PackedAdapter, RowAdapters
from fairseq.ops.transfer import to_device


def _iterate_adapters(adapters: RowAdapters) -> Iterator[tuple[PackedAdapter, Tensor]]:
    """Yield each adapter with the indices of its rows, in the order in which they apply."""
    for addresses in adapters.addresses.T:
        for address in np.unique(addresses[addresses != 0]).tolist():
            yield adapters.adapters[address], to_device(np.flatnonzero(addresses == address), adapters.device)


def add_low_ranks(output: Tensor, x: Tensor, adapters: RowAdapters, sites: range, relu: bool) -> Tensor:
    for adapter, rows in _iterate_adapters(adapters):
        for site, block in zip(sites, output.chunk(len(sites), 1), strict=True):
            if weights := adapter.unpack_site(site, x.shape[1], block.shape[1], has_biases=False):
                block[rows] = (block[rows] + x[rows].float() @ weights.down.t() @ weights.up.t()).to(block.dtype)
    return output.relu_() if relu else output


def apply_bottlenecks(stream: Tensor, adapters: RowAdapters, site: int) -> Tensor:
    stream, width = stream.clone(), stream.shape[1]
    for adapter, rows in _iterate_adapters(adapters):
        if weights := adapter.unpack_site(site, width, width, has_biases=True):
            x = F.layer_norm(stream[rows], [width], eps=NORM_EPSILON) if weights.has_norm else stream[rows]
            stream[rows] += F.linear(
                F.linear(x, weights.down, weights.biases[0]).relu_(), weights.up, weights.biases[1]
            )
    return stream
