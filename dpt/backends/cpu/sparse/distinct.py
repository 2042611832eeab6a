"""Prepared calls of distinct.c."""

import ctypes
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers

_KERNELS = KernelFile("sparse/distinct.c")
_Distinct = ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64, c_void_p)


class _Ranks(ctypes.Structure):
    _fields_ = (
        *integers("count", "distinct_count"),
        *[(name, c_void_p) for name in ("ids", "distinct", "ranks")],
    )


def distinct_of(ids: np.ndarray) -> np.ndarray | None:
    """None if they have to go through NumPy."""
    if not _are_plain(ids):
        return None
    found, function = np.empty(ids.size, np.int64), _Distinct(_KERNELS.address("dpt_distinct"))
    count = function(ids.ctypes.data, ids.size, found.ctypes.data)
    return found[:count] if count >= 0 else None


def rank_call(ids: np.ndarray, distinct: np.ndarray, ranks: np.ndarray) -> NativeCall | None:
    if not (_are_plain(ids) and _are_plain(distinct)):
        return None
    job = _Ranks(ids.size, len(distinct), *(x.ctypes.data for x in (ids, distinct, ranks)))
    return NativeCall(_KERNELS.address("dpt_ranks"), job)


def _are_plain(ids: np.ndarray) -> bool:
    return ids.flags.c_contiguous and ids.dtype == np.int64
