"""Calls of bags.c."""

import ctypes
import math
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.cpu.calls import NativeCall
from dpt.backends.cpu.kernels import KernelFile

_KERNELS = KernelFile("bags.c", ("-funroll-loops",))
_SIZES = ("is_double", "is_reverse", "samples", "tokens", "table_rows", "width")


class _Bags(ctypes.Structure):
    _fields_ = (
        *[(name, c_int64) for name in _SIZES],
        *[(name, c_void_p) for name in ("ids", "lengths", "table", "pooled")],
    )


class _Ranks(ctypes.Structure):
    _fields_ = (
        *[(name, c_int64) for name in ("count", "distinct_count", "bits")],
        *[(name, c_void_p) for name in ("ids", "distinct", "ranks")],
        ("slots", ctypes.POINTER(ctypes.c_int32)),
    )


def bag_call(
    table: np.ndarray, ids: np.ndarray, lengths: np.ndarray, pooled: np.ndarray, is_reverse: bool
) -> NativeCall | None:
    """None if these arrays have to go through NumPy."""
    arrays = ids, lengths, table, pooled
    is_dense = all(array.flags.c_contiguous for array in arrays)
    if not is_dense or table.dtype.char not in "fd" or not ids.dtype == lengths.dtype == np.int64:
        return None
    sizes = len(lengths), len(ids), len(table), math.prod(table.shape[1:])
    bags = _Bags(table.itemsize == 8, is_reverse, *sizes, *(x.ctypes.data for x in arrays))
    return NativeCall(_KERNELS.address("dpt_bags"), bags)


def rank_call(ids: np.ndarray, distinct: np.ndarray, ranks: np.ndarray) -> NativeCall | None:
    if not all(x.flags.c_contiguous and x.dtype == np.int64 for x in (ids, distinct)):
        return None
    bits = len(distinct).bit_length() + 2
    slots = (ctypes.c_int32 * 2**bits)()
    job = _Ranks(
        ids.size, len(distinct), bits, *(x.ctypes.data for x in (ids, distinct, ranks)), slots
    )
    return NativeCall(_KERNELS.address("dpt_ranks"), job)
