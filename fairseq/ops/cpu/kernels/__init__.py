"""Numba kernels for the CPU. They fill arrays that the caller allocates."""
