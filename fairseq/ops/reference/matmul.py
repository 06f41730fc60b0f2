"""Matrix multiplication without gradients, through torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def truncate_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Truncate `tensor` to `row_count` rows in place, because autograd would forbid modifying a view of it."""
    return tensor if len(tensor) == row_count else tensor.resize_(row_count, tensor.shape[1])


class PlainMatrix:
    """The right operand of matmuls, [inner_size, columns], which are computed by torch."""

    def __init__(self, matrix: Tensor, precision: torch.dtype, bias: Tensor | None) -> None:
        self._matrix = matrix.to(precision)
        self._bias = None if bias is None else bias.to(precision)

    def get_transposed(self) -> "PlainMatrix | None":
        """Return the transposed matrix without a bias, or None if that would need a copy."""
        return PlainMatrix(self._matrix.t(), self._matrix.dtype, None)

    def prepare_input(self, x: Tensor) -> Tensor:
        """Return `x` in the form that `matmul` reads, so that a caller that reuses it converts it only once.

        The result may be padded with zero rows. For 16-bit matmuls on a CPU, oneDNN compiles code for each new shape,
        which takes as long as ten matmuls, and few batches have the same token count.
        """
        row_count, precision = len(x), self._matrix.dtype
        row_multiple = 16 if row_count <= 128 else 64
        padding_row_count = -row_count % row_multiple if x.is_cpu and precision.itemsize == 2 else 0
        if not padding_row_count:
            return x.to(precision)
        padded = torch.empty(row_count + padding_row_count, x.shape[1], dtype=precision)
        padded[:row_count], padded[row_count:] = x, 0
        return padded

    def matmul(self, x: Tensor, relu: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        """Return x @ matrix + bias, in `dtype`, which defaults to the matrix's precision."""
        out = truncate_rows(F.linear(self.prepare_input(x), self._matrix.t(), self._bias), len(x))
        return (out.relu_() if relu else out).to(dtype or out.dtype)

    def accumulate_gradients(self, x: Tensor, start_column: int, out: Tensor, sums: Tensor | None = None) -> None:
        """Accumulate a linear layer's gradients into the float32 tensors `out` and `sums`.

        With `columns` as `len(out)` columns of `x` from `start_column`: out += columns.T @ matrix, and
        sums += columns.sum(0).
        """
        columns = x[:, start_column : start_column + len(out)]
        out += columns.t() @ self._matrix
        if sums is not None:
            sums += columns.sum(0, dtype=torch.float32)
