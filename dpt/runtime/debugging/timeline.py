"""Records what one worker does, and when."""

import contextlib
import enum
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from dpt import settings

T = TypeVar("T")

MOST_EVENTS = 50_000
"""On each worker's timeline. The totals go on after it is full."""


class Kind(enum.Enum):
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    PEERS = "waiting for peers"
    DATA = "waiting for data"
    STEP = "step"
    COMPILING = "compiling"


class Activity(NamedTuple):
    kind: Kind
    name: str
    source: str = ""


@dataclass
class Timeline:
    events: list[tuple[Activity, float, float]] = field(default_factory=list)
    """Each with its start and length, in seconds."""
    totals: Counter[Activity] = field(default_factory=Counter)
    steps: int = 0
    seconds: float = 0
    """From the end of each counted step's predecessor to its own."""
    _since_last_step: Counter[Activity] = field(default_factory=Counter)
    _last_step_end: float | None = None

    def add(self, activity: Activity, start: float) -> None:
        end = time.perf_counter()
        if len(self.events) < MOST_EVENTS:
            self.events.append((activity, start, end - start))
        self._since_last_step[activity] += end - start  # type: ignore[assignment]
        if activity.kind is Kind.STEP:
            self._end_step(end)

    def _end_step(self, end: float) -> None:
        """A step that was compiled, and the first, say nothing about the others."""
        compiled = any(x.kind is Kind.COMPILING for x in self._since_last_step)
        if self._last_step_end is not None and not compiled:
            self.totals.update(self._since_last_step)
            self.steps += 1
            self.seconds += end - self._last_step_end
        self._since_last_step.clear()
        self._last_step_end = end


@contextlib.contextmanager
def span(kind: Kind, name: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        if active:
            active.add(Activity(kind, name), start)


def waited_for(batches: Iterator[T]) -> Iterator[T]:
    """The same batches, with the time that each takes to come put down as a wait for data."""
    start = time.perf_counter()
    for batch in batches:
        if active:
            active.add(Activity(Kind.DATA, "next batch"), start)
        yield batch
        start = time.perf_counter()


active = Timeline() if settings.profile_file() else None
