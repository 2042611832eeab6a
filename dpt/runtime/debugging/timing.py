"""Puts steps, and each of their calls, on the timeline."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from collectives.group import ProcessGroup, Tag
from collectives.health import exits
from collectives.world import connect
from dpt import settings
from dpt.backends.base import Backend, Call
from dpt.ir.program import Operation
from dpt.ir.structural import COLLECTIVES, FEED, FETCH, FUSED
from dpt.runtime.debugging import timeline
from dpt.runtime.debugging.profile_report import report
from dpt.runtime.debugging.timeline import Activity, Kind, span
from dpt.tensor.device import HOST

_MOST_NAMES = 3


@contextlib.contextmanager
def timed_step(comm: ProcessGroup, waits: bool) -> Iterator[None]:
    """Workers that each run the script wait for each other first, so that a late one shows."""
    if timeline.active is None:
        yield
        return
    _report_at_exit()
    with span(Kind.STEP, "step"):
        if waits and comm.size > 1:
            with span(Kind.PEERS, "before the step"):
                comm.handshake(Tag.PROFILE_WAIT)
        yield


def timed_calls(
    calls: Sequence[tuple[Operation, Call]], backend: Backend
) -> Sequence[Callable[[], object]]:
    """In place of `backend.link`. A device that works on its own is timed as a whole."""
    assert timeline.active is not None
    timeline.active.add(Activity(Kind.COMPILING, "plan"), time.perf_counter())
    device, comm = backend.device, backend.comm
    if device is not HOST:
        finish = functools.partial(device.download, device.empty((), np.dtype(bool)))
        whole: list[Call] = [*backend.link([call for _, call in calls]), finish]
        return [_timed(Activity(Kind.COMPUTE, f"all work on {device.name}"), whole)]

    timed, awaited = [], set()
    for operation, call in calls:
        is_collective = operation.op in COLLECTIVES
        if is_collective and operation not in awaited:
            awaited.add(operation)
            barrier = functools.partial(comm.handshake, Tag.PROFILE_WAIT)
            timed.append(_timed(Activity(Kind.PEERS, f"before {operation.type}"), [barrier]))
        kind = Kind.COMMUNICATION if is_collective else Kind.COMPUTE
        activity = Activity(kind, _name_of(operation), operation.source)
        timed.append(_timed(activity, backend.link([call])))
    return timed


def _timed(activity: Activity, calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    assert timeline.active is not None
    add = timeline.active.add

    def run() -> None:
        start = time.perf_counter()
        for call in calls:
            call()
        add(activity, start)

    return run


def _name_of(operation: Operation) -> str:
    if operation.op is not FUSED:
        return operation.type
    members = operation.attrs["body"]
    names = list(dict.fromkeys(x.type for x in members if x.op not in (FEED, FETCH)))
    return "+".join(names[:_MOST_NAMES]) + "+..." * (len(names) > _MOST_NAMES)


@functools.cache
def _report_at_exit() -> None:
    """Exit handlers run last first, so this one finds the communicator still open."""
    comm, path = connect(), settings.profile_file()

    def finish() -> None:
        has_failed = hasattr(sys, "last_value") or exits.status()  # then the peers may be anywhere
        if timeline.active and path and not has_failed:
            report(comm, timeline.active, path)

    exits.at_exit(finish)
