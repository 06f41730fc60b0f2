"""The matmuls of unmerged LoRA factors, for k layers with one input. `up`, [k * outputs, rank], is block diagonal."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_low_rank_update(output: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Add scale * x @ down.T @ up.T to `output` in place. Return the scaled latents, [tokens, k * rank]."""
    latents, block_count = F.linear(x, down), len(down) // up.shape[1]
    if scale != 1:
        latents.mul_(scale)
    for part, inputs, block in zip(
        output.chunk(block_count, 1), latents.chunk(block_count, 1), up.chunk(block_count), strict=True
    ):
        part.addmm_(inputs, block.t())
    return latents


def compute_latent_gradient(grad: Tensor, latents: Tensor, up: Tensor, scale: float) -> Tensor:
    """Return the gradient of x @ down.T, from `grad`, that of the output."""
    latent_grad, block_count = torch.empty_like(latents), latents.shape[1] // up.shape[1]
    for out, part, block in zip(
        latent_grad.chunk(block_count, 1), grad.chunk(block_count, 1), up.chunk(block_count), strict=True
    ):
        torch.mm(part, block, out=out)
    return latent_grad if scale == 1 else latent_grad.mul_(scale)


def add_weight_gradient(x: Tensor, grad: Tensor, out: Tensor) -> None:
    """out += grad.T @ x, where `out` is float32."""
    if x.is_cuda and x.dtype != out.dtype:
        torch.addmm(out, grad.t(), x, out_dtype=out.dtype, out=out)
    else:
        out.addmm_(grad.t().float(), x.float())


def add_up_gradient(latents: Tensor, grad: Tensor, out: Tensor) -> None:
    """Add the gradient of `up` to `out`."""
    block_count = latents.shape[1] // out.shape[1]
    for parts in zip(latents.chunk(block_count, 1), grad.chunk(block_count, 1), out.chunk(block_count), strict=True):
        add_weight_gradient(*parts)
