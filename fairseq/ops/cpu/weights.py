"""Linear layers' weights, packed for the CPU matmul kernels."""

from functools import cached_property

import torch
from torch import Tensor

from fairseq.ops.cpu.matmul import PackedMatrix, PreparedMatrix, prepare_matrix
from fairseq.ops.pages import release_pages
from fairseq.ops.reference.linear import LinearWeights, concatenate

BLOCK_ROWS = 4096  # the block size for a matrix that may be too large to process at once


class PackedWeights(LinearWeights):
    def prepare_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> PreparedMatrix:
        return prepare_matrix(matrix, self.precision, bias)


class QuantizedWeights(LinearWeights):
    """Multiplies in int8, and returns float32."""

    def prepare_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> PreparedMatrix:
        return PackedMatrix(matrix.detach(), torch.int8, bias, output_dtype=torch.float32)


class LowMemoryWeights(PackedWeights):
    """For training with a large frozen parent. Keeps one cast copy of the weights, and packs it for each matmul."""

    @cached_property
    def matrix(self) -> Tensor:
        matrix = torch.empty(sum(map(len, self.weights)), self.weights[0].shape[1], dtype=self.precision)
        for weight, destination in zip(self.weights, matrix.split(list(map(len, self.weights))), strict=True):
            for start in range(0, len(weight), BLOCK_ROWS):
                rows = slice(start, start + BLOCK_ROWS)
                destination[rows] = weight[rows]
                release_pages(weight, rows)
        return matrix

    @cached_property
    def sum_of_rows(self) -> Tensor:
        return torch.stack([block.sum(0, dtype=torch.float32) for block in self.matrix.split(BLOCK_ROWS)]).sum(0)

    @property
    def forward_matrix(self) -> PreparedMatrix:
        return self.prepare_forward(slice(None))

    def prepare_forward(self, output_slice: slice) -> PreparedMatrix:
        bias = concatenate(self.biases)[output_slice] if self.biases else None
        return prepare_matrix(self.matrix[output_slice].t(), self.precision, bias, is_temporary=True)

    @property
    def backward_matrix(self) -> PreparedMatrix:
        return self.prepare_backward(slice(None))

    def prepare_backward(self, output_slice: slice) -> PreparedMatrix:
        return prepare_matrix(self.matrix[output_slice], self.precision, is_temporary=True)
