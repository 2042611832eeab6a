"""A survivor's side of recovery, in which one worker finishes the iteration that a failure broke.

Survivors halt in the collective that cannot complete, and the launcher lets one of them go on.
From then on it is alone, and each collective either has a caller that can do without the others, or
ends the attempt. The script never sees an exception, after which it might save half an iteration.
"""

import time
from collections.abc import Callable
from typing import NoReturn

from collectives.handshake import DepartureError
from collectives.health import stack_report
from collectives.health.status_page import ORDER, STAGE, Order, Stage, page

_POLL_SECONDS = 0.005

is_alone = False
"""Whether this is the survivor that goes on. It keeps its rank, and the job's size."""
before_giving_up: Callable[[], None] | None = None
"""A last chance to save."""
_handlers = 0


class LostWorkerError(DepartureError):
    """The error for a collective that lacks a worker, raised only for code that can go on."""


class _Handled:
    def __enter__(self) -> None:
        global _handlers
        _handlers += 1

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        global _handlers
        _handlers -= 1


class _Dispensable:
    def __enter__(self) -> None:
        handled.__enter__()

    def __exit__(self, kind: object, error: object, trace: object) -> bool:
        handled.__exit__(kind, error, trace)
        return kind is LostWorkerError and not _handlers


handled = _Handled()
"""Surrounds collectives whose caller catches LostWorkerError."""
dispensable = _Dispensable()
"""Surrounds collectives that a survivor skips, unless it has to abandon a block around them."""


def is_prepared() -> bool:
    """Whether this worker could save if it lost a peer."""
    return page.words[STAGE] == Stage.PREPARED


def must_halt() -> bool:
    return page.words[ORDER] != Order.CARRY_ON and is_prepared()


def halt(cause: str = "") -> NoReturn:
    """Leave a collective for good. A `cause` tells the launcher of a failure that it cannot see."""
    global is_alone
    page.report(Stage.HALTED, cause)
    while page.words[ORDER] != Order.FINISH:  # all but one are killed here
        time.sleep(_POLL_SECONDS)
    is_alone = True
    refuse_collective()


def refuse_collective() -> NoReturn:
    if _handlers:
        raise LostWorkerError("A worker was lost.")
    give_up(f"it needs the lost worker for a collective, and {stack_report.own_line()}")


def give_up(reason: str) -> NoReturn:
    """Tell the launcher why this survivor cannot save, and wait to be killed."""
    global before_giving_up
    last_chance, before_giving_up = before_giving_up, None
    if last_chance:
        last_chance()
    if page.words[STAGE] != Stage.SAVED:  # as in a `finally` block of the script
        page.report(Stage.UNABLE, reason)
    while True:
        time.sleep(1)
