"""Choosing the back end for a device."""

import logging
import os
from functools import cache

import torch

from fairseq.errors import UserError
from fairseq.ops.backend import Backend
from fairseq.ops.reference.backend import ReferenceBackend

logger = logging.getLogger(__name__)

_MIN_COMPUTE_CAPABILITY = 8, 0  # Triton's own minimum
_MAX_HEAD_DIM = 256  # wider heads do not fit in shared memory


def create_backend(
    name: str | None, device: torch.device, precision: torch.dtype, head_dim: int, for_training: bool = False
) -> Backend:
    """`name` is the value of --backend, and `head_dim` the width of the model's widest attention head."""
    if precision == torch.int8 and device.type != "cpu":
        raise UserError("int8 runs only on a CPU: add --cpu, or on a GPU use --fp16, --bf16 or --fast")
    if precision == torch.int8 and name not in (None, "cpu"):
        raise UserError(f"--int8 does not go with --backend {name}")
    if name == "cpu" and device.type != "cpu":
        raise UserError("--backend cpu needs --cpu")
    if precision == torch.int8 and for_training:
        from fairseq.ops.cpu.quantized_backend import QuantizedParentBackend

        return QuantizedParentBackend(device)
    if (name or device.type) == "cpu":
        from fairseq.ops.cpu.backend import CpuBackend  # Numba takes a second to import

        return CpuBackend(device, precision, for_training)
    if (name or device.type) == "cuda":
        if (reason := _find_cuda_obstacle(device, head_dim)) is None:
            from fairseq.ops.cuda.backend import CudaBackend

            return CudaBackend(device, precision, for_training)
        if name:
            raise UserError(f"--backend cuda cannot run: {reason}")
        logger.warning(f"using the slower reference back end: {reason}")
    return ReferenceBackend(device, precision, for_training)


def _find_cuda_obstacle(device: torch.device, head_dim: int) -> str | None:
    if head_dim > _MAX_HEAD_DIM:
        return f"the attention heads are {head_dim} wide, and the kernels' limit is {_MAX_HEAD_DIM}"
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a GPU, or TRITON_INTERPRET=1 for Triton's interpreter"
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < _MIN_COMPUTE_CAPABILITY:
        return f"Triton needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    return _probe_triton(device)


@cache
def _probe_triton(device: torch.device) -> str | None:
    """Launch a small kernel. A container image may lack Triton, a C compiler, Python's headers or a writable cache."""
    try:
        from fairseq.ops.cuda.kernels.dropout import Dropout, draw_gate

        draw_gate(Dropout(0.5, torch.zeros(1, dtype=torch.int64, device=device), 0))
    except Exception as error:  # these failures have no common type
        return f"Triton failed with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None
