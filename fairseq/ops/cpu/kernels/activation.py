"""GELU and swish, with an optional gate, and their gradients, each in one pass."""

from numpy import ndarray

from fairseq.ops.cpu.kernels.launch import Kernel, get_task_range, jit_inline
from fairseq.ops.cpu.kernels.simd import LANES, Vector, exp, get_row, load, maximum, splat, store

GELU, TANH_GELU, SWISH = range(3)


@jit_inline
def _compute_normal_terms(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Return |x|, the standard normal density at `x`, and the tail probability beyond |x|.

    The tail probability is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8.
    """
    magnitude = maximum(x, 0.0 - x)
    density, t = exp(x * x * -0.5) * 0.3989422804014327, 1.0 / (1.0 + 0.2316419 * magnitude)
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return magnitude, density, density * series


@jit_inline
def _compute_gelu(x: Vector) -> tuple[Vector, Vector]:
    """Return the value and the derivative at `x`."""
    magnitude, density, tail = _compute_normal_terms(x)
    return maximum(x, 0.0) - magnitude * tail, 0.5 + x / maximum(magnitude, 1e-30) * (0.5 - tail) + x * density


@jit_inline
def _compute_sigmoid_product(x: Vector, logit: Vector, slope: Vector) -> tuple[Vector, Vector]:
    """Return x * sigmoid(logit) and its derivative. `slope` is the derivative of `logit`."""
    decay = exp(0.0 - maximum(logit, 0.0 - logit))
    sigmoid = exp(0.0 - maximum(0.0 - logit, 0.0)) / (1.0 + decay)
    return x * sigmoid, sigmoid * (1.0 + x * slope * (1.0 - sigmoid))


@jit_inline
def _compute_activation(x: Vector, kind: int) -> tuple[Vector, Vector]:
    """Return the value and the derivative at `x`."""
    if kind == GELU:
        return _compute_gelu(x)
    if kind == SWISH:
        return _compute_sigmoid_product(x, x, splat(1.0))
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), and the factor is 2 * sqrt(2 / pi).
    square, factor = 0.044715 * x * x, 1.5957691216057308
    return _compute_sigmoid_product(x, factor * x * (1.0 + square), factor * (1.0 + 3.0 * square))


@Kernel
def activation_forward(task_index: int, task_count: int, out: ndarray, x: ndarray, kind: int) -> None:
    """`out` is [tokens, width]. `x` has the same width or, with a gate in its second half, twice that."""
    width = out.shape[1]
    for row in get_task_range(len(x), task_index, task_count):
        for column in range(0, width, LANES):
            value = _compute_activation(load(get_row(x, row), column), kind)[0]
            if x.shape[1] > width:
                value = value * load(get_row(x, row), width + column)
            store(get_row(out, row), column, value)


@Kernel
def activation_backward(
    task_index: int, task_count: int, x_grad: ndarray, x: ndarray, grad: ndarray, kind: int
) -> None:
    width = grad.shape[1]
    for row in get_task_range(len(x), task_index, task_count):
        for column in range(0, width, LANES):
            value, derivative = _compute_activation(load(get_row(x, row), column), kind)
            output_grad = load(get_row(grad, row), column)
            if x.shape[1] > width:
                store(get_row(x_grad, row), width + column, output_grad * value)
                output_grad = output_grad * load(get_row(x, row), width + column)
            store(get_row(x_grad, row), column, output_grad * derivative)
