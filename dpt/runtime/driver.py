"""Chooses who runs a step: the launched workers, this process and its helpers, or it alone."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

from collectives import environment
from collectives.world import connect
from dpt import settings
from dpt.runtime.debugging import timeline
from dpt.runtime.debugging.nans import run_checked
from dpt.runtime.debugging.timing import timed_step
from dpt.runtime.feeds import Feed
from dpt.runtime.step import Step
from dpt.runtime.workers.group import Team
from dpt.runtime.workers.pool import HelpedTeam
from dpt.tensor.device import HOST, Array, Device
from dpt.tensor.mode import current_device
from launch import cores

T = TypeVar("T")

_checks_nan = settings.checks_nan()
_helped: dict[int, HelpedTeam] = {}
one_step_at_a_time = threading.RLock()  # all plans share their scratch memory


def run_step(step: Step, feeds: Mapping[str, Feed], workers: int | None = None) -> list[Array]:
    """`workers` takes the place of CPU_NUM. A launcher overrides both."""
    with one_step_at_a_time:
        team = current_team(workers)
        if not (_checks_nan or timeline.active):
            return team.run(step, feeds)
        with timed_step(team.comm, meets=_is_launched()):
            return run_checked(team, step, feeds) if _checks_nan else team.run(step, feeds)


def run_alone_or_launched(run: Callable[[Team], T]) -> T:
    """For work that cannot be sent to helpers."""
    with one_step_at_a_time:
        team = _world(current_device())
        with timed_step(team.comm, meets=True):
            return run(team)


def report(step: Step, workers: int | None = None) -> str:
    """What the step sends between workers."""
    return current_team(workers).plan(step).report


def current_team(workers: int | None = None) -> Team:
    device = current_device()
    if _is_launched() or device is not HOST:  # CPU_NUM counts processor cores
        return _world(device)
    size = workers or cores.cpu_num() or 1
    if size == 1:
        return _world(device)
    team = _helped.get(size)
    if team is None or not team.is_open or team.owner != os.getpid():
        team = _helped[size] = HelpedTeam(size)
    return team


@functools.cache
def _is_launched() -> bool:
    return environment.membership() is not None


@functools.cache
def _world(device: Device) -> Team:
    return Team(connect(), device)
