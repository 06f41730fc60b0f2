"""Recording a function's kernel calls and replaying them. In a small step, Python takes as long as the arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from fairseq.ops.cpu.kernels.launch import KernelCall, record_call, record_calls, to_array


class Replay:
    """Replays a function that always makes the same calls, on tensors with the row count of its first input.

    Any other value that changes between calls must be in `inputs`, as the identical object that a kernel receives. A
    function that computes anything outside the kernels, as on a GPU, runs eagerly each time.
    """

    def __init__(self) -> None:
        self._is_recorded = False
        self._trace: _Trace | None = None

    def __call__(self, function: Callable[[], Tensor], inputs: Sequence[Any]) -> Tensor:
        """The result is valid until the next call."""
        if self._trace:
            return self._trace.replay(inputs)
        if self._is_recorded:
            return function()
        with record_calls() as calls:
            result = function()
        self._is_recorded = True
        # A call whose output is not a tensor packs weights, which is needed only once.
        calls = [(kernel, arguments) for kernel, arguments in calls if isinstance(arguments[0], Tensor)]
        if calls and _is_self_contained(calls, inputs, result):
            self._trace = _Trace(calls, inputs, result)
        return result


def record_segments(
    function: Callable[[Tensor, Any], Tensor], out: Tensor, x: Tensor, segments: Sequence[tuple[Any, int]]
) -> None:
    """Record that `out` is `Backend.map_segments(function, x, segments)`. `segments` may be an input of a replay."""
    record_call((_SegmentedCall(function), (out, x, segments)))


class _SegmentedCall:
    """The entry of a trace for `Backend.map_segments`. It keeps a separate `Replay` for each segment key."""

    def __init__(self, function: Callable[[Tensor, Any], Tensor]) -> None:
        self._function = function
        self._replays: dict[Any, Replay] = defaultdict(Replay)

    def run(self, arrays: Sequence[Any]) -> None:
        out, x, segments = arrays
        start = 0
        for key, row_count in segments:
            end = start + row_count
            segment = torch.from_numpy(x[start:end])
            out[start:end] = self._replays[key](partial(self._function, segment, key), [segment]).numpy()
            start = end


def _is_self_contained(calls: list[KernelCall], inputs: Sequence[Any], result: Tensor) -> bool:
    """Return whether each tensor is an input, a parameter, or a kernel's output that torch has not modified."""
    known_ids = set(map(id, inputs))
    for _, (out, *arguments) in calls:
        if any(type(argument) is Tensor and id(argument) not in known_ids for argument in arguments):
            return False
        if id(out) not in known_ids and (out._version or len(out) != len(inputs[0])):
            return False
        known_ids.add(id(out))
    return id(result) in known_ids and len(set(map(id, inputs))) == len(inputs)


class _Trace:
    """Recorded calls, whose arguments are indices into one list of values: the inputs, then constants and buffers."""

    def __init__(self, calls: list[KernelCall], inputs: Sequence[Any], result: Tensor) -> None:
        self._values: list[Any] = [None] * len(inputs)
        self._buffers: dict[int, Tensor] = {}  # by index in `_values`
        self._calls: list[tuple[Any, Callable[[list[Any]], Any]]] = []
        index_by_id = {id(value): index for index, value in enumerate(inputs)}
        last_uses = {id(value): call_index for call_index, (_, arguments) in enumerate(calls) for value in arguments}
        last_uses[id(result)] = len(calls)
        # A buffer is reused after the last read of its tensor, which keeps the working set in the CPU cache.
        live_until: dict[int, int] = {}
        for call_index, (kernel, arguments) in enumerate(calls):
            out = arguments[0]
            if id(out) not in index_by_id:
                free_indices = [index for index, last_use in live_until.items() if last_use < call_index]
                buffer_index = self._assign_buffer(out, free_indices)
                index_by_id[id(out)] = buffer_index
                live_until[buffer_index] = last_uses[id(out)]
            for value in arguments:
                if id(value) not in index_by_id:
                    constant = to_array(value) if isinstance(value, nn.Parameter) else value
                    index_by_id[id(value)] = self._append_value(constant)
            self._calls.append((kernel, itemgetter(*[index_by_id[id(value)] for value in arguments])))
        self._result_index = index_by_id[id(result)]
        self._row_count = 0

    def _assign_buffer(self, tensor: Tensor, free_indices: Sequence[int]) -> int:
        """Return the index of a free buffer with the dtype and width of `tensor`, or else of a new one."""
        for index in free_indices:
            buffer = self._buffers[index]
            if buffer.dtype == tensor.dtype and buffer.shape[1] == tensor.shape[1]:
                return index
        index = self._append_value(None)
        self._buffers[index] = tensor.new_empty(0, tensor.shape[1])
        return index

    def _append_value(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def replay(self, inputs: Sequence[Any]) -> Tensor:
        values, row_count = self._values, inputs[0].shape[0]
        values[: len(inputs)] = [to_array(value) if isinstance(value, Tensor) else value for value in inputs]
        if row_count != self._row_count:
            self._row_count = row_count
            for index in self._buffers:
                values[index] = to_array(self._get_buffer_view(index))
        for kernel, get_arguments in self._calls:
            kernel.run(get_arguments(values))
        return self._get_buffer_view(self._result_index)

    def _get_buffer_view(self, index: int) -> Tensor:
        """Return the first `_row_count` rows of buffer `index`, which is reallocated if it is too small."""
        buffer = self._buffers[index]
        if len(buffer) < self._row_count:
            buffer = self._buffers[index] = torch.empty(self._row_count, buffer.shape[1], dtype=buffer.dtype)
        return buffer[: self._row_count]
