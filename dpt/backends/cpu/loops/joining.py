"""Prepared calls of joining.c, for a large `concat` whose rows are short."""

import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import POINTER, c_void_p

import numpy as np

from dpt.backends.base import Call
from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers
from dpt.backends.strides import Axis, axes_of, merged
from dpt.ir.op import Op
from dpt.ops.slicing import CONCAT

_JOINING = KernelFile("loops/joining.c")
_LEAST_SIZE = 2**18  # below which preparing a call, as a ragged step does at each run, may not pay
_BAND = 2**14  # bytes, which stay in the first cache
_LEAST_ROWS = 2  # in a band
_MOST_PIECES = 8  # in a part's row
_LEAST_ITEMSIZE = 4  # NumPy is faster on narrower elements


class _Part(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("row_stride", "count", "step", "bytes"))


class _Job(ctypes.Structure):
    _fields_ = (
        *integers("rows", "band", "row_bytes", "elements", "count"),
        ("parts", POINTER(_Part)),
        ("target", c_void_p),
    )


def concat_call(*arrays: np.ndarray, axis: int) -> Call:
    """`arrays` are the parts, and then the result."""
    parts, whole = arrays[:-1], arrays[-1]
    return _joining_call(parts, whole, axis) or functools.partial(
        np.concatenate, parts, axis, whole
    )


def _joining_call(parts: tuple[np.ndarray, ...], whole: np.ndarray, axis: int) -> NativeCall | None:
    if whole.size < _LEAST_SIZE or whole.itemsize < _LEAST_ITEMSIZE or not whole.flags.c_contiguous:
        return None
    rows = math.prod(whole.shape[:axis])
    row_bytes = whole.nbytes // rows
    if (band := _BAND // row_bytes) < _LEAST_ROWS:
        return None
    if CONCAT.result_types(parts, {"axis": axis})[0].shape != whole.shape:  # C would trust them
        return None
    matrices = []
    for x in (x for x in parts if x.size):
        if (matrix := _as_matrix(x, whole, axis)) is None:
            return None
        matrices.append(matrix)
    job = _Job(rows, band, row_bytes, whole.size, len(matrices))
    job.parts, job.target = (_Part * len(matrices))(*matrices), whole.ctypes.data
    return NativeCall(_JOINING.address("dpt_join"), job)


def _as_matrix(x: np.ndarray, whole: np.ndarray, axis: int) -> _Part | None:
    """None unless one stride leads from row to row, and one through a row's few pieces."""
    if x.dtype != whole.dtype or np.may_share_memory(x, whole):
        return None
    axes, single = axes_of(x.shape, [x]), [Axis(1, [0])]
    down, across, piece = merged(axes[:axis]) or single, merged(axes[axis:]), x.itemsize
    if across and across[-1].strides[0] == piece:
        piece *= across.pop().size
    across = across or single
    if len(down) > 1 or len(across) > 1 or across[0].size > _MOST_PIECES:
        return None
    return _Part(x.ctypes.data, down[0].strides[0], across[0].size, across[0].strides[0], piece)


NATIVE: dict[Op, Callable[..., Call]] = {CONCAT: concat_call}
