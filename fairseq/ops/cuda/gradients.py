"""Writing parameters' gradients on a second stream, and reducing them across workers during the backward pass."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fairseq.ops.parameters import ParameterBuffer, get_gradient

BUCKET_SIZE = 1 << 23  # gradient elements for each all-reduce
_MAX_PENDING_TASKS = 12  # each keeps its activations allocated


class GradientWriter:
    """Nothing in a backward pass waits for a parameter's gradient, so those kernels run beside the others."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffer: ParameterBuffer | None = None
        self.reducer: GradientReducer | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending: deque[tuple[torch.cuda.Event, object]] = deque()
        self._is_deferring = False

    @contextmanager
    def defer_writes(self) -> Iterator[None]:
        """Within this context, writes may use the second stream. They are joined at its end."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
            self.join()

    def accumulate(self, parameters: Sequence[Tensor], row_count: int, add_to: Callable[[Tensor], object]) -> None:
        """`add_to(gradient)` adds to the concatenated gradients of `parameters`, padded to `row_count` rows."""
        if self._stream is None or not self._is_deferring:
            self._write(parameters, row_count, add_to)
            return
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(self._stream):
                self._write(parameters, row_count, add_to)
        finally:  # also after running out of memory, because a capture must end with its streams joined
            # The closure owns the task's inputs, whose memory the first stream must not reuse before the event.
            self._pending.append((self._stream.record_event(), add_to))
        if len(self._pending) > _MAX_PENDING_TASKS:
            torch.cuda.current_stream(self.device).wait_event(self._pending.popleft()[0])

    def join(self) -> None:
        if self._pending:
            torch.cuda.current_stream(self.device).wait_event(self._pending[-1][0])
        self._pending.clear()

    def _write(self, parameters: Sequence[Tensor], row_count: int, add_to: Callable[[Tensor], object]) -> None:
        gradient = self.buffer.get_joined_view(self.buffer.gradients, parameters, row_count) if self.buffer else None
        if gradient is not None:
            add_to(gradient)
        else:
            add_to(gradient := parameters[0].new_zeros(row_count, *parameters[0].shape[1:], requires_grad=False))
            lengths = list(map(len, parameters))
            for parameter, part in zip(parameters, gradient[: sum(lengths)].split(lengths), strict=True):
                if parameter.requires_grad:
                    get_gradient(parameter).add_(part)
        if self.reducer:
            self.reducer.note_write(parameters)


class GradientReducer:
    """Starts each bucket's all-reduce as soon as the last graph of an update has written that bucket.

    A graph records an external event after its last write to each bucket. The collectives themselves stay outside the
    graphs, so a worker that had no batch, or that ran eagerly, makes the same calls in the same order.
    """

    def __init__(self, buffer: ParameterBuffer) -> None:
        self._buffer, self._device = buffer, buffer.gradients.device
        self._stream = torch.cuda.Stream(self._device)
        self._events = [torch.cuda.Event(external=True) for _ in range(0, len(buffer.gradients), BUCKET_SIZE)]
        self._write_counts: dict[Any, Counter[int]] = {}  # by graph key: each bucket's writes in the eager run
        self._writes: Counter[int] = Counter()
        self._expected_writes: Counter[int] | None = None
        self._autograd_buckets: set[int] = set()  # written by torch's own backward functions, at an unknown time
        self.recorded_buckets: frozenset[int] = frozenset()  # those whose events mark their gradients as complete
        for parameter in buffer.spans:
            parameter.register_hook(partial(self._note_autograd_write, self._get_buckets(buffer.spans[parameter])))

    def record_events[Result](self, key: Any, function: Callable[[], Result]) -> tuple[Result, frozenset[int]]:
        """Run `function`, and return its result and the buckets for which it recorded events."""
        is_capturing = torch.cuda.is_current_stream_capturing()
        self._writes, self._expected_writes = Counter(), self._write_counts[key] if is_capturing else None
        try:
            if self._expected_writes is not None:
                for bucket in set(range(len(self._events))) - self._expected_writes.keys():
                    self._events[bucket].record()
            result = function()
        finally:
            self._expected_writes = None
        is_predicted = is_capturing and self._writes == self._write_counts[key]
        self._write_counts[key] = self._writes
        return result, frozenset(range(len(self._events)) if is_predicted else ()) - self._autograd_buckets

    def note_write(self, parameters: Sequence[Tensor]) -> None:
        spans = [self._buffer.spans[parameter] for parameter in parameters if parameter in self._buffer.spans]
        for bucket in {bucket for span in spans for bucket in self._get_buckets(span)}:
            self._writes[bucket] += 1
            if self._expected_writes is not None and self._writes[bucket] == self._expected_writes[bucket]:
                self._events[bucket].record()

    def reduce(self, spans: Sequence[slice], all_reduce: Callable[[Tensor], None]) -> None:
        """From the end of the buffer to its start, which is the order of the backward pass."""
        caller = torch.cuda.current_stream(self._device)
        for span in reversed(spans):
            for bucket in reversed(self._get_buckets(span)):
                if bucket in self.recorded_buckets:
                    self._stream.wait_event(self._events[bucket])
                else:
                    self._stream.wait_stream(caller)
                start, stop = max(span.start, bucket * BUCKET_SIZE), min(span.stop, (bucket + 1) * BUCKET_SIZE)
                with torch.cuda.stream(self._stream):
                    all_reduce(self._buffer.gradients[start:stop])
        caller.wait_stream(self._stream)

    def _note_autograd_write(self, buckets: range, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._autograd_buckets.update(buckets)

    @staticmethod
    def _get_buckets(span: slice) -> range:
        return range(span.start // BUCKET_SIZE, (span.stop - 1) // BUCKET_SIZE + 1)
