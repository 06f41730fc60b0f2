"""A bottleneck adapter for each sentence, selected by an index on the device.

The weights are reached through a table of addresses, so they are not copied, and their sizes may differ.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.backend import Bottleneck
from fairseq.ops.cuda.kernels.heads import multiply
from fairseq.ops.cuda.kernels.launch import launch

_ENTRY_SIZE = tl.constexpr(7)
_TILE_BYTES = 16384


@triton.jit
def _load_pointer(address, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _apply_bottlenecks(
    Stream, OutStream, OutInputs, RouteIndex, Table, epsilon,
    BEAM: tl.constexpr, WIDTH: tl.constexpr, SIZE_MULTIPLE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = OutInputs.dtype.element_ty
    beams, units = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_S)
    rows, row_mask = (tl.program_id(0) * BEAM + beams).to(tl.int64) * WIDTH, beams < BEAM
    entry = Table + tl.load(RouteIndex + tl.program_id(0)) * _ENTRY_SIZE
    size = tl.load(entry).to(tl.int32) // SIZE_MULTIPLE * SIZE_MULTIPLE  # which tells the compiler the alignment
    has_norm, unit_mask = tl.load(entry + 1) != 0, units < size
    norm_weight, norm_bias = _load_pointer(entry + 1, tl.float32), _load_pointer(entry + 2, tl.float32)
    down, down_bias = _load_pointer(entry + 3, DTYPE), _load_pointer(entry + 4, DTYPE)
    up, up_bias = _load_pointer(entry + 5, DTYPE), _load_pointer(entry + 6, DTYPE)

    # The moments are taken around each row's first element, so that a large mean does not cancel the variance.
    shift = tl.load(Stream + rows, row_mask, other=0.0)
    sums, square_sums = tl.zeros([16, BLOCK], tl.float32), tl.zeros([16, BLOCK], tl.float32)
    for block in range(0, WIDTH, BLOCK):
        columns = block + tl.arange(0, BLOCK)[None, :]
        mask = row_mask & (columns < WIDTH)
        values = tl.where(mask, tl.load(Stream + rows + columns, mask, other=0.0) - shift, 0.0)
        sums, square_sums = sums + values, square_sums + values * values
    mean = tl.sum(sums, 1)[:, None] / WIDTH
    inverse_std = tl.rsqrt(tl.maximum(tl.sum(square_sums, 1)[:, None] / WIDTH - mean * mean, 0.0) + epsilon)
    mean, inverse_std = tl.where(has_norm, mean + shift, 0.0), tl.where(has_norm, inverse_std, 1.0)

    hidden = tl.zeros([16, BLOCK_S], tl.float32)
    for block in range(0, WIDTH, BLOCK):
        columns = block + tl.arange(0, BLOCK)[None, :]
        values = (tl.load(Stream + rows + columns, row_mask & (columns < WIDTH), other=0.0) - mean) * inverse_std
        values *= tl.load(norm_weight + columns, columns < tl.where(has_norm, WIDTH, 0), other=1.0)
        values += tl.load(norm_bias + columns, columns < tl.where(has_norm, WIDTH, 0), other=0.0)
        weights = tl.load(down + units[:, None] * WIDTH + columns, unit_mask[:, None] & (columns < WIDTH), other=0.0)
        hidden += multiply(values, tl.trans(weights))
    hidden = tl.maximum(hidden + tl.load(down_bias + units, unit_mask, other=0.0).to(tl.float32)[None, :], 0.0)

    for block in range(0, WIDTH, BLOCK):
        outputs = block + tl.arange(0, BLOCK)
        mask, offsets = row_mask & (outputs[None, :] < WIDTH), rows + outputs[None, :]
        weight_mask = (outputs[:, None] < WIDTH) & unit_mask[None, :]
        weights = tl.load(up + outputs[:, None] * size + units[None, :], weight_mask, other=0.0)
        bias = tl.load(up_bias + outputs, outputs < tl.where(size > 0, WIDTH, 0), other=0.0).to(tl.float32)
        values = tl.load(Stream + offsets, mask, other=0.0) + multiply(hidden, tl.trans(weights)) + bias[None, :]
        tl.store(OutStream + offsets, values, mask)
        tl.store(OutInputs + offsets, values, mask)


def get_table_entry(adapter: Bottleneck | None) -> tuple[int, ...]:
    """The bottleneck size, and the addresses of the weights. Size 0 is the identity."""
    if adapter is None:
        return (0,) * _ENTRY_SIZE.value
    norm = (0, 0) if adapter.norm is None else (adapter.norm.weight.data_ptr(), adapter.norm.bias.data_ptr())
    tensors = adapter.down.matrix, adapter.down.bias, adapter.up.matrix, adapter.up.bias
    return len(adapter.down.matrix), *norm, *(tensor.data_ptr() for tensor in tensors)


def apply_bottlenecks(
    stream: Tensor,
    outputs: tuple[Tensor, Tensor],
    route_index: Tensor,
    table: Tensor,
    sizes: Sequence[int],
    epsilon: float,
) -> None:
    """Write the new stream, and its copy in the weights' dtype, to `outputs`. `table` has an entry for each route."""
    size_block = max(16, triton.next_power_of_2(max(sizes)))
    constants = {
        "BEAM": len(stream) // len(route_index),
        "WIDTH": stream.shape[1],
        "SIZE_MULTIPLE": math.gcd(16, *sizes),
        "BLOCK_S": size_block,
        "BLOCK": min(128, _TILE_BYTES // (size_block * outputs[1].itemsize)),
    }
    launch(_apply_bottlenecks, (len(route_index),), stream, *outputs, route_index, table, epsilon, **constants)
