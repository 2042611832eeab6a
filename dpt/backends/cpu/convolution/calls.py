"""Prepared calls of the C files beside it, which take dense float32 arrays."""

import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from dpt.backends.base import Call
from dpt.backends.cpu.kernels import CONTRACTING, KernelFile, NativeCall, integers, thread_count
from dpt.backends.scratch import ScratchPool
from dpt.compiler.filters import TO_STORED_FILTERS
from dpt.ir.kinds import is_half
from dpt.ir.op import Op
from dpt.ir.program import Program
from dpt.ops.convolution import CONVOLUTION, TO_FILTERS, TO_IMAGES, windows_of
from dpt.ops.patches import FOLD, UNFOLD, fold_into, most_terms, unfold_into
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SPREAD, WINDOW_SUM
from dpt.ops.summation import is_long
from dpt.ops.windows import Windows, to_channels_first, to_channels_last
from dpt.tensor.device import HOST

_MOST_ELEMENTS = 2**26  # in an image or the filters, which keeps every offset within 32 bits
_PRODUCTS_PER_ELEMENT = 32  # that take as long as reading or writing it
_LEAST_SHARE = 2**15  # elements, below which a thread costs about what it saves

_CONVOLVING = KernelFile("convolution/convolution.c", (CONTRACTING,))
_DEPTHWISE = KernelFile("convolution/depthwise.c", (CONTRACTING,))
_POOLING = KernelFile("convolution/pooling.c")

_scratch = ScratchPool(lambda size: HOST.empty((size,), np.dtype("uint8")))


class _Job(ctypes.Structure):
    _fields_ = (
        *integers("images", "channels", "outputs", "groups"),
        *[(name, c_int64 * 6) for name in ("down", "across")],
        *[(name, c_void_p) for name in ("x", "y", "w", "argmax")],
        *integers("has_channels_last", "most_images", "most_threads"),
        ("scratch", c_void_p),
    )


_Measure = ctypes.CFUNCTYPE(c_int64, ctypes.POINTER(_Job))


def _job(
    x: np.ndarray,
    y: np.ndarray,
    windows: Windows,
    groups: int = 1,
    w: np.ndarray | None = None,
    argmax: np.ndarray | None = None,
) -> _Job | None:
    """None if these arrays have to go through NumPy."""
    has_channels_last = w is not None and w.flags.c_contiguous
    if w is not None and not has_channels_last:
        w = w.transpose(to_channels_first(4))
    given = [a for a in (x, y, w, argmax) if a is not None]
    if not all(a.size and a.flags.c_contiguous and (a is argmax or a.dtype == "f4") for a in given):
        return None
    top, bottom, left, right = windows.padding
    padded = (top + x.shape[1] + bottom) * (left + x.shape[2] + right) * x.shape[3]
    if max(padded, math.prod(y.shape[1:]), 0 if w is None else w.size) > _MOST_ELEMENTS:
        return None
    fields = x.shape[1:3], y.shape[1:3], windows.window, windows.stride, windows.dilation
    axes = zip(*fields, (top, left), strict=True)
    addresses = (None if a is None else a.ctypes.data for a in (x, y, w, argmax))
    job = _Job(len(x), x.shape[3], y.shape[3], groups, *axes, *addresses, has_channels_last, len(x))
    cost = x.size + y.size + (0 if w is None else y.size * w[0].size // _PRODUCTS_PER_ELEMENT)
    job.most_threads = max(min(thread_count(), cost // _LEAST_SHARE), 1)
    return job


def _convolution_call(
    op: Op, x: np.ndarray, w: np.ndarray, y: np.ndarray, groups: int, **attrs: Any
) -> NativeCall | None:
    windows = windows_of(**attrs | {"window": w.shape[1:3]})
    if (job := _job(x, y, windows, groups, w)) is None:
        return None
    kernels = _DEPTHWISE if x.shape[3] == y.shape[3] == groups else _CONVOLVING
    function = kernels.address(f"dpt_{op}")
    scratch = _scratch.of_at_least(_Measure(function)(job))
    job.scratch, job.kept_alive = scratch.ctypes.data, scratch
    return NativeCall(function, job)


def _pooling_call(
    op: Op, x: np.ndarray, y: np.ndarray, argmax: np.ndarray | None = None, **attrs: Any
) -> NativeCall | None:
    windows = windows_of(**attrs, dilation=(1, 1))
    if op is WINDOW_SPREAD and is_long(windows.most_overlaps):
        return None
    job = _job(x, y, windows, argmax=argmax)
    return None if job is None else NativeCall(_POOLING.address(f"dpt_{op}"), job)


def _fold_call(patches: np.ndarray, x: np.ndarray, size: Any, **at: Any) -> Call | None:
    """Straight into its result, unless that is too narrow a type for the totals."""
    if is_half(x.dtype) or is_long(most_terms(patches, **at)):
        return None
    return functools.partial(fold_into, patches, x, **at)


def files_for_groups(program: Program) -> set[KernelFile]:
    """What its convolutions may need besides `FILES`."""
    has_groups = any(x.attrs["groups"] > 1 for x in program.of(CONVOLUTION, TO_IMAGES))
    return {_DEPTHWISE} if has_groups else set()


FILES = dict.fromkeys([CONVOLUTION, TO_IMAGES], _CONVOLVING)
FILES |= dict.fromkeys([WINDOW_MAX, WINDOW_SUM], _POOLING)
NATIVE: dict[Op, Callable[..., Call | None]] = {
    CONVOLUTION: functools.partial(_convolution_call, CONVOLUTION),
    TO_IMAGES: lambda g, w, x, **attrs: _convolution_call(TO_IMAGES, x, w, g, **attrs),
    TO_FILTERS: lambda x, g, w, **attrs: _convolution_call(TO_FILTERS, x, w, g, **attrs),
    TO_STORED_FILTERS: lambda x, g, w, **attrs: _convolution_call(
        TO_FILTERS, x, w.transpose(to_channels_last(4)), g, **attrs
    ),
    WINDOW_MAX: functools.partial(_pooling_call, WINDOW_MAX),
    WINDOW_SUM: lambda x, y, *more, **at: None if more else _pooling_call(WINDOW_SUM, x, y, **at),
    WINDOW_SPREAD: lambda *xs, **at: _pooling_call(WINDOW_SPREAD, xs[-1], *xs[:-1], **at),
    UNFOLD: lambda x, patches, **at: functools.partial(unfold_into, x, patches, **at),
    FOLD: _fold_call,
}
