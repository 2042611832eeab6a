"""Prepared calls of resampling.c, which takes dense float32 arrays."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_void_p

import numpy as np

from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers, thread_count
from dpt.backends.scratch import ScratchPool
from dpt.ir.op import Op
from dpt.ops.resampling import RESAMPLE, RESAMPLINGS, TO_ENTRIES, TO_WEIGHTS, as_slabs
from dpt.ops.summation import is_long

_RESAMPLING = KernelFile("resampling/resampling.c")

_totals = ScratchPool(functools.partial(np.empty, dtype="float64"))


class _Job(ctypes.Structure):
    _fields_ = (
        *integers("slabs", "size", "results", "taps", "width", "table_step"),
        *[(name, c_void_p) for name in ("x", "y", "index", "weights", "zeros", "totals")],
        *integers("most_threads"),
    )


def _call(
    op: Op, x: np.ndarray, index: np.ndarray, weights: np.ndarray, y: np.ndarray, axis: int
) -> NativeCall | None:
    """None if these arrays have to go through NumPy."""
    arrays = x, y, index, weights
    if x.dtype != "f4" or not all(a.size and a.flags.c_contiguous for a in arrays):
        return None
    (slabs, size, width), (results, taps) = as_slabs(x, axis).shape, index.shape[-2:]
    table_step = results * taps if index.ndim == 3 else 0
    if is_long(taps) or (op is TO_WEIGHTS and (is_long(width) or not table_step)):
        return None
    zeros = np.zeros(width, "f4")
    addresses = (a.ctypes.data for a in (*arrays, zeros))
    job = _Job(slabs, size, results, taps, width, table_step, *addresses)
    job.kept_alive = [zeros]
    if op is TO_ENTRIES and is_long(results):
        job.most_threads = min(thread_count(), slabs)
        job.kept_alive.append(totals := _totals.of_at_least(job.most_threads * size * width))
        job.totals = totals.ctypes.data
    return NativeCall(_RESAMPLING.address(f"dpt_{op}"), job)


FILES = dict.fromkeys(RESAMPLINGS, _RESAMPLING)
NATIVE: dict[Op, Callable[..., NativeCall | None]] = {
    RESAMPLE: functools.partial(_call, RESAMPLE),
    TO_ENTRIES: lambda y, index, w, x, axis, size: _call(TO_ENTRIES, x, index, w, y, axis),
    TO_WEIGHTS: lambda x, index, y, w, axis: _call(TO_WEIGHTS, x, index, w, y, axis),
}
