"""Triton kernels. Their grids depend only on tensor shapes, and none uses atomics, so results are deterministic."""
