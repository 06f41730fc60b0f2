"""Tensor operations behind one interface, `backend.Backend`. It is the only code that depends on device or precision.

`reference/` has the plain torch formulas, `cpu/` Numba kernels, and `cuda/` Triton kernels and CUDA graphs.
"""
