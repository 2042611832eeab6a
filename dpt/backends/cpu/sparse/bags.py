"""Prepared calls of bags.c."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np

from dpt.backends.base import Resizable, Task
from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers, make
from dpt.ir.op import Op
from dpt.ops.indexing import SCATTER_ADD
from dpt.ops.sequences import BAG, UNBAG
from dpt.ops.summation import is_long

_KERNELS = KernelFile("sparse/bags.c")
_FLAGS = ("is_double", "is_reverse", "is_worth_inverting")
_SIZES = ("samples", "tokens", "table_rows", "row_bytes")


class _Bags(ctypes.Structure):
    _fields_ = (
        *integers(*_FLAGS, *_SIZES),
        *[(name, c_void_p) for name in ("ids", "lengths", "table", "pooled", "spare")],
    )


def _bag_call(
    table: np.ndarray, ids: np.ndarray, lengths: np.ndarray, pooled: np.ndarray, is_reverse: bool
) -> NativeCall | None:
    """None if these arrays have to go through NumPy."""
    arrays = [ids, lengths, table, pooled]
    is_dense = all(array.flags.c_contiguous for array in arrays)
    if not is_dense or table.dtype.char not in "fd" or not ids.dtype == lengths.dtype == np.int64:
        return None
    is_worth_inverting = len(ids) > max(len(lengths), len(table))  # both sides' rows are reused
    if is_reverse and (is_worth_inverting or is_long(len(ids))):
        arrays.append(np.empty(len(table) + len(ids), np.int64))
    sizes = len(lengths), len(ids), len(table), math.prod(table.shape[1:]) * table.itemsize
    flags = table.itemsize == 8, is_reverse, is_worth_inverting
    bags = _Bags(*flags, *sizes, *(x.ctypes.data for x in arrays))
    bags.kept_alive = arrays
    return NativeCall(_KERNELS.address("dpt_bags"), bags)


def resizable_bag(task: Task) -> Resizable | None:
    """None unless only the ids vary."""
    (table, _, lengths), (pooled,) = task.inputs, task.outputs
    if any(x is None for x in (table, lengths, pooled)):
        return None
    no_ids = np.empty(0, task.operation.inputs[1].dtype)
    if (call := _bag_call(table, no_ids, lengths, pooled, is_reverse=False)) is None:
        return None

    def run(arrays: Sequence[Any]) -> None:
        ids = np.ascontiguousarray(arrays[1])
        call.argument.ids, call.argument.tokens = ids.ctypes.data, len(ids)
        make(call)

    return run


def _scatter_call(picked: np.ndarray, ids: np.ndarray, table: np.ndarray) -> NativeCall | None:
    """As the reverse of bags that hold one id each."""
    if not ids.flags.c_contiguous or picked.shape != ids.shape + table.shape[1:]:
        return None
    return _bag_call(table, ids.reshape(-1), np.ones(ids.size, np.int64), picked, is_reverse=True)


NATIVE: dict[Op, Callable[..., NativeCall | None]] = {
    BAG: lambda table, ids, lengths, out: _bag_call(table, ids, lengths, out, is_reverse=False),
    UNBAG: lambda x, ids, lengths, out, rows: _bag_call(out, ids, lengths, x, is_reverse=True),
    SCATTER_ADD: lambda picked, ids, out, rows: _scatter_call(picked, ids, out),
}
