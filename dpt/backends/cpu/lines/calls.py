"""Prepared calls of lines.c, for the ops that work along one axis."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers
from dpt.backends.expressions import c_type
from dpt.backends.scratch import ScratchPool
from dpt.backends.strides import Axis, axes_of, merged
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.op import DType, Op
from dpt.ops.products import CUMPROD
from dpt.ops.reductions import ARGMAX, ARGMIN, CUMSUM
from dpt.ops.scattering import MAX_ALONG, MULTIPLY_ALONG, PUT_ALONG, WRAPPING
from dpt.ops.searching import SEARCH
from dpt.ops.selection import ADD_ALONG, TAKE_ALONG, TOP_POSITIONS
from dpt.tensor.device import HOST

_TYPES = tuple(map(np.dtype, ("float32", "float64", "int32", "int64")))
_LEAST_SIZE = 2**11  # below which NumPy takes microseconds, and a build would not pay
_LONGEST = 2**31
_LINE = 64  # bytes, of the cache
_BUNDLE_ELEMENTS, _MOST_COPIED_ELEMENTS, _COPIED_LINES = 2**14, 2**20, 16
_BLOCK = 32  # as in ordering.h

_scratch = ScratchPool(lambda size: HOST.empty((size,), np.dtype("uint8")))


class _Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *integers("itemsize", "length", "step"),
        ("strides", c_int64 * MOST_AXES),
        *integers("offset"),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        *integers("option", "axes"),
        ("shape", c_int64 * MOST_AXES),
        *integers("bundle"),
        ("operands", _Operand * 4),
        *integers("scratch_bytes"),
        *[(name, c_void_p) for name in ("scratch", "other_scratch")],
    )


@functools.cache
def _kernels(dtype: DType) -> KernelFile:
    kind = {"T": c_type(dtype), "ITEMSIZE": dtype.itemsize, "IS_FLOAT": int(dtype.kind == "f")}
    return KernelFile("lines/lines.c", tuple(f"-D{name}={x}" for name, x in kind.items()))


def _call(
    function: str, *arrays: np.ndarray, axis: int, option: int = 0, work_bytes: int = 0
) -> NativeCall | None:
    """`arrays` are up to three inputs, and the result. None if they have to go through NumPy."""
    first, result = arrays[0], arrays[-1]
    if first.dtype not in _TYPES or result.ndim > MOST_AXES or not all(x.size for x in arrays):
        return None
    longest = max(x.shape[axis] for x in arrays)
    if max(x.size for x in arrays) < _LEAST_SIZE or longest >= _LONGEST:
        return None
    if len({x.shape[:axis] + x.shape[axis + 1 :] for x in arrays}) > 1:
        raise ValueError(f"Shapes {[x.shape for x in arrays]} may differ only on axis {axis}.")
    others = axes_of(result.shape, arrays)
    others = merged(others[:axis] + others[axis + 1 :]) or [Axis(1, [0] * len(arrays))]
    shape, strides = zip(*others, strict=True)
    are_dense = [x.shape[axis] == 1 or x.strides[axis] == x.itemsize for x in arrays]
    copied = 0 if all(are_dense) else min(_COPIED_LINES, _MOST_COPIED_ELEMENTS // longest)
    bundle = min(max(_BUNDLE_ELEMENTS // max(longest, _BLOCK), copied, 1), shape[-1])

    operands, size = [], _whole_lines(work_bytes)
    for x, is_dense, own in zip(arrays, are_dense, zip(*strides, strict=True), strict=True):
        along, offset = (x.shape[axis], x.strides[axis]), -1 if is_dense else size
        operands.append(_Operand(x.ctypes.data, x.itemsize, *along, own, offset))
        size += 0 if is_dense else bundle * _whole_lines(x.shape[axis] * x.itemsize)
    operands[-1:-1] = [_Operand(offset=-1)] * (4 - len(arrays))
    kernels, scratch = _kernels(first.dtype), _scratch.of_at_least(size)
    kernel = kernels.address(f"dpt_{function}")
    job = _Job(kernel, option, len(shape), shape, bundle, tuple(operands), size)
    job.scratch, job.kept_alive = scratch.ctypes.data, scratch
    return NativeCall(kernels.address("dpt_lines"), job)


def _whole_lines(nbytes: int) -> int:
    """As `pitch_of` in lines.h."""
    return -(-nbytes // _LINE) * _LINE | _LINE


def _top_call(x: np.ndarray, y: np.ndarray, k: int, axis: int, largest: bool) -> NativeCall | None:
    room = min(x.shape[axis], 2 * y.shape[axis]) + 2 * _BLOCK  # in each of two arrays of entries
    return _call("top", x, y, axis=axis, option=largest, work_bytes=2 * room * 2 * x.itemsize)


def _search_call(
    lines: np.ndarray, values: np.ndarray, found: np.ndarray, right: bool
) -> NativeCall | None:
    if not values.ndim or (lines.ndim == 1 and not lines.flags.c_contiguous):
        return None
    lines = np.broadcast_to(lines, (*values.shape[:-1], lines.shape[-1]))
    return _call("search", lines, values, found, axis=values.ndim - 1, option=right)


NATIVE: dict[Op, Callable[..., NativeCall | None]] = {
    ARGMAX: functools.partial(_call, "extreme", option=1),
    ARGMIN: functools.partial(_call, "extreme"),
    TOP_POSITIONS: _top_call,
    SEARCH: _search_call,
    CUMSUM: lambda x, y, axis, reverse: _call("running_sum", x, y, axis=axis, option=reverse),
    CUMPROD: functools.partial(_call, "running_product"),
    TAKE_ALONG: functools.partial(_call, "take"),
    ADD_ALONG: lambda *xs, axis, size: _call(
        "add", *xs, axis=axis, work_bytes=8 * xs[2].shape[axis]
    ),
    MAX_ALONG: lambda *xs, axis, size: _call(
        "maximum", *xs, axis=axis, work_bytes=xs[2].shape[axis]
    ),
    MULTIPLY_ALONG: lambda *xs, axis, size: _call("multiply", *xs, axis=axis),
    PUT_ALONG: functools.partial(_call, "put"),
}
NATIVE |= {wrapping: NATIVE[op] for op, wrapping in WRAPPING.items()}
