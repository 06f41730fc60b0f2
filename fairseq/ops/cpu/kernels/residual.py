"""Dropout, the residual sum and the norm, each in one pass over memory. Numba prunes the branches for None."""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_inline
from fairseq.ops.cpu.kernels.simd import LANES, Vector, compute_dropout_mask, get_row, load, reduce_sum, splat, store


@jit_inline
def _apply_dropout(value: Vector, index: int, dropout: float, seed: int) -> Vector:
    return value * compute_dropout_mask(seed, index, dropout) if dropout else value


@Kernel
def add_dropout(
    task_index: int, task_count: int, out: ndarray, branch: ndarray, residual: ndarray | None, dropout: float, seed: int
) -> None:
    row_count, width = branch.shape
    for row in get_task_range(row_count, task_index, task_count):
        for column in range(0, width, LANES):
            value = _apply_dropout(load(get_row(branch, row), column), row * width + column, dropout, seed)
            if residual is not None:
                value += load(get_row(residual, row), column)
            store(get_row(out, row), column, value)


@Kernel
def add_norm_forward(
    task_index: int,
    task_count: int,
    out: ndarray,  # [tokens, width], float32
    x: ndarray,
    normalized: ndarray | None,  # [tokens, width], saved for the backward pass
    inverse_stds: ndarray | None,  # [tokens], saved for the backward pass
    branch: ndarray | None,  # [tokens, width], added to `x` after dropout
    weight: ndarray,  # [width]
    bias: ndarray | None,  # None for RMS norm, which does not subtract the mean
    eps: float,
    gain: float,
    dropout: float,
    seed: int,
) -> None:
    row_count, width = x.shape
    for row in get_task_range(row_count, task_index, task_count):
        out_row = get_row(out, row)
        sums = splat(0.0)
        for column in range(0, width, LANES):
            value = load(get_row(x, row), column)
            if branch is not None:
                value += _apply_dropout(load(get_row(branch, row), column), row * width + column, dropout, seed)
            store(out_row, column, value)
            sums += value
        mean = reduce_sum(sums) / width if bias is not None else 0.0
        squares = splat(0.0)
        for column in range(0, width, LANES):
            centered = load(out_row, column) - mean
            squares += centered * centered
        inverse_std = gain / np.sqrt(reduce_sum(squares) / width + eps)
        if inverse_stds is not None:
            inverse_stds[row] = inverse_std
        for column in range(0, width, LANES):
            value = (load(out_row, column) - mean) * inverse_std
            if normalized is not None:
                store(get_row(normalized, row), column, value)
            value = value * load(get_row(weight, 0), column)
            if bias is not None:
                value += load(get_row(bias, 0), column)
            store(out_row, column, value)


@Kernel
def add_norm_backward(
    task_index: int,
    task_count: int,
    x_grad: ndarray,
    grad: ndarray,
    branch_grad: ndarray | None,
    weight_grads: ndarray,  # [tasks, width], initially zero: each task accumulates into its own row
    bias_grads: ndarray,  # like `weight_grads`
    normalized: ndarray,
    inverse_stds: ndarray,
    weight: ndarray,
    is_centered: bool,
    gain: float,
    dropout: float,
    seed: int,
) -> None:
    row_count, width = grad.shape
    weight_grad, bias_grad = get_row(weight_grads, task_index), get_row(bias_grads, task_index)
    for row in get_task_range(row_count, task_index, task_count):
        sums, products = splat(0.0), splat(0.0)
        for column in range(0, width, LANES):
            output_grad, normalized_value = load(get_row(grad, row), column), load(get_row(normalized, row), column)
            store(weight_grad, column, load(weight_grad, column) + output_grad * normalized_value)
            store(bias_grad, column, load(bias_grad, column) + output_grad)
            normalized_grad = output_grad * load(get_row(weight, 0), column)
            sums += normalized_grad
            products += normalized_grad * normalized_value
        mean = reduce_sum(sums) / width if is_centered else 0.0
        projection = reduce_sum(products) / (width * gain * gain)
        for column in range(0, width, LANES):
            normalized_grad = load(get_row(grad, row), column) * load(get_row(weight, 0), column)
            value = (normalized_grad - mean - load(get_row(normalized, row), column) * projection) * inverse_stds[row]
            store(get_row(x_grad, row), column, value)
            if branch_grad is not None:
                store(get_row(branch_grad, row), column, _apply_dropout(value, row * width + column, dropout, seed))
