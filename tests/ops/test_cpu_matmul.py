"""The CPU matmul kernels against float64, with seeded random shapes and several instruction sets."""

import sys
from pathlib import Path

import pytest
import torch
from cpu_matmul_checks import assert_close, check_int8_matmul, make_random_matrix, sample_shapes
from helpers import run_process

from fairseq.ops.cpu.kernels import launch
from fairseq.ops.cpu.kernels.simd import FEATURES
from fairseq.ops.cpu.matmul import PackedMatrix, prepare_matrix
from fairseq.ops.reference.matmul import PlainMatrix


@pytest.fixture(params=[1, 3, 16])
def thread_count(request, monkeypatch):
    """Set torch's thread count, and lower the size thresholds so that small matrices use the threads."""
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    monkeypatch.setattr(launch, "_MIN_THREADED_SIZE", 0)
    monkeypatch.setattr(launch, "_MIN_BALANCED_SIZE", 1000)
    yield request.param
    torch.set_num_threads(original_count)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("create_matrix", "shape_count"), [(prepare_matrix, 25), (PlainMatrix, 3)])
def test_matmul_and_gradients_match_float64(thread_count, precision, create_matrix, shape_count):
    # The packed kernels accumulate and return float32, whereas torch rounds its result to `precision`.
    has_float32_result = precision == torch.float32 or isinstance(
        create_matrix(torch.ones(1, 1), precision, None), PackedMatrix
    )
    tolerance = 2e-6 if has_float32_result else 2e-2
    for row_count, inner_size, column_count in sample_shapes(shape_count):
        x = torch.randn(row_count, inner_size)
        matrix = make_random_matrix(inner_size, column_count)
        bias = torch.randn(column_count)
        rounded_matrix = matrix.to(precision).double()
        use_relu = row_count % 2 == 1
        expected = x.to(precision).double() @ rounded_matrix + bias
        if use_relu:
            expected = expected.relu()
        assert_close(create_matrix(matrix, precision, bias).matmul(x, use_relu, torch.float32), expected, tolerance)

        output_gradient = torch.randn(inner_size, row_count + 5).to(precision)
        weight_gradient = torch.ones(row_count, column_count)
        bias_gradient = torch.ones(row_count)
        create_matrix(matrix, precision, None).accumulate_gradients(output_gradient, 3, weight_gradient, bias_gradient)
        selected_columns = output_gradient[:, 3:-2].double()
        assert_close(weight_gradient, 1 + selected_columns.t() @ rounded_matrix, tolerance)
        assert_close(bias_gradient, 1 + selected_columns.sum(0), 1e-5)


def test_row_counts_are_bucketed_to_limit_torch_compilations(monkeypatch):
    padded_row_counts = set()
    original_linear = torch.nn.functional.linear

    def record_linear_call(x, *arguments):
        padded_row_counts.add(len(x))
        return original_linear(x, *arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", record_linear_call)
    matrix = PlainMatrix(torch.ones(4, 4), torch.bfloat16, None)
    for row_count in range(1, 1801):
        assert torch.equal(matrix.matmul(torch.ones(row_count, 4)).float(), torch.full((row_count, 4), 4.0))
    assert len(padded_row_counts) < 40


def test_int8_matmul_matches_float64(thread_count):
    check_int8_matmul(25)


@pytest.mark.parametrize(
    ("features", "includes_float32"),
    [("", False), ("avx,avx2,fma,f16c", True), ("avx,avx2,fma,f16c,avxvnni", False)],
)
def test_matmul_is_correct_with_older_instruction_sets(features, includes_float32):
    # Features that the host processor lacks stay disabled.
    enabled_features = ",".join(f"+{name}" for name in features.split(",") if name in FEATURES)
    statements = ["import cpu_matmul_checks", "cpu_matmul_checks.check_int8_matmul(12)"]
    if includes_float32:
        statements.append("cpu_matmul_checks.check_float32_matmul()")
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": enabled_features}
    run_process([sys.executable, "-c", "\n".join(statements)], env=environment, cwd=Path(__file__).parent)
