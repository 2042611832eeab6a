"""Prepared calls of transposing.c, for large copies that change which axis is the dense one."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers
from dpt.backends.strides import Axis, axes_of, merged
from dpt.compiler.fuse import MOST_AXES

_TRANSPOSING = KernelFile("loops/transposing.c")
_LEAST_SIZE = 2**19  # smaller arrays stay in the cache
_RUN = 16  # elements, which fill a cache line
_FAR = 256  # bytes
_FAR_IF_WIDE = 4  # elements, of 4 or 8 bytes, for which a plain loop is slow sooner


class _Group(ctypes.Structure):
    _fields_ = (
        *integers("count", "axes"),
        *[(name, c_int64 * MOST_AXES) for name in ("shape", "source", "target")],
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *[(name, _Group) for name in ("outer", "rows", "columns")],
        *integers("itemsize"),
        *[(name, c_void_p) for name in ("source", "target")],
    )


def transposing_call(source: Any, target: Any) -> NativeCall | None:
    """None if a plain loop copies these as fast."""
    if not (isinstance(source, np.ndarray) and source.size >= _LEAST_SIZE):
        return None
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        return None
    if not (source.flags.aligned and target.flags.c_contiguous):
        return None
    axes = merged(axes_of(source.shape, [source, target]))
    steps = [abs(axis.strides[0]) for axis in axes]
    far = _FAR_IF_WIDE * source.itemsize if source.itemsize in (4, 8) else _FAR
    is_scattered = steps[-1] >= far and axes[-1].size >= _RUN // 2
    has_tiny_planes = math.prod(axis.size for axis in axes[-2:]) < _RUN
    if min(steps) in (0, steps[-1]) or not (is_scattered or has_tiny_planes):
        return None
    columns = _take_run(axes)
    axes.sort(key=lambda axis: -abs(axis.strides[0]))
    rows = _take_run(axes)
    groups = (_group(some, source.itemsize) for some in (axes, rows, columns))
    job = _Job(*groups, source.itemsize, source.ctypes.data, target.ctypes.data)
    return NativeCall(_TRANSPOSING.address("dpt_transpose"), job)


def _take_run(axes: list[Axis]) -> list[Axis]:
    """Removes and returns the last axes, as many as it takes to fill a cache line."""
    run: list[Axis] = []
    while axes and math.prod(axis.size for axis in run) < _RUN:
        run.insert(0, axes.pop())
    return run


def _group(axes: Sequence[Axis], itemsize: int) -> _Group:
    shape, strides = zip(*axes or [Axis(1, (0, 0))], strict=True)
    steps = (tuple(n // itemsize for n in side) for side in zip(*strides, strict=True))
    return _Group(math.prod(shape), len(shape), shape, *steps)
