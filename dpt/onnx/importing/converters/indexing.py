"""Operators that pick or place elements by their positions."""

from typing import Any

import numpy as np

import dpt
from dpt import Tensor
from dpt.ir.dims import is_bound, product
from dpt.onnx.importing.converters.shapes import window
from dpt.onnx.importing.converters.table import Known, Raw, converts, option
from dpt.onnx.importing.values import as_tensor, one
from dpt.ops.axes import one_axis
from dpt.ops.indexing import checked_index
from dpt.ops.shapes import reshape_exactly
from dpt.ops.slicing import select


def _names_all(index: Raw, dims: Any) -> bool:
    """Whether it is a constant list of all positions in order, as exporters index a mask.

    That is only a reshape, which unlike a lookup leaves the rows with their workers.
    """
    if not (isinstance(index, np.ndarray) and is_bound(dims) and index.size):
        return False
    return index.size == product(dims) * len(dims) and np.array_equal(
        index.reshape(-1, len(dims)), np.indices(dims).reshape(len(dims), -1).T
    )


@converts("Gather")
def gather(x: Tensor, index: Raw, *, axis: int) -> Tensor:
    axis = one_axis(axis, x.ndim)
    if isinstance(index, np.ndarray) and index.ndim == 0 and index.dtype.kind == "i":
        return select(x, axis, int(index))
    if _names_all(index, x.dims[axis : axis + 1]):
        return reshape_exactly(x, (*x.dims[:axis], *index.shape, *x.dims[axis + 1 :]))
    return dpt.index_select(x, as_tensor(index), axis)


@converts("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    axis = one_axis(axis, x.ndim)
    for other, size in enumerate(index.dims):
        x = x if other == axis else window(x, other, 0, size)
    return dpt.take_along_axis(x, index, axis)


def _rows(x: Tensor, index: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `index` names merged into one, and the positions on that axis."""
    count = index.shape[-1]
    if not 0 < count <= x.ndim - first:
        raise ValueError("the index's last axis must name some of the data's axes")
    row: Any = 0
    for place, size in enumerate(named := x.dims[first : first + count]):
        row = checked_index(index[..., place], size, x) + (row * size if place else 0)
    return reshape_exactly(x, (*x.dims[:first], product(named), *x.dims[first + count :])), row


@converts("GatherND")
def gather_nd(x: Tensor, index: Raw, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < len(index.shape):
        raise ValueError(f"batch_dims={batch_dims} does not fit the index")
    if not batch_dims and _names_all(index, x.dims[: index.shape[-1]]):
        return reshape_exactly(x, (*index.shape[:-1], *x.dims[index.shape[-1] :]))
    table, rows = _rows(x, as_tensor(index), batch_dims)
    if not batch_dims:
        return dpt.index_select(table, rows)
    batch, rest = rows.dims[:batch_dims], table.dims[batch_dims + 1 :]
    line = reshape_exactly(rows, (*batch, product(rows.dims[batch_dims:]), *[1] * len(rest)))
    return reshape_exactly(dpt.take_along_axis(table, line, batch_dims), rows.dims + rest)


@converts("OneHot")
def one_hot(index: Tensor, depth: Known, values: Tensor, *, axis: int) -> Tensor:
    count = int(depth) if isinstance(depth := one(depth), float) else depth
    axis = one_axis(axis, index.ndim + 1)
    index = index.astype("int64").unsqueeze(axis)
    classes = dpt.arange(count).reshape([-1] + [1] * (index.ndim - 1 - axis))
    return dpt.where((index == classes) | (index + count == classes), values[1], values[0])


_COMBINATIONS = {"none": "assign", "max": "amax", "min": "amin", "add": "add", "mul": "mul"}
_COMBINATIONS |= {"mean": "mean"}


@converts("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    combine = option("reduction", reduction, _COMBINATIONS)
    return dpt.put_along_axis(x, index, updates, axis, combine, broadcast=False)


@converts("ScatterND")
def scatter_nd(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    table, rows = _rows(x, index)
    count, rest = product(rows.dims), table.dims[1:]
    column = reshape_exactly(rows, (count, *[1] * len(rest)))
    values = reshape_exactly(reshape_exactly(updates, rows.dims + rest), (count, *rest))
    combine = option("reduction", reduction, _COMBINATIONS)
    return reshape_exactly(dpt.put_along_axis(table, column, values, 0, combine), x.dims)


@converts("NonZero")
def nonzero(x: Tensor) -> Tensor:
    places: Any = dpt.nonzero(x if x.ndim else x.unsqueeze(0))
    return places.T if x.ndim else places.T[:0]


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return dpt.index_select(x.flatten() if axis is None else x, nonzero(condition)[0], axis or 0)


@converts("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x = x.flatten() if axis is None else x
    values, firsts, inverse, counts = dpt.unique(x, True, True, True, axis)
    if sorted:
        return values, firsts, inverse, counts
    order = dpt.argsort(firsts)
    values, inverse = dpt.index_select(values, order, axis or 0), dpt.argsort(order)[inverse]
    return values, firsts[order], inverse, counts[order]


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    option("the axes", (batch_axis, time_axis), dict.fromkeys([(0, 1), (1, 0)]))
    times, ends = dpt.arange(x.dims[time_axis]).unsqueeze(batch_axis), lengths.unsqueeze(time_axis)
    sources = dpt.where(times < ends, ends - 1 - times, times)
    return dpt.take_along_axis(x, sources.unsqueeze(list(range(2, x.ndim))), time_axis)
