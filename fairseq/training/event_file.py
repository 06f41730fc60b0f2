"""Writing TensorBoard scalars synchronously.

TensorBoard's own writer uses a background thread, which prints a traceback when a write fails and can leave `flush`
blocked.
"""

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names, which must therefore start with the time.
        self.path = directory / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._append_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def _append_event(self, event: Event) -> None:
        with self.path.open("ab") as stream:
            RecordWriter(stream).write(event.SerializeToString())
