"""The order in which waiting jobs join a batch. Costs and loads are shares of a full batch."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from fairseq.inference.model_runner import Job
from fairseq.inference.workers import COST_TOLERANCE, MIN_REFILL_COST

# The first jobs of a submission, up to this cost, are interactive: they take precedence over bulk jobs.
_INTERACTIVE_COST = 0.05
# Each kind of job may occupy this much, even in a full batch, so that neither kind starves the other.
_RESERVED_LOAD = 0.5


@dataclass(slots=True, eq=False)
class Ticket:
    """A submitted job."""

    id: int
    job: Job
    future: Future[Any] = field(default_factory=Future)
    is_interactive: bool = False


class JobQueue:
    """Interactive jobs are first in, first out. The submissions of bulk jobs take turns. It is not thread-safe."""

    def __init__(self) -> None:
        self._interactive: deque[deque[Ticket]] = deque()
        self._bulk: deque[deque[Ticket]] = deque()

    def add(self, tickets: Sequence[Ticket]) -> None:
        """Queue one submission."""
        bulk, cost = deque(tickets), 0.0
        while bulk and (not cost or cost + bulk[0].job.cost <= _INTERACTIVE_COST):
            ticket = bulk.popleft()
            ticket.is_interactive, cost = True, cost + ticket.job.cost
            self._interactive.append(deque([ticket]))
        if bulk:
            self._bulk.append(bulk)

    def clear(self) -> None:
        self._interactive.clear()
        self._bulk.clear()

    def take(self, running: Sequence[Ticket], max_load: float) -> list[Ticket]:
        """Remove and return the jobs that can join a batch of `running` jobs, whose load should be `max_load`."""
        interactive_load = sum(ticket.job.cost for ticket in running if ticket.is_interactive)
        bulk_load = sum(ticket.job.cost for ticket in running if not ticket.is_interactive)
        reserved_load = _RESERVED_LOAD * max_load
        interactive_room = max(max_load - bulk_load, reserved_load) - interactive_load
        tickets = _take_in_turns(self._interactive, interactive_room)
        interactive_load += sum(ticket.job.cost for ticket in tickets)
        bulk_room = max(max_load - interactive_load, reserved_load) - bulk_load
        if max_load < 1 or bulk_room >= MIN_REFILL_COST:
            tickets += _take_in_turns(self._bulk, bulk_room)
        return tickets


def _take_in_turns(submissions: deque[deque[Ticket]], room: float) -> list[Ticket]:
    """Take one job from each of `submissions` in turn, until their costs fill `room`."""
    tickets: list[Ticket] = []
    while submissions and room > COST_TOLERANCE:
        submission = submissions.popleft()
        while submission and submission[0].future.cancelled():
            submission.popleft()
        if submission:
            tickets.append(submission.popleft())
            room -= tickets[-1].job.cost
        if submission:
            submissions.append(submission)
    return tickets
