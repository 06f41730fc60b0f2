"""Dropout as a hash of a seed and an element's index, so that the backward pass repeats it without a stored mask."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq.ops.cuda.kernels.launch import launch


class Dropout(NamedTuple):
    rate: float
    seed: Tensor  # a scalar on the device, because a Python number would be frozen into a graph
    site: int  # numbers the calls within one graph


@triton.jit
def _mix_bits(bits):
    bits = (bits ^ (bits >> 15)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return (bits ^ (bits >> 15)) * 0x297A2D39


@triton.jit
def draw_dropout(Seed, site, counters, RATE: tl.constexpr):
    """0 or 1 / (1 - RATE) for each of `counters`."""
    key = _mix_bits(tl.load(Seed).to(tl.uint32) + site.to(tl.uint32) * 0x61C88647)
    bits = _mix_bits((counters.to(tl.uint32) * 0x61C88647) ^ key)
    return tl.where((bits >> 8).to(tl.float32) >= RATE * 16777216.0, 1 / (1 - RATE) if RATE < 1 else 0.0, 0.0)


@triton.jit(do_not_specialize=["site"])
def _draw_gate(Out, Seed, site, RATE: tl.constexpr):
    index = tl.arange(0, 1)
    tl.store(Out + index, draw_dropout(Seed, site, index, RATE))


def draw_gate(dropout: Dropout) -> Tensor:
    """A boolean on the device, which is False with probability `dropout.rate`."""
    factor = dropout.seed.new_empty(1, dtype=torch.float32)
    launch(_draw_gate, (1,), factor, dropout.seed, dropout.site, RATE=dropout.rate)
    return factor > 0
