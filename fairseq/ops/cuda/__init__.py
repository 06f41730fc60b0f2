"""The CUDA back end: Triton kernels, replayed as CUDA graphs. With TRITON_INTERPRET=1 it runs on a CPU, slowly."""
