"""Kernels over rows of logits: the loss with its gradient, the log-sum-exp, and top-k."""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_inline, round_up
from fairseq.ops.cpu.kernels.simd import (
    LANES,
    Pointer,
    exp,
    get_row,
    load,
    load_scalar,
    mask_tail,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_partial,
    store_scalar,
)


@jit_inline
def exponentiate(values: Pointer, count: int) -> tuple[float, float]:
    """Replace the float32 `values` with exp(value - maximum), and return the maximum and the sum of the results.

    The buffer must be padded to a multiple of LANES.
    """
    maxima = splat(-np.inf)
    for column in range(0, count, LANES):
        maxima = maximum(maxima, mask_tail(load(values, column), count - column, -np.inf))
    max_value = reduce_max(maxima)
    sums = splat(0.0)
    for column in range(0, count, LANES):
        value = exp(mask_tail(load(values, column) - max_value, count - column, -np.inf))
        store(values, column, value)
        sums += value
    return max_value, reduce_sum(sums)


@jit_inline
def _copy_and_sum(out: Pointer, values: Pointer, count: int) -> float:
    vectorized_count = count // LANES * LANES
    sums = splat(0.0)
    for column in range(0, vectorized_count, LANES):
        value = load(values, column)
        store(out, column, value)
        sums += value
    result = reduce_sum(sums)
    for column in range(vectorized_count, count):
        out[column] = load_scalar(values, column)
        result += out[column]
    return result


@Kernel
def compute_smoothed_loss(
    task_index: int,
    task_count: int,
    losses: ndarray,  # [tokens, 2]: the smoothed loss, and the negative log-likelihood
    logits: ndarray,  # [tokens, vocabulary], overwritten by the gradient of `scale` times the loss
    targets: ndarray,
    target_weight: float,  # the weight of the target's term
    uniform_weight: float,  # the weight of every entry's term, the target's included
    scale: float,
) -> None:
    row_count, column_count = logits.shape
    vectorized_count = column_count // LANES * LANES
    scratch = np.empty(round_up(column_count), np.float32)
    for row in get_task_range(row_count, task_index, task_count):
        exponentials, values, target = get_row(scratch, 0), get_row(logits, row), targets[row]
        logit_sum = _copy_and_sum(exponentials, values, column_count)
        max_value, exp_sum = exponentiate(exponentials, column_count)
        normalizer = max_value + np.log(np.float64(exp_sum))
        nll_loss = normalizer - load_scalar(values, target)
        losses[row, 0] = target_weight * nll_loss + uniform_weight * (column_count * normalizer - logit_sum)
        losses[row, 1] = nll_loss
        factor, uniform_grad = scale / exp_sum, scale * uniform_weight
        for column in range(0, vectorized_count, LANES):
            store(values, column, load(exponentials, column) * factor - uniform_grad)
        for column in range(vectorized_count, column_count):
            store_scalar(values, column, exponentials[column] * factor - uniform_grad)
        store_scalar(values, target, exponentials[target] * factor - uniform_grad - scale * target_weight)


@Kernel
def compute_partial_softmax(
    task_index: int,
    task_count: int,
    block_statistics: ndarray,  # [tokens, 4]: maximum logit, sum of exponentials, sum of logits, target logit or 0
    logits: ndarray,  # [tokens, a slice of the vocabulary], overwritten by exp(logit - maximum)
    targets: ndarray,  # [tokens], relative to the start of the slice
) -> None:
    row_count, column_count = logits.shape
    scratch = np.empty(round_up(column_count), np.float32)
    for row in get_task_range(row_count, task_index, task_count):
        exponentials, values = get_row(scratch, 0), get_row(logits, row)
        block_statistics[row, 2] = _copy_and_sum(exponentials, values, column_count)
        block_statistics[row, 3] = exponentials[targets[row]] if 0 <= targets[row] < column_count else 0.0
        block_statistics[row, 0], block_statistics[row, 1] = exponentiate(exponentials, column_count)
        for column in range(0, column_count, LANES):
            store_partial(values, column, load(exponentials, column), column_count - column)


@Kernel
def compute_log_normalizers(task_index: int, task_count: int, out: ndarray, logits: ndarray) -> None:
    row_count, column_count = logits.shape
    scratch = np.empty(round_up(column_count), np.float32)
    for row in get_task_range(row_count, task_index, task_count):
        _copy_and_sum(get_row(scratch, 0), get_row(logits, row), column_count)
        max_value, exp_sum = exponentiate(get_row(scratch, 0), column_count)
        out[row] = max_value + np.log(exp_sum)


@Kernel
def find_top_k(task_index: int, task_count: int, top_values: ndarray, top_columns: ndarray, logits: ndarray) -> None:
    """Write each row's k largest logits, in descending order, to `top_values` and `top_columns`.

    Both are [rows, k], and must be initialized to -inf and 0.
    """
    row_count, column_count = logits.shape
    last_rank = top_values.shape[1] - 1
    for row in get_task_range(row_count, task_index, task_count):
        values = get_row(logits, row)
        for start in range(0, column_count, LANES):
            if start + LANES <= column_count and reduce_max(load(values, start)) <= top_values[row, last_rank]:
                continue  # the common case: no lane enters the top k
            for column in range(start, min(start + LANES, column_count)):
                value = load_scalar(values, column)
                if value > top_values[row, last_rank]:
                    rank = last_rank
                    while rank > 0 and top_values[row, rank - 1] < value:
                        shifted_value, shifted_column = top_values[row, rank - 1], top_columns[row, rank - 1]
                        top_values[row, rank], top_columns[row, rank] = shifted_value, shifted_column
                        rank -= 1
                    top_values[row, rank], top_columns[row, rank] = value, column
