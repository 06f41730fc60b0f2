"""Dynamic loss scaling for float16 training."""

from dataclasses import dataclass
from typing import Annotated

from fairseq.utils.serialization import Key


@dataclass
class LossScale:
    """Keeps float16 gradients in range: halved after an overflow, and doubled after `window` updates without one."""

    value: Annotated[float, Key("value")]
    stable_update_count: Annotated[int, Key("good_updates")] = 0

    def record_overflow(self) -> None:
        self.value, self.stable_update_count = self.value / 2, 0

    def record_update(self, window: int) -> None:
        self.stable_update_count += 1
        if self.stable_update_count >= window:
            self.value, self.stable_update_count = self.value * 2, 0
