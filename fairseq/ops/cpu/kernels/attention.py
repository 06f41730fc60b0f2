"""Attention on packed tokens, one sentence and head at a time, with no padding and no copies.

`Spans` is a layout's (starts, lengths, rows). A row of `keys` ends with the key and then the value, each of `width`
elements; a row of `queries` starts with the query. So one [tokens, 3 * width] array can serve as both.
"""

import numpy as np
from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_function, jit_inline, round_up
from fairseq.ops.cpu.kernels.relative_bias import add_vectors, expand_bias, get_row_bias, reduce_bias_gradient
from fairseq.ops.cpu.kernels.simd import (
    LANES,
    Pointer,
    accumulate_dot,
    compute_dropout_mask,
    get_row,
    load,
    mask_tail,
    offset_pointer,
    prefetch,
    reduce_sum,
    splat,
    store,
    store_reduced_sums,
)
from fairseq.ops.cpu.kernels.softmax import exponentiate

Spans = tuple[ndarray, ndarray, ndarray]
# A [tokens, head_dim] view of one head of one sentence: (pointer to the head's first column in row 0 of the array,
# row stride, pointer to the tokens' row indices, token count).
HeadView = tuple[Pointer, int, Pointer, int]

_QUERY_BLOCK_SIZE = 4  # the number of queries whose scores the forward pass holds at once


@jit_inline
def _get_view(array: ndarray, column: int, spans: Spans, sentence: int) -> HeadView:
    starts, lengths, rows = spans
    return offset_pointer(get_row(array, 0), column), array.shape[1], get_row(rows, starts[sentence]), lengths[sentence]


@jit_function
def _get_max_length(spans: Spans) -> int:
    max_length = 0
    for length in spans[1]:
        max_length = max(max_length, length)
    return max_length


@jit_inline
def _slice_view(head: HeadView, column: int, start: int, count: int) -> HeadView:
    """Return the view of `count` tokens from `start`, shifted by `column` columns."""
    return offset_pointer(head[0], column), head[1], offset_pointer(head[2], start), count


@jit_inline
def _get_token(head: HeadView, index: int) -> Pointer:
    """Return a pointer to the vector of token `index`, which is clamped to the last token."""
    return offset_pointer(head[0], head[2][min(index, head[3] - 1)] * head[1])


@jit_function
def _prefetch_view(head: HeadView, column: int, size: int, itemsize: int) -> None:
    """Prefetch `size` columns from `column`. The hardware prefetcher misses short slices of distant rows."""
    for index in range(head[3]):
        for offset in range(column, column + size, 64 // itemsize):
            prefetch(offset_pointer(_get_token(head, index), offset))


@jit_function
def _compute_scores(
    out: Pointer, row_stride: int, left: HeadView, right: HeadView, head_dim: int, scale: float
) -> None:
    """Compute out[i * row_stride + j] = scale * dot(left[i], right[j]), in tiles of 2 by 4.

    Edge tiles are written in full, so `out` must be padded.
    """
    for i in range(0, left[3], 2):
        left0, left1 = _get_token(left, i), _get_token(left, i + 1)
        for j in range(0, right[3], 4):
            a, b = _get_token(right, j), _get_token(right, j + 1)
            c, d = _get_token(right, j + 2), _get_token(right, j + 3)
            sum0_a = sum0_b = sum0_c = sum0_d = sum1_a = sum1_b = sum1_c = sum1_d = splat(0.0)
            for column in range(0, head_dim - LANES, 2 * LANES):
                sum0_a, sum1_a = accumulate_dot(sum0_a, left0, a, column), accumulate_dot(sum1_a, left1, a, column)
                sum0_b, sum1_b = accumulate_dot(sum0_b, left0, b, column), accumulate_dot(sum1_b, left1, b, column)
                sum0_c, sum1_c = accumulate_dot(sum0_c, left0, c, column), accumulate_dot(sum1_c, left1, c, column)
                sum0_d, sum1_d = accumulate_dot(sum0_d, left0, d, column), accumulate_dot(sum1_d, left1, d, column)
            if head_dim % (2 * LANES):
                column = head_dim - LANES
                x0, x1 = load(left0, column), load(left1, column)
                vector_a = load(a, column)
                vector_b = load(b, column)
                vector_c = load(c, column)
                vector_d = load(d, column)
                sum0_a += x0 * vector_a
                sum0_b += x0 * vector_b
                sum0_c += x0 * vector_c
                sum0_d += x0 * vector_d
                sum1_a += x1 * vector_a
                sum1_b += x1 * vector_b
                sum1_c += x1 * vector_c
                sum1_d += x1 * vector_d
            store_reduced_sums(out, i * row_stride + j, (sum0_a, sum0_b, sum0_c, sum0_d), scale)
            store_reduced_sums(out, (i + 1) * row_stride + j, (sum1_a, sum1_b, sum1_c, sum1_d), scale)


@jit_function
def _compute_weighted_sums(
    out: HeadView, weights: Pointer, i_stride: int, j_stride: int, values: HeadView, head_dim: int
) -> None:
    """Compute out[i] = sum over j of weights[i * i_stride + j * j_stride] * values[j].

    A tile is 2 rows by 4 vectors, which start at columns a, b, c and d.
    """
    last_column = head_dim - LANES
    for i in range(0, out[3], 2):
        weights0 = offset_pointer(weights, i * i_stride)
        weights1 = offset_pointer(weights, min(i + 1, out[3] - 1) * i_stride)
        for a in range(0, head_dim, 4 * LANES):
            b, c, d = min(a + LANES, last_column), min(a + 2 * LANES, last_column), min(a + 3 * LANES, last_column)
            sum0_a = sum0_b = sum0_c = sum0_d = sum1_a = sum1_b = sum1_c = sum1_d = splat(0.0)
            for j in range(values[3]):
                w0, w1 = splat(weights0[j * j_stride]), splat(weights1[j * j_stride])
                value = _get_token(values, j)
                vector_a, vector_b, vector_c, vector_d = load(value, a), load(value, b), load(value, c), load(value, d)
                sum0_a += w0 * vector_a
                sum0_b += w0 * vector_b
                sum0_c += w0 * vector_c
                sum0_d += w0 * vector_d
                sum1_a += w1 * vector_a
                sum1_b += w1 * vector_b
                sum1_c += w1 * vector_c
                sum1_d += w1 * vector_d
            for row, sums in ((i + 1, (sum1_a, sum1_b, sum1_c, sum1_d)), (i, (sum0_a, sum0_b, sum0_c, sum0_d))):
                for index, column in enumerate((a, b, c, d)):
                    store(_get_token(out, row), column, sums[index])


@jit_function
def _apply_softmax(scores: Pointer, unmasked_count: int, count: int) -> None:
    """Apply softmax in place to the first `unmasked_count` of `count` scores, and set the rest to zero."""
    inverse_sum = 1 / exponentiate(scores, unmasked_count)[1]
    for j in range(0, count, LANES):
        store(scores, j, mask_tail(load(scores, j) * inverse_sum, unmasked_count - j, 0.0))


@jit_function
def _apply_dropout(weights: Pointer, count: int, start_index: int, dropout: float, seed: int) -> None:
    for j in range(0, count if dropout else 0, LANES):
        store(weights, j, load(weights, j) * compute_dropout_mask(seed, start_index + j, dropout))


@Kernel
def copy_keys(task_index: int, task_count: int, cache: ndarray, projected: ndarray, spans: Spans) -> None:
    """Copy the keys and values of `projected`, [tokens, 3 * width], to the rows of `cache` that `spans` lists."""
    size = cache.shape[1]
    for row in get_task_range(len(projected), task_index, task_count):
        for column in range(0, size, LANES):
            cache_row = get_row(cache, spans[2][row])
            store(cache_row, column, load(get_row(projected, row), projected.shape[1] - size + column))


@Kernel
def attention_forward(
    task_index: int,
    task_count: int,
    out: ndarray,  # [query tokens, width]
    queries: ndarray,
    keys: ndarray,
    query_spans: Spans,
    key_spans: Spans,
    head_count: int,
    causal: bool,
    dropout: float,
    seed: int,
    scale: np.float32,
    bias: ndarray | None,  # [buckets, heads]
    buckets: ndarray | None,
) -> None:
    width = out.shape[1]
    sentences = get_task_range(len(query_spans[0]), task_index, task_count)
    head_dim = width // head_count
    key_column = keys.shape[1] - 2 * width
    score_stride = round_up(_get_max_length(key_spans))
    if bias is not None:
        bias_table = expand_bias(bias, buckets, score_stride)
    scores = np.empty((_QUERY_BLOCK_SIZE, score_stride), np.float32)
    for sentence in sentences:
        q = _get_view(queries, 0, query_spans, sentence)
        k = _get_view(keys, key_column, key_spans, sentence)
        result = _get_view(out, 0, query_spans, sentence)
        next_sentence = min(sentence + 1, sentences.stop - 1)
        for head in range(head_count):
            column = head * head_dim
            _prefetch_view(_get_view(queries, 0, query_spans, next_sentence), column, head_dim, queries.itemsize)
            _prefetch_view(
                _get_view(keys, key_column, key_spans, next_sentence), 2 * column, 2 * head_dim, keys.itemsize
            )
            for query_start in range(0, q[3], _QUERY_BLOCK_SIZE):
                query_count = min(_QUERY_BLOCK_SIZE, q[3] - query_start)
                key_count = query_start + query_count if causal else k[3]
                score_block = get_row(scores, 0)  # [query_count, key_count]
                query_block = _slice_view(q, column, query_start, query_count)
                key_block = _slice_view(k, column, 0, key_count)
                _compute_scores(score_block, score_stride, query_block, key_block, head_dim, scale)
                for i in range(query_count):
                    if bias is not None:
                        row_bias = get_row_bias(bias_table, head, k[3] - q[3] + query_start + i)
                        add_vectors(get_row(scores, i), row_bias, key_count)
                    _apply_softmax(get_row(scores, i), query_start + i + 1 if causal else key_count, key_count)
                    dropout_index = (q[2][query_start + i] * head_count + head) * score_stride
                    _apply_dropout(get_row(scores, i), key_count, dropout_index, dropout, seed)
                values = _slice_view(k, width + column, 0, key_count)
                out_block = _slice_view(result, column, query_start, query_count)
                _compute_weighted_sums(out_block, get_row(scores, 0), score_stride, 1, values, head_dim)


@Kernel
def attention_backward(
    task_index: int,
    task_count: int,
    query_grad: ndarray,  # shaped like `queries`
    key_grad: ndarray,  # shaped like `keys`; no two sentences may share a row
    bias_grads: ndarray | None,  # [tasks, buckets, heads], initially zero: each task accumulates into its own entry
    grad: ndarray,  # [query tokens, width]
    queries: ndarray,
    keys: ndarray,
    query_spans: Spans,
    key_spans: Spans,
    head_count: int,
    causal: bool,
    dropout: float,
    seed: int,
    scale: np.float32,
    bias: ndarray | None,  # [buckets, heads]
    buckets: ndarray | None,
) -> None:
    width = grad.shape[1]
    sentences = get_task_range(len(query_spans[0]), task_index, task_count)
    head_dim = width // head_count
    key_column = keys.shape[1] - 2 * width
    score_stride = round_up(_get_max_length(key_spans))
    if bias is not None:
        bias_table = expand_bias(bias, buckets, score_stride)
    # Both are [queries, keys], with an extra row for the edge tiles of `_compute_scores`.
    weights = np.empty((_get_max_length(query_spans) + 1, score_stride), np.float32)
    score_grads = np.empty((_get_max_length(query_spans) + 1, score_stride), np.float32)
    if bias_grads is not None:
        table_grad = np.zeros((head_count, 2 * score_stride), np.float32)
    for sentence in sentences:
        next_sentence = min(sentence + 1, sentences.stop - 1)
        for head in range(head_count):
            column = head * head_dim
            k_column, v_column = key_column + column, key_column + width + column
            _prefetch_view(_get_view(grad, 0, query_spans, next_sentence), column, head_dim, grad.itemsize)
            _prefetch_view(_get_view(query_grad, 0, query_spans, next_sentence), column, head_dim, grad.itemsize)
            _prefetch_view(
                _get_view(key_grad, key_column, key_spans, next_sentence), 2 * column, 2 * head_dim, grad.itemsize
            )
            _prefetch_view(_get_view(queries, 0, query_spans, next_sentence), column, head_dim, queries.itemsize)
            _prefetch_view(
                _get_view(keys, key_column, key_spans, next_sentence), 2 * column, 2 * head_dim, keys.itemsize
            )
            q = _get_view(queries, column, query_spans, sentence)
            output_grad = _get_view(grad, column, query_spans, sentence)
            k = _get_view(keys, k_column, key_spans, sentence)
            v = _get_view(keys, v_column, key_spans, sentence)
            _compute_scores(get_row(weights, 0), score_stride, q, k, head_dim, scale)
            _compute_scores(get_row(score_grads, 0), score_stride, output_grad, v, head_dim, scale)
            for i in range(q[3]):
                dropout_index = (q[2][i] * head_count + head) * score_stride
                if bias is not None:
                    add_vectors(get_row(weights, i), get_row_bias(bias_table, head, i), k[3])
                _apply_softmax(get_row(weights, i), i + 1 if causal else k[3], k[3])
                _apply_dropout(get_row(score_grads, i), k[3], dropout_index, dropout, seed)
                _backpropagate_softmax(get_row(score_grads, i), get_row(weights, i), k[3])
                _apply_dropout(get_row(weights, i), k[3], dropout_index, dropout, seed)
                if bias_grads is not None:
                    add_vectors(get_row_bias(table_grad, head, i), get_row(score_grads, i), k[3])
            q_grad = _get_view(query_grad, column, query_spans, sentence)
            _compute_weighted_sums(q_grad, get_row(score_grads, 0), score_stride, 1, k, head_dim)
            k_grad = _get_view(key_grad, k_column, key_spans, sentence)
            _compute_weighted_sums(k_grad, get_row(score_grads, 0), 1, score_stride, q, head_dim)
            v_grad = _get_view(key_grad, v_column, key_spans, sentence)
            _compute_weighted_sums(v_grad, get_row(weights, 0), 1, score_stride, output_grad, head_dim)
    if bias_grads is not None:
        reduce_bias_gradient(bias_grads[task_index], table_grad, buckets, scale)


@jit_inline
def _backpropagate_softmax(grads: Pointer, weights: Pointer, count: int) -> None:
    """Replace `grads`, the gradient of the softmax output `weights`, with the gradient of its input."""
    sums = splat(0.0)
    for j in range(0, count, LANES):
        sums += mask_tail(load(grads, j) * load(weights, j), count - j, 0.0)
    weighted_mean = reduce_sum(sums)
    for j in range(0, count, LANES):
        store(grads, j, (load(grads, j) - weighted_mean) * load(weights, j))
