"""Calls of segments.cu, which combines rows that belong together, always in the same order."""

import math
from collections.abc import Callable

import numpy as np

from dpt.backends.cuda import kernels, scratch
from dpt.backends.cuda.kernels import Queued, addresses
from dpt.ir.kinds import is_half
from dpt.ir.op import DType
from dpt.ops.summation import total_type
from dpt.tensor import dtypes
from dpt.tensor.device import Array

_MERGES = ("add", "maximum", "multiply")
_FIRST_RUN = 256


def scatter_add_calls(picked: Array, ids: Array, table: Array, rows: int) -> list[Queued] | None:
    if not (ids.dtype == np.int64 and ids.flags.c_contiguous and picked.flags.c_contiguous):
        return None
    total = total_type(dtypes.float32 if is_half(table.dtype) else table.dtype, ids.size)
    return [
        kernels.zeroing(table),
        *merging_calls("add", table, ids, picked, scratch.arrays, total),
    ]


def merging_calls(
    merge: str,
    table: Array,
    ids: Array,
    rows: Array,
    room: Callable[..., list[Array]],
    total: DType | None = None,
) -> list[Queued]:
    """`ufunc.at` on dense arrays: the ids are sorted, and each one's rows then taken in turn."""
    if not (table.size and ids.size):
        return []
    count, width = ids.size, math.prod(table.shape[1:])
    types = {"T": table.dtype, "Total": total or table.dtype}

    def launch(name: str, threads: int, arrays: list[Array], *words: int) -> list[Queued]:
        kernel = kernels.from_file("segments.cu", name, **types)
        return kernels.over_threads(kernel, threads, [*addresses(arrays), *words], arrays)

    keys, spare = room(*[((count, 2), dtypes.int64)] * 2)
    calls = launch("sort_runs", count, [ids, keys], count, run := _FIRST_RUN)
    while run < count:
        calls += launch("merge_runs", count, [keys, spare], count, run)
        keys, spare, run = spare, keys, 2 * run
    words = count, width, _MERGES.index(merge)
    return calls + launch("merge_at", count * width, [table, keys, rows], *words)


def reducing_calls(merge: str, totals: Array, starts: Array, rows: Array) -> list[Queued]:
    """`ufunc.reduceat` on dense arrays."""
    kernel = kernels.from_file("segments.cu", "reduce_at", T=rows.dtype, Total=rows.dtype)
    arrays, width = [totals, starts, rows], math.prod(rows.shape[1:])
    words = [*addresses(arrays), len(starts), len(rows), width, _MERGES.index(merge)]
    return kernels.over_threads(kernel, totals.size, words, arrays)
