"""Checks of the CPU matmul kernels, which also run in subprocesses that target other instruction sets."""

import random

import torch

from fairseq.ops.cpu.kernels.tile import USES_INT16_SUMS
from fairseq.ops.cpu.matmul import prepare_matrix

DIMENSION_SIZES = [1, 2, 5, 6, 7, 16, 33, 64, 65, 100, 250, 530, 1100]


def sample_shapes(shape_count):
    """Seed torch, and return reproducible (row_count, inner_size, column_count) triples."""
    rng = random.Random(0)
    torch.manual_seed(0)
    return [rng.choices(DIMENSION_SIZES, k=3) for _ in range(shape_count)]


def make_random_matrix(inner_size, column_count):
    """Return a contiguous matrix for about half of the shapes, and a transposed view for the others."""
    if (inner_size + column_count) % 2:
        return torch.randn(inner_size, column_count)
    return torch.randn(column_count, inner_size).t()


def assert_close(actual, expected, tolerance):
    assert (actual.double() - expected).abs().max() <= tolerance * max(1, expected.abs().max())


def compute_quantized_matmul(x, matrix):
    """Compute the float64 reference for the instruction sets with 32-bit accumulators."""
    row_min = x.amin(1, keepdim=True).clamp(max=0)
    row_max = x.amax(1, keepdim=True).clamp(min=0)
    input_scale = (row_max - row_min).clamp(min=1e-30) / 255
    weight_scale = matrix.abs().amax(0).clamp(min=1e-30) / 127
    dequantized_input = row_min.double() + input_scale * ((x - row_min) * (1 / input_scale)).round().double()
    dequantized_weights = weight_scale * (matrix / weight_scale).round().double()
    return dequantized_input @ dequantized_weights


def check_float32_matmul():
    x = torch.randn(37, 600)
    matrix = torch.randn(600, 70)
    assert_close(prepare_matrix(matrix, torch.float32).matmul(x), x.double() @ matrix.double(), 2e-6)


def check_int8_matmul(shape_count):
    check_int8_random_shapes(shape_count)
    check_int8_worst_cases()
    if USES_INT16_SUMS:
        check_int16_sums_are_exact(shape_count)
        check_outliers_preserve_precision()


def check_int8_random_shapes(shape_count):
    for row_count, inner_size, column_count in sample_shapes(shape_count):
        x = torch.randn(row_count, inner_size)
        matrix = make_random_matrix(inner_size, column_count)
        bias = torch.randn(column_count)
        x[0] = 0
        matrix[:, 0] = 0
        x *= torch.rand(row_count, 1) * 10 ** torch.randint(-2, 2, (row_count, 1)).float()
        prepared = prepare_matrix(matrix, torch.int8, bias)
        actual = prepared.matmul(x)
        if not USES_INT16_SUMS:
            tolerance = 1e-3 if actual.dtype == torch.float16 else 1e-2
            assert_close(actual, compute_quantized_matmul(x, matrix) + bias, tolerance)
        assert_close(actual, x.double() @ matrix.double() + bias, 3e-2)
        assert torch.equal(prepared.matmul(x[-1:]), actual[-1:]), "a row's result must not depend on its batch"


def check_int8_worst_cases():
    """An input row that is parallel to a weight column gives the largest partial sums, which must not overflow."""
    indices = torch.arange(96)
    masks = [indices < size for size in (1, 2, 4, 8, 32, 96)] + [indices % 4 < 2, indices % 32 < 2, indices % 2 == 0]
    patterns = torch.stack([mask * sign for mask in masks for sign in (1.0, -1.0, (-1.0) ** indices)])
    prepared = prepare_matrix(patterns.t(), torch.int8)
    expected = patterns @ patterns.t()
    tolerances = 0.03 * (patterns.abs() @ patterns.abs().t()) + 0.5
    for scale in (1e-12, 1.0, 1e12):
        actual = prepared.matmul(patterns * scale, dtype=torch.float32) / scale
        assert ((actual - expected).abs() <= tolerances).all()

    # A non-finite input propagates to its entire output row, and to no other row.
    for value in (torch.nan, torch.inf, -torch.inf):
        x = patterns[-2:].clone()
        x[0, 70] = value
        is_finite = prepared.matmul(x).isfinite()
        assert is_finite.sum(1).tolist() == [0, len(patterns)]


def check_int16_sums_are_exact(shape_count):
    """Integers with a maximum magnitude of 127, within the kernel's other bounds, have scale 1 and are not rounded."""
    for row_count, inner_size, column_count in sample_shapes(shape_count):
        x = torch.randint(17, 28, (row_count, inner_size)).float()
        matrix = torch.randint(-30, 31, (inner_size, column_count)).float()
        x *= torch.randint(2, x.shape) * 2 - 1  # random signs
        x[:, :2] = 0
        x[:, 0] = -127
        matrix[0] = 127
        assert torch.equal(prepare_matrix(matrix, torch.int8).matmul(x, dtype=torch.float32), x @ matrix)


def check_outliers_preserve_precision():
    torch.manual_seed(0)
    x = torch.randn(250, 1100)
    matrix = torch.randn(1100, 40)
    for row in range(len(x)):
        outlier_columns = torch.randperm(1100)[: row % 4]
        x[row, outlier_columns] = 300.0 * (-1) ** row
    x[-1, :20] = 100  # more outliers than the kernel records
    matrix[0] = 8  # fixes the scale of every column, so that the weights quantize exactly
    matrix = (matrix * 127 / 8).round()
    prepared = prepare_matrix(matrix, torch.int8)
    actual = prepared.matmul(x, dtype=torch.float32)
    assert (actual - x @ matrix)[:-1].std(1).max() < 0.03 * 1100**0.5 * matrix.std()
    assert_close(actual[-1], x[-1].double() @ matrix.double(), 3e-2)
    assert torch.equal(prepared.matmul(x[243:244], dtype=torch.float32), actual[243:244])
