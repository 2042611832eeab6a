"""CuPy as array kernels see it: with what it lacks, and with sums that do not depend on timing."""

import functools
import importlib
from typing import Any

import cupy
import numpy as np

from dpt.backends.cuda import segments
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.scratch import own_arrays
from dpt.tensor.device import Array


class _Ufunc:
    """CuPy's ufunc, with an `at` and a `reduceat` that sum in a fixed order."""

    def __init__(self, name: str) -> None:
        self._name, self._own = name, getattr(cupy, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Array:
        return self._own(*arguments, **keywords)

    def at(self, table: Array, ids: Array, rows: Array) -> None:
        """`table` is dense, and `ids` are among its rows."""
        if table.dtype == np.uint64:  # a maximum of positions, whose order does not matter
            self._own.at(table, ids, rows)
        elif table.size and ids.size:
            _make(segments.merging_calls(self._name, table, *_dense(ids, rows, table), own_arrays))

    def reduceat(self, rows: Array, starts: Array) -> Array:
        """`starts` rise strictly."""
        totals = cupy.empty((len(starts), *rows.shape[1:]), rows.dtype)
        _make(segments.reducing_calls(self._name, totals, *_dense(starts, rows, totals)))
        return totals


def _dense(at: Array, rows: Array, out: Array) -> tuple[Array, Array]:
    return cupy.ascontiguousarray(at, np.int64), cupy.ascontiguousarray(rows, out.dtype)


def _make(calls: list[Queued]) -> None:
    for call in calls:
        call()


def _is_opposed(rest: Array, divisor: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


class Arrays:
    add, maximum, multiply = map(_Ufunc, ["add", "maximum", "multiply"])

    @functools.cached_property
    def erf(self) -> Any:
        return importlib.import_module("cupyx.scipy.special").erf

    # On floats CuPy takes the floor of a rounded quotient, so its 1e10 % 3 is 0 in float32.

    def remainder(self, x: Array, y: Array) -> Array:
        if x.dtype.kind != "f":
            return cupy.remainder(x, y)
        rest = cupy.fmod(x, y)
        return cupy.copysign(cupy.where(_is_opposed(rest, y), rest + y, rest), y)

    def floor_divide(self, x: Array, y: Array) -> Array:
        if x.dtype.kind != "f":
            return cupy.floor_divide(x, y)
        rest = cupy.fmod(x, y)
        return cupy.where(y == 0, x / y, cupy.rint((x - rest) / y) - _is_opposed(rest, y))

    def __getattr__(self, name: str) -> Any:
        return getattr(cupy, name)
