"""The geometry of the report's loss chart, in SVG coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

type Point = tuple[float, float]  # (update number, loss), or (x, y)

_MAX_TRAIN_POINT_COUNT = 20
_MAX_TICK_INTERVAL_COUNT = 7


@dataclass(frozen=True)
class Axis:
    """A linear mapping from the range of `ticks` to the coordinates from `start` to `stop`."""

    ticks: list[float]
    start: float
    stop: float

    def get_coordinate(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.stop - self.start), 1)


class LossChart:
    width, height = 760, 300

    def __init__(self, train_losses: Sequence[Point], valid_losses: Sequence[Point]) -> None:
        self.train_losses, self.valid_losses = _average_neighbours(train_losses), valid_losses
        update_numbers, losses = zip(*self.train_losses, *valid_losses, strict=True)
        self.x_axis = Axis(_compute_ticks(0, max(update_numbers), min_step=1), 72, self.width - 24)
        self.y_axis = Axis(_compute_ticks(min(losses), max(losses), min_step=0.01), self.height - 44, 24)

    def get_coordinates(self, points: Sequence[Point]) -> list[Point]:
        return [(self.x_axis.get_coordinate(update), self.y_axis.get_coordinate(loss)) for update, loss in points]


def _average_neighbours(points: Sequence[Point]) -> list[Point]:
    """The loss of a few small batches is too noisy to plot."""
    group_size = max(math.ceil(len(points) / _MAX_TRAIN_POINT_COUNT), 1)
    groups = (zip(*group, strict=True) for group in batched(points, group_size))
    return [(fmean(update_numbers), fmean(losses)) for update_numbers, losses in groups]


def _compute_ticks(minimum: float, maximum: float, min_step: float) -> list[float]:
    """Return at least two ticks that enclose the range, at a step of 1, 2 or 5 times a power of ten."""
    min_step = max((maximum - minimum) / _MAX_TICK_INTERVAL_COUNT, min_step)
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    first_index = math.floor(minimum / step)
    last_index = max(math.ceil(maximum / step), first_index + 1)
    return [round(index * step, 6) for index in range(first_index, last_index + 1)]
