"""Matmul without gradients, in a chosen precision. The right operand is prepared once and reused."""

import math
import threading
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq.ops.cpu.kernels import matmul as kernels
from fairseq.ops.cpu.kernels.launch import is_recording, to_array
from fairseq.ops.cpu.kernels.packing import pack_panels
from fairseq.ops.cpu.kernels.simd import FEATURES, HAS_BF16, HAS_FP16_CONVERSION, LANES
from fairseq.ops.cpu.kernels.tile import GROUP_WORDS, MAX_WEIGHT_NORM, TILE_COLUMNS, USES_INT16_SUMS, WEIGHT_ZERO_POINT
from fairseq.ops.reference.matmul import PlainMatrix

# Quantizing a large vocabulary's matrix in one chunk would need gigabytes of temporary memory.
_QUANTIZATION_CHUNK_COLUMNS = 32 * TILE_COLUMNS
_NO_SUMS = np.empty(0, np.float32)


def get_output_dtype(precision: torch.dtype) -> torch.dtype:
    """Return the dtype of a matmul's output. For int8 it has 16 bits: memory traffic matters more than precision."""
    if precision != torch.int8:
        return precision
    return torch.float16 if HAS_FP16_CONVERSION else torch.bfloat16


def _compute_max_group_norms(weights: Tensor) -> Tensor:
    """Return the largest L2 norm among the groups (see kernels/tile.py) of each row. `weights` may be overwritten."""
    membership = torch.tensor([[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 1.0]]).repeat(1, GROUP_WORDS)  # [groups, elements]
    padding = -weights.shape[1] % membership.shape[1]
    squares = (F.pad(weights, (0, padding)) if padding else weights).square_()
    squared_norms = membership @ squares.view(-1, membership.shape[1]).t()
    return squared_norms.amax(0).view(len(weights), -1).amax(1).sqrt_()


class PackedMatrix:
    """The interface of `PlainMatrix`, implemented by the Numba kernels, which cast their inputs while packing them.

    In int8, each column of the matrix and each row of the input has its own quantization scale.
    """

    def __init__(
        self,
        matrix: Tensor,
        precision: torch.dtype,
        bias: Tensor | None,
        is_temporary: bool = False,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        inner_size, self._column_count = matrix.shape
        elements_per_word = 4 // precision.itemsize
        panel_count = -(-self._column_count // TILE_COLUMNS)
        word_count = -(-inner_size // (LANES * elements_per_word)) * LANES
        shape = panel_count, word_count, TILE_COLUMNS, elements_per_word
        if is_temporary and not is_recording():
            self._panels = to_array(_get_scratch_tensor(shape, precision))
        else:
            self._panels = to_array(torch.empty(shape, dtype=precision))
        self._dtype = output_dtype or get_output_dtype(precision)
        # Each column's bias, and for int8 its scale and the sum of its dequantized weights.
        self._column_parameters = np.zeros((3, panel_count * TILE_COLUMNS), np.float32)
        if bias is not None:
            self._column_parameters[0, : self._column_count] = bias.numpy()
        if precision == torch.int8:
            self._quantize_and_pack(matrix)
        else:
            is_transposed = matrix.t().is_contiguous()
            pack_panels(self._panels, (matrix.t() if is_transposed else matrix).contiguous(), is_transposed)

    def _quantize_and_pack(self, matrix: Tensor) -> None:
        for start in range(0, self._column_count, _QUANTIZATION_CHUNK_COLUMNS):
            end = start + _QUANTIZATION_CHUNK_COLUMNS
            chunk = matrix.t()[start:end]  # [columns, inner_size]
            scratch = _get_scratch_tensor(chunk.shape, torch.float32)
            scales = torch.abs(chunk, out=scratch).amax(1).clamp_(min=1e-30) / 127
            if USES_INT16_SUMS:
                scales = scales.maximum(_compute_max_group_norms(scratch) / MAX_WEIGHT_NORM)
            quantized = torch.div(chunk, scales[:, None], out=scratch).round_()
            weight_sums = quantized.sum(1) * scales
            self._column_parameters[1:, start : start + len(chunk)] = scales.numpy(), weight_sums.numpy()
            if USES_INT16_SUMS:
                quantized += WEIGHT_ZERO_POINT
            pack_panels(self._panels[start // TILE_COLUMNS : end // TILE_COLUMNS], quantized, True)

    def get_transposed(self) -> None:
        return None

    def prepare_input(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def matmul(self, x: Tensor, relu: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        out = torch.empty(x.shape[0], self._column_count, dtype=dtype or self._dtype)
        kernels.matmul(out, self._panels, self._column_parameters, x.contiguous(), relu, 0, None)
        return out

    def accumulate_gradients(self, x: Tensor, start_column: int, out: Tensor, sums: Tensor | None = None) -> None:
        column_sums = _NO_SUMS if sums is None else sums
        kernels.matmul(out, self._panels, self._column_parameters, x.contiguous(), False, start_column, column_sums)


PreparedMatrix = PlainMatrix | PackedMatrix

_thread_state = threading.local()


def _get_scratch_tensor(shape: tuple[int, ...], precision: torch.dtype) -> Tensor:
    """Return a view of this thread's scratch buffer. Allocating and freeing hundreds would fragment the heap."""
    size = math.prod(shape) * precision.itemsize
    if len(getattr(_thread_state, "buffer", ())) < size:
        _thread_state.buffer = torch.empty(size, dtype=torch.uint8)
    return _thread_state.buffer[:size].view(precision).view(shape)


def prepare_matrix(
    matrix: Tensor, precision: torch.dtype, bias: Tensor | None = None, is_temporary: bool = False
) -> PreparedMatrix:
    """`matrix` is [inner_size, columns], and may be a transposed view.

    If `is_temporary`, the result is valid only until this thread prepares another temporary or int8 matrix.
    """
    matrix = matrix.detach()
    bias = None if bias is None else bias.detach()
    if _should_use_kernels(matrix.device, precision):
        return PackedMatrix(matrix, precision, bias, is_temporary)
    return PlainMatrix(matrix, precision, bias)


def has_fast_int8() -> bool:
    return "avx2" in FEATURES


@cache
def _should_use_kernels(device: torch.device, precision: torch.dtype) -> bool:
    """Return whether to use the Numba kernels. Only torch can use matrix units, such as Intel's AMX and Apple's."""
    if device.type != "cpu" or precision == torch.float16:
        return False
    if precision == torch.bfloat16:
        return HAS_BF16 and "amx-bf16" not in FEATURES
    return precision == torch.int8 or {"avx2", "fma"} <= FEATURES
