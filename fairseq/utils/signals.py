"""Installing signal handlers for the duration of a block."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handle_signals(signal_numbers: Iterable[int], handler: Callable[[int, Any], object] | int) -> Iterator[None]:
    """Outside the main thread this does nothing, because Python delivers signals only there."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {signal_number: signal.signal(signal_number, handler) for signal_number in signal_numbers}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
