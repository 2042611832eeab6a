"""Follows readings of the clock through a body, which needs no new trace if it only logs them.

A reading is known by its identity, and so is each number or text that is computed from one. If
that is an object that Python shares, such as 0, its other uses pass for the clock's, which is safe.
"""

import datetime
import gc
import os
import time
import types
from collections.abc import Callable
from typing import Any

from dpt.runtime.guards.locations import is_a
from dpt.runtime.guards.trust import NATIVE_BOUND, NATIVE_METHODS, Unguardable
from dpt.tensor.tensor import Tensor

SOURCES = (
    *(time.time, time.perf_counter, time.monotonic, time.process_time, time.thread_time),
    *(time.time_ns, time.perf_counter_ns, time.monotonic_ns, time.process_time_ns),
    *(time.strftime, time.ctime, time.asctime, time.localtime, time.gmtime),
    *(datetime.datetime.now, datetime.date.today, os.getpid),
)
"""With the process's id, which is logged for the same reasons."""

_SCALARS = {int, float, str, datetime.date, datetime.datetime, datetime.timedelta, time.struct_time}
_CONVERSIONS = (abs, float, format, int, max, min, repr, round, str, datetime.timedelta)


class Readings:
    def __init__(self) -> None:
        self.by_id: dict[int, object] = {}

    def add(self, item: object) -> None:
        """Anything but a number, a text or a date cannot be followed: a bool is for branching."""
        if type(item) not in _SCALARS:
            raise misuse()
        self.by_id[id(item)] = item  # kept alive, so that the id stays its own

    def are_in(self, operand: Any) -> bool:
        """Whether it is one, or is an index, a method or a call's arguments that hold one."""
        if type(operand) in (tuple, slice, *NATIVE_BOUND):
            return any(map(self.are_in, gc.get_referents(operand)))
        return id(operand) in self.by_id

    def are_kept_by(self, holder: object, is_outside: Callable[[object], bool]) -> bool:
        """Whether one is anywhere in what the body made."""
        pending, seen = [holder], set()
        while pending:
            if id(item := pending.pop()) in self.by_id:
                return True
            if id(item) not in seen and not is_outside(item) and not is_a(item, Tensor):
                seen.add(id(item))
                pending += gc.get_referents(item)
        return False


def misuse() -> Unguardable:
    return Unguardable("uses the clock or the process's id for more than a log")


def is_plain(operand: Any) -> bool:
    """Whether computing with it runs no Python code, and reads nothing that could change."""
    kind = type(operand)
    if kind is tuple:
        return all(map(is_plain, operand))
    if kind is types.BuiltinFunctionType and type(operand.__self__) in _SCALARS:
        return True
    if kind in NATIVE_METHODS:
        return operand.__objclass__ in _SCALARS
    return kind in _SCALARS or any(operand is x for x in _CONVERSIONS)
