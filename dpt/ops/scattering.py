"""Combining values at the places that an index names: along an axis, or as whole rows.

Indices are checked before they get here, and may repeat. The last of equal indices assigns.
"""

import math
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, product, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import Draw, Op, Sample, Type, Typed
from dpt.ops.casting import as_double, convert, promote, widened
from dpt.ops.creation import full, positions
from dpt.ops.families import cuts_across
from dpt.ops.indexing import LAST_WRITER, SCATTER_ADD, TAKE, takeable
from dpt.ops.logic import where
from dpt.ops.selection import ADD_ALONG, TAKE_ALONG, flat_places
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor


def _folding_along(name: str, ufunc: str, unnamed: int, gradient: Any, onnx: Any) -> Op:
    """As `add_along`, with another way to combine. A place with no values holds `unnamed`."""

    def kernel(xp: Any, values: Any, index: Any, axis: int, size: int) -> Any:
        shape = (*values.shape[:axis], size, *values.shape[axis + 1 :])
        places, values = flat_places(xp, index, axis, shape).ravel(), values.ravel()
        table = xp.full(math.prod(shape), unnamed, values.dtype)
        if ufunc == "maximum":
            table[places] = values  # any one of a place's values will do to start from
        getattr(xp, ufunc).at(table, places, values)
        return table.reshape(shape)

    return Op(
        name, ADD_ALONG.infer, kernel, [gradient], cuts_across, onnx=onnx, samples=ADD_ALONG.samples
    )


def _to_largest(
    g: Tensor, y: Tensor, values: Tensor, index: Tensor, axis: int, size: Dim
) -> Tensor:
    is_largest = values == apply(TAKE_ALONG, y, index, axis=axis)
    return where(is_largest, apply(TAKE_ALONG, g, index, axis=axis), 0)


def _to_factors(
    g: Tensor, y: Tensor, values: Tensor, index: Tensor, axis: int, size: Dim
) -> Tensor:
    """The product of a place's other factors, with zeros counted and not divided by."""

    def at_own_place(op: Op, x: Tensor) -> Tensor:
        return apply(TAKE_ALONG, apply(op, x, index, axis=axis, size=size), index, axis=axis)

    is_zero = convert(values == 0, dtypes.int64)
    factors = as_double(where(is_zero, 1, values))
    others = convert(at_own_place(MULTIPLY_ALONG, factors) / factors, g.dtype)
    others = where(at_own_place(ADD_ALONG, is_zero) > is_zero, 0, others)
    return others * apply(TAKE_ALONG, g, index, axis=axis)


def _onnx_max(graph: Any, y: Typed, values: Typed, index: Typed, axis: int, size: Dim) -> Any:
    """Opset 17 cannot scatter a maximum. In falling order, it is the first to name its place."""
    keys = values
    if is_float(y.dtype):
        keys = graph("Where", is_nan := graph("IsNaN", values), y.dtype.type(-np.inf), values)
    ordered, order = graph.several("TopK", 2, keys, graph.sizes([values.shape[axis]]), axis=axis)
    length, terms = product(y.shape), (product(values.shape),)
    every = graph.reshape(graph("Range", np.int64(0), graph.size(length), np.int64(1)), y.shape)
    named = graph("GatherElements", index, order, axis=axis)
    named = graph.reshape(graph("GatherElements", every, named, axis=axis), terms)
    places, firsts = graph.several("Unique", 2, named)
    largest = graph("Gather", graph.reshape(ordered, terms), firsts)
    table = graph("ScatterElements", graph.full((length,), 0, y.dtype), places, largest)
    table = graph.reshape(table, y.shape)
    if not is_float(y.dtype):
        return table
    nans = graph("Where", is_nan, values, y.dtype.type(0))
    return graph("ScatterElements", table, index, nans, axis=axis, reduction="add")


def _onnx_multiply(graph: Any, y: Typed, values: Typed, index: Typed, axis: int, size: Dim) -> Any:
    ones = graph.full(y.shape, 1, y.dtype)
    return graph("ScatterElements", ones, index, values, axis=axis, reduction="mul")


MAX_ALONG = _folding_along("max_along", "maximum", 0, _to_largest, _onnx_max)
MULTIPLY_ALONG = _folding_along("multiply_along", "multiply", 1, _to_factors, _onnx_multiply)


# For a backend whose kernels can take an index unchecked. Only its compiler emits these.


def _within(xp: Any, index: Any, size: int) -> Any:
    """A negative index counts from the end, and one outside the axis as 0."""
    wrapped = xp.where(index < 0, index + size, index)
    return xp.where((wrapped < 0) | (wrapped >= size), 0, wrapped)


def _wrapping(op: Op) -> Op:
    """The same op, for an index as the user gave it."""

    def kernel(xp: Any, x: Any, index: Any, **attrs: Any) -> Any:
        assert op.kernel
        size = attrs.get("size", x.shape[attrs["axis"]])
        return op.kernel(xp, x, _within(xp, index, size), **attrs)

    return Op(f"wrapping_{op}", op.infer, kernel, cuts=op.cuts, samples=op.samples)


def _assigned(values: Typed, index: Typed, x: Typed, axis: int) -> Type:
    return ADD_ALONG.result_type([values, index], {"axis": axis, "size": x.shape[axis]})


def _put_along(xp: Any, values: Any, index: Any, x: Any, axis: int) -> Any:
    assert MAX_ALONG.kernel
    size, turns = x.shape[axis], xp.ones_like(index).cumsum(axis)
    writers = MAX_ALONG.kernel(xp, turns, _within(xp, index, size), axis, size)
    return xp.where(writers > 0, xp.take_along_axis(values, xp.maximum(writers - 1, 0), axis), x)


WRAPPING = {op: _wrapping(op) for op in (TAKE_ALONG, ADD_ALONG, MAX_ALONG, MULTIPLY_ALONG)}
PUT_ALONG = Op(
    "put_along",
    _assigned,
    _put_along,
    cuts=cuts_across,
    samples=[Sample(Draw((5, 4)), Draw((5, 4), -3, 3, int), Draw((5, 3)), axis=1)],
)


def addable(x: Tensor) -> Tensor:
    """In a type whose partial sums lose nothing."""
    return widened(x) if is_float(x.dtype) else promote(x, at_least="i")[0]


def extreme_along(values: Tensor, index: Tensor, axis: int, size: Dim, largest: bool) -> Tensor:
    """Each place's largest or smallest value. Every value that ties gets the whole gradient."""

    def oriented(x: Tensor) -> Tensor:
        return x if largest else -x if is_float(x.dtype) else ~x

    return oriented(apply(MAX_ALONG, oriented(addable(values)), index, axis=axis, size=size))


def assign_along(x: Tensor, values: Tensor, index: Tensor, axis: int) -> Tensor:
    turns = broadcast_to(positions(index.dims[axis], index.ndim - 1 - axis) + 1, index.dims)
    writers = apply(MAX_ALONG, turns, index, axis=axis, size=x.dims[axis]) - 1
    written = apply(TAKE_ALONG, takeable(values, axis), writers.clip(0), axis=axis)
    return where(writers >= 0, written, x)


def assign_rows(table: Tensor, rows: Tensor, index: Tensor) -> Tensor:
    """`rows` has the shape of `table[index]`."""
    writers = apply(LAST_WRITER, flatten(index), length=table.dims[0])
    rows = reshape_exactly(rows, (product(index.dims), *table.dims[1:]))
    written = apply(TAKE, takeable(rows, 0), writers.clip(0))
    return where(as_column(writers >= 0, table), written, table)


def add_rows(table: Tensor, rows: Tensor, index: Tensor) -> Tensor:
    totals = apply(SCATTER_ADD, addable(rows), index, rows=table.dims[0])
    return convert(table + totals, table.dtype)


def count_uses(index: Tensor, size: Dim) -> Tensor:
    """How often the index names each of so many rows."""
    return apply(SCATTER_ADD, full(index.dims, 1, dtypes.int64), index, rows=size)


def as_column(vector: Tensor, table: Tensor) -> Tensor:
    """Shaped to broadcast, with an entry for each of the table's rows."""
    return reshape_exactly(vector, with_dim((1,) * table.ndim, 0, vector.dims[0]))


def averaged(totals: Tensor, counts: Tensor) -> Tensor:
    """A mean of integers is rounded down, and that of nothing is 0."""
    return totals / counts.clip(1) if is_float(totals.dtype) else totals // counts.clip(1)
