"""Sums of arrays whose rounding error does not grow with their length.

Each addition to a running total rounds, so a million float32 terms taken in turn lose five of their
seven digits. A long sum is therefore taken as a tree of short runs, or in float64.
"""

import math
from typing import Any

from dpt.ir.dims import Dim
from dpt.ir.op import DType
from dpt.tensor import dtypes

# These are mirrored in backends/cpu/include/summation.h.
LONGEST_PLAIN_SUM = 512
"""A sum of up to so many terms is taken in turn."""
RUN = 64
"""A longer one is cut into runs of at most so many."""
DEEPEST_PLAIN_PRODUCT = 4096
"""Likewise for the terms of a matrix product, whose parts cost more to join."""

_PAIRWISE_IN_NUMPY = 8192  # along the dense axis, and within one of its buffers


def is_long(terms: Dim) -> bool:
    """A count that is not known yet may be."""
    return not isinstance(terms, int) or terms > LONGEST_PLAIN_SUM


def total_type(dtype: DType, terms: Dim) -> DType:
    """The type for a running total of so many terms."""
    return dtypes.float64 if dtype == dtypes.float32 and is_long(terms) else dtype


def tree_sum(xp: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """The sum over `axes`, which are kept with size 1."""
    if x.dtype.kind == "f" and is_long(_terms(x, axes)):
        while _terms(x, axes) > RUN:
            x = _shortened(xp, x, max(axes, key=x.shape.__getitem__))
    return xp.sum(x, axes, keepdims=True)


def _terms(x: Any, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _shortened(xp: Any, x: Any, axis: int) -> Any:
    """With the same sum along `axis`, and about a RUN-th of its length."""
    length, before = x.shape[axis], (slice(None),) * axis
    if length <= (_PAIRWISE_IN_NUMPY if x.strides[axis] == x.itemsize else RUN):
        return xp.sum(x, axis, keepdims=True)
    runs = length // RUN
    whole, rest = x[(*before, slice(RUN * runs))], x[(*before, slice(RUN * runs, None))]
    sums = xp.sum(whole.reshape(*x.shape[:axis], RUN, runs, *x.shape[axis + 1 :]), axis)
    if length % RUN:
        first = sums[(*before, slice(1))]
        first += xp.sum(rest, axis, keepdims=True)
    return sums


def scatter_sum(xp: Any, rows: Any, ids: Any, length: int, most_uses: int) -> Any:
    """A table of `length` rows, each the sum of the `rows` that have its id."""
    table_shape, wide = (length, *rows.shape[ids.ndim :]), total_type(rows.dtype, most_uses)
    if wide == rows.dtype or length <= ids.size:
        totals = xp.zeros(table_shape, wide)
        xp.add.at(totals, ids, rows.astype(wide, copy=False))
        return totals.astype(rows.dtype, copy=False)
    # A large table is not worth widening. Any one place of an id will do to hold its total.
    places = xp.empty(length, "int64")
    places[ids] = xp.arange(ids.size).reshape(ids.shape)
    table, places = xp.zeros(table_shape, rows.dtype), places[ids]
    table[ids] = scatter_sum(xp, rows, places, ids.size, most_uses)[places]
    return table


def deep_product(xp: Any, x: Any, y: Any, run: int = DEEPEST_PLAIN_PRODUCT) -> Any:
    """The matrix product. The halves of a long inner axis are multiplied apart, and added."""
    depth = x.shape[-1]
    if depth <= run or x.dtype.kind != "f":
        return xp.matmul(x, y)
    half = depth // 2
    total = deep_product(xp, x[..., :half], y[..., :half, :], run)
    total += deep_product(xp, x[..., half:], y[..., half:, :], run)
    return total
