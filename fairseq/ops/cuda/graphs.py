"""Capturing functions as CUDA graphs, and replaying them."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fairseq.ops.layout import round_up_capacity

_MAX_KEYS = 512  # the least recently used are evicted
_MIN_CAPACITY = 64


def get_capacities(counts: Sequence[int]) -> tuple[int, ...]:
    """The largest count is rounded up, and the others get that capacity, a half or a quarter of it."""
    largest = max(round_up_capacity(max(counts), 4), _MIN_CAPACITY)
    sizes = [size for size in (largest // 4, largest // 2, largest) if size >= _MIN_CAPACITY]
    return tuple(next(size for size in sizes if size >= count) for count in counts)


class _Graph(NamedTuple):
    replay: Callable[[], Any]
    inputs: list[Tensor]
    result: Any = None
    pool: Any = None


class GraphCache:
    """A function runs eagerly the first time, which compiles its kernels, and is captured the second time.

    Both ways launch the same kernels, so results do not depend on which is taken. All graphs share one memory pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: OrderedDict[Hashable, _Graph | None] = OrderedDict()  # None after the eager run
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._is_stale = self._is_suspended = False

    @contextmanager
    def suspend(self) -> Iterator[None]:
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def invalidate(self) -> None:
        """Forget all graphs before the next run, because memory that they may read was freed."""
        self._is_stale = True

    def release(self) -> bool:
        """Free the graphs and their pool, and return whether there were any. Each is captured again when needed."""
        had_graphs = any(self._graphs.values())
        self._graphs = OrderedDict.fromkeys(self._graphs)
        return had_graphs

    def run[Result](self, key: Hashable, function: Callable[[], Result], inputs: Sequence[Tensor]) -> Result:
        if self._is_stale:
            self._graphs.clear()
            self._is_stale = False
        key = key, torch.is_grad_enabled(), *(tensor.shape for tensor in inputs)
        if key not in self._graphs or self._is_suspended:
            result = self._run_on_stream(function)
            self._graphs.setdefault(key)
            if len(self._graphs) > _MAX_KEYS:
                self._graphs.popitem(last=False)
            return result
        self._graphs.move_to_end(key)
        if graph := self._graphs[key]:
            for static, tensor in zip(graph.inputs, inputs, strict=True):
                static.copy_(tensor)
        else:
            graph = self._graphs[key] = self._capture(function, list(inputs))
        returned = graph.replay()
        return graph.result if self._stream else returned

    def _run_on_stream[Result](self, function: Callable[[], Result]) -> Result:
        """Capture needs a stream of its own. Eager runs use it too, so that autograd's nodes never name another."""
        if self._stream is None:
            return function()
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            caller.wait_stream(self._stream)

    def _capture(self, function: Callable[[], Any], inputs: list[Tensor]) -> _Graph:
        if self._stream is None:  # on a CPU, calling the old closure again has the semantics of a replay
            return _Graph(function, inputs)
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool for other in self._graphs.values() if other), None) or torch.cuda.graph_pool_handle()

        def record() -> Any:
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog thread makes CUDA calls
            try:
                return function()
            finally:
                graph.capture_end()

        # cuBLAS then allocates its workspace in the graph's pool. One outside could be freed under a live graph.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()  # the pool cannot reuse the eager run's blocks, and a capture cannot free them
        was_collecting = gc.isenabled()
        gc.disable()  # destroying another graph during a capture aborts it
        try:
            return _Graph(graph.replay, inputs, self._run_on_stream(record), pool)
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if was_collecting:
                gc.enable()
