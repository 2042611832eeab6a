"""The distinct elements of a tensor, or its distinct entries along an axis."""

from typing import Any

from numpy.typing import DTypeLike

from dpt.ir.dims import product
from dpt.ops.axes import one_axis
from dpt.ops.casting import coerce, detach
from dpt.ops.creation import positions
from dpt.ops.indexing import SCATTER_ADD, TAKE
from dpt.ops.rearranging import moveaxis
from dpt.ops.reductions import cumsum
from dpt.ops.scattering import count_uses
from dpt.ops.selection import argsort
from dpt.ops.shapes import flatten, reshape_exactly
from dpt.ops.slicing import unbind
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike = "int64",
) -> Any:
    """The distinct elements, in rising order. Each one's gradient goes to its first occurrence.

    Args:
        x: Any tensor. No NaN equals another.
        return_index: Also give where each first occurs.
        return_inverse: Also give a vector with each element's position in the result.
        return_counts: Also give how often each occurs.
        axis: Compare whole entries along this axis, and not the flattened elements.
        dtype: That of the positions and counts, int64 or int32.

    Returns:
        The elements, or a tuple of them and what else was asked for, in the order above.

    Example:
        >>> values, counts = dpt.unique(dpt.to_tensor([3, 1, 3]), return_counts=True)
        >>> values.tolist(), counts.tolist()
        ([1, 3], [1, 2])
    """
    rows = _rows(x, axis)
    table = _table(rows)
    order = positions(table.dims[0])
    for column in reversed(unbind(table, 1)):  # each sort is stable
        order = apply(TAKE, order, argsort(apply(TAKE, column, order)))
    starts, runs = _runs(apply(TAKE, table, order))
    index = order._selected(starts)
    extras = [index] if return_index else []
    if return_inverse:
        extras.append(apply(SCATTER_ADD, runs, order, rows=table.dims[0]))
    if return_counts:
        extras.append(count_uses(runs, index.dims[0]))
    return _results(apply(TAKE, rows, index), axis, extras, dtype)


@method()
def unique_consecutive(
    x: TensorLike,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike = "int64",
) -> Any:
    """The first element of each run of equal ones. The arguments are those of `unique`."""
    rows = _rows(x, axis)
    starts, runs = _runs(_table(rows))
    firsts = rows._selected(starts)
    extras = [runs] if return_inverse else []
    if return_counts:
        extras.append(count_uses(runs, firsts.dims[0]))
    return _results(firsts, axis, extras, dtype)


def _rows(x: TensorLike, axis: int | None) -> Tensor:
    x = as_tensor(x)
    return flatten(x) if axis is None else moveaxis(x, one_axis(axis, x.ndim), 0)


def _table(rows: Tensor) -> Tensor:
    return reshape_exactly(detach(rows), (rows.dims[0], product(rows.dims[1:])))


def _runs(table: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, whether it starts a run of equal rows, and the number of its run."""
    place = positions(table.dims[0])
    starts = (place == 0) | (table != apply(TAKE, table, (place - 1).clip(0))).any(1)
    return starts, cumsum(starts) - 1


def _results(rows: Tensor, axis: int | None, extras: list[Tensor], dtype: DTypeLike) -> Any:
    if dtypes.as_dtype(dtype) not in (dtypes.int32, dtypes.int64):
        raise TypeError(f"Positions and counts are int32 or int64, not {dtype}.")
    values = rows if axis is None else moveaxis(rows, 0, axis)
    return (values, *(coerce(x, dtype) for x in extras)) if extras else values
