"""The CPU back end: Numba kernels, and decoding steps that are recorded once and replayed."""
