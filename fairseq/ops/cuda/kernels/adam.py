"""Adam on a span of the flat buffers. It also writes the parameters' copy in the precision of the multiplications."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.backend import AdamStep
from fairseq.ops.cuda.kernels.launch import launch

_BLOCK = 2048


@triton.jit
def _step_adam(
    Values, Gradients, ExpAvg, ExpAvgSq, Cast, Divisor, Skip, count, step_size, decay, weight1, weight2, epsilon,
    BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.load(Skip) == 0:
        offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < count
        gradient = tl.load(Gradients + offsets, mask, other=0.0) / tl.load(Divisor)
        exp_avg = tl.load(ExpAvg + offsets, mask, other=0.0)
        exp_avg_sq = tl.load(ExpAvgSq + offsets, mask, other=0.0)
        exp_avg += weight1 * (gradient - exp_avg)
        exp_avg_sq += weight2 * (gradient * gradient - exp_avg_sq)
        values = tl.load(Values + offsets, mask, other=0.0)
        values -= decay * values + step_size * exp_avg / (tl.sqrt(exp_avg_sq) + epsilon)
        tl.store(ExpAvg + offsets, exp_avg, mask)
        tl.store(ExpAvgSq + offsets, exp_avg_sq, mask)
        tl.store(Values + offsets, values, mask)
        if Cast is not None:
            tl.store(Cast + offsets, values, mask)


def step_adam(
    values: Tensor, gradients: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, cast: Tensor | None, step: AdamStep
) -> None:
    beta1, beta2 = step.betas
    step_size = step.learning_rate * math.sqrt(1 - beta2**step.step) / (1 - beta1**step.step)
    tensors = values, gradients, exp_avg, exp_avg_sq, cast, step.gradient_divisor, step.skip
    scalars = step_size, step.learning_rate * step.weight_decay, 1 - beta1, 1 - beta2, step.epsilon
    launch(_step_adam, (triton.cdiv(len(values), _BLOCK),), *tensors, len(values), *map(float, scalars), BLOCK=_BLOCK)
