"""One process's rank in a job, and its collective operations with the other ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fairseq.distributed.processes import WorkerConnectionError
from fairseq.errors import UserError


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # the index of this process's GPU

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            with self.convert_errors():
                dist.all_reduce(tensor)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        if self.world_size > 1:
            with self.convert_errors():
                for tensor in tensors:
                    dist.broadcast(tensor, 0)

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every worker's `value`, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with self.convert_errors():
                dist.all_gather_object(values, value)
        return values

    def require_agreement(self, value: object, description: str) -> None:
        values = self.all_gather(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise UserError(f"workers 0 and {rank} see different {description}")

    @contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Raise the errors of torch.distributed as UserError."""
        try:
            yield
        except RuntimeError as error:  # all of torch.distributed's errors
            cause = " ".join(str(error).partition("Exception raised from")[0].split())  # NCCL's message comes last
            if "Duplicate GPU detected" in cause or "using the same GPU" in cause:  # NCCL's wording varies
                raise UserError(
                    f"rank {self.rank} shares a GPU with another rank; start at most one process for each GPU, "
                    "each with its own LOCAL_RANK or CUDA_VISIBLE_DEVICES"
                ) from None
            raise WorkerConnectionError(
                f"worker {self.rank} lost its connection to the other workers: {cause}"
            ) from None
