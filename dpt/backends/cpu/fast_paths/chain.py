"""Chains of native calls, which return to Python only where a fast path does not apply."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import NamedTuple

import numpy as np

from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers

KERNELS = KernelFile("fast_paths/fast_paths.c")


class FastPath(NamedTuple):
    """A native call that returns 0, or else a status with which `slow_path` finishes its work."""

    call: NativeCall
    slow_path: Callable[[int], object]


class Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), *integers("bytes"))

    @classmethod
    def of(cls, dense: np.ndarray) -> "Span":
        return cls(dense.ctypes.data, dense.nbytes)


class _Link(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("argument", c_void_p), *integers("can_stop", "status"))


def unless_zero(number: np.ndarray, call: Callable[[], object]) -> FastPath:
    test = NativeCall(KERNELS.address("dpt_stop_unless_zero"), Span.of(number))
    return FastPath(test, lambda status: call())


def chain(calls: Sequence[NativeCall | FastPath]) -> Callable[[], None]:
    """One Python call that makes all of these. It keeps their arguments alive."""
    links = (_Link * (len(calls) + 1))(*map(_link, calls))
    links.kept_alive = calls  # type: ignore[attr-defined]
    slow_paths = {i: x.slow_path for i, x in enumerate(calls) if isinstance(x, FastPath)}
    run_from = KERNELS.library().dpt_run_chain

    def run() -> None:
        position = 0
        while position := run_from(links, position):
            slow_paths[position - 1](links[position - 1].status)

    return run


def _link(call: NativeCall | FastPath) -> _Link:
    function, argument = call.call if isinstance(call, FastPath) else call
    return _Link(function, ctypes.addressof(argument), isinstance(call, FastPath))
