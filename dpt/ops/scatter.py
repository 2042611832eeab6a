"""Copies of a tensor with some entries changed, and the reads that mirror them."""

from collections.abc import Sequence

from dpt.ir.dims import Shape, broadcast_shapes, may_equal, product, same_shape, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import Op
from dpt.ops.axes import ShapeLike, one_axis
from dpt.ops.casting import convert, detach
from dpt.ops.creation import full, ones_like, positions, size_of, zeros
from dpt.ops.indexing import TAKE, checked_index, stretched
from dpt.ops.logic import masked_fill, where
from dpt.ops.order_statistics import sharing_gradient
from dpt.ops.rearranging import moveaxis
from dpt.ops.scattering import (
    MULTIPLY_ALONG,
    add_rows,
    addable,
    as_column,
    assign_along,
    assign_rows,
    averaged,
    count_uses,
    extreme_along,
)
from dpt.ops.selection import ADD_ALONG, TAKE_ALONG
from dpt.ops.shapes import flatten, reshape_exactly
from dpt.ops.shortcuts import with_gradients
from dpt.ops.slicing import UNSLICE, narrow, unbind
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike, method

_REDUCTIONS = ("assign", "add", "mul", "multiply", "mean", "amax", "amin")
_TO_TIES = Op(
    "to_ties",
    gradients=[lambda g, z, x, y: where(x == z, g, 0), lambda g, z, x, y: where(y == z, g, 0)],
)


@method()
def scatter(
    x: TensorLike, index: TensorLike, updates: TensorLike, overwrite: bool = True
) -> Tensor:
    """`x` with the rows that `index` names replaced.

    Args:
        x: `[rows, ...]`.
        index: `[n]` or `[n, 1]`, from 0 to `rows - 1`.
        updates: `[n, ...]`.
        overwrite: Whether a row that is named twice gets the last of its updates, or their sum.
            Its old elements count in neither case.

    Example:
        >>> dpt.scatter(dpt.to_tensor([1, 1, 1]), [2, 2], [5, 6], overwrite=False).tolist()
        [1, 1, 11]
    """
    x, index = as_tensor(x), as_tensor(index)
    if not x.ndim or index.dims[1:] not in ((), (1,)):
        raise ValueError(f"scatter: an index of shape {index.shape} cannot name rows of {x.shape}.")
    rows = _updates("scatter", updates, index.dims[:1] + x.dims[1:], x)
    index = checked_index(reshape_exactly(index, index.dims[:1]), x.dims[0], x, wraps=False)
    if overwrite:
        return assign_rows(x, rows, index)
    return add_rows(masked_fill(x, as_column(count_uses(index, x.dims[0]) > 0, x), 0), rows, index)


@method()
def gather_nd(x: TensorLike, index: TensorLike) -> Tensor:
    """The entries of `x` at some coordinates.

    Args:
        x: Any tensor.
        index: `[..., k]`, where each vector holds coordinates on the first `k` axes of `x`.

    Returns:
        A tensor of shape `index.shape[:-1] + x.shape[k:]`.

    Example:
        >>> dpt.gather_nd(dpt.to_tensor([[1, 2], [3, 4]]), [[1, 0], [0, 1]]).tolist()
        [3, 2]
    """
    return apply(TAKE, *_by_coordinates("gather_nd", as_tensor(x), index, wraps=True))


@method()
def scatter_nd_add(x: TensorLike, index: TensorLike, updates: TensorLike) -> Tensor:
    """`x` with updates added at some coordinates.

    Args:
        x: Any tensor.
        index: `[..., k]`, where each vector holds coordinates on the first `k` axes of `x`.
        updates: Of shape `index.shape[:-1] + x.shape[k:]`.
    """
    x = as_tensor(x)
    table, row = _by_coordinates("scatter_nd_add", x, index, wraps=False)
    rows = _updates("scatter_nd_add", updates, row.dims + table.dims[1:], x)
    return reshape_exactly(add_rows(table, rows, row), x.dims)


@method()
def scatter_nd(index: TensorLike, updates: TensorLike, shape: ShapeLike) -> Tensor:
    """`scatter_nd_add` into zeros of that shape."""
    return scatter_nd_add(zeros(shape, as_tensor(updates).dtype), index, updates)


@method()
def index_add(x: TensorLike, index: TensorLike, axis: int, value: TensorLike) -> Tensor:
    """`x` with the entries of `value` added to those along `axis` that `index` names.

    Args:
        x: Any tensor.
        index: `[n]`. An entry that is named twice gets both additions.
        axis: The axis.
        value: The shape of `x`, but for a size of `n` on that axis.
    """
    x, index, axis = _along("index_add", x, index, axis)
    rows = _updates("index_add", value, with_dim(x.dims, axis, index.dims[0]), x)
    if axis == 0:
        return add_rows(x, rows, index)
    return moveaxis(add_rows(moveaxis(x, axis, 0), moveaxis(rows, axis, 0), index), 0, axis)


@method()
def index_fill(x: TensorLike, index: TensorLike, axis: int, value: TensorLike) -> Tensor:
    """`x` with one number, `value`, in the entries along `axis` that the vector `index` names."""
    x, index, axis = _along("index_fill", x, index, axis)
    is_named = count_uses(index, x.dims[axis]) > 0
    mask = reshape_exactly(is_named, with_dim((1,) * x.ndim, axis, x.dims[axis]))
    return masked_fill(x, mask, reshape_exactly(as_tensor(value), ()))


@method()
def index_put(
    x: TensorLike, indices: Sequence[TensorLike], value: TensorLike, accumulate: bool = False
) -> Tensor:
    """A copy of `x` after `x[indices] = value`.

    Args:
        x: Any tensor.
        indices: A tuple of integer tensors or masks, for the leading axes.
        value: Broadcasts to the shape of `x[indices]`.
        accumulate: Whether to add, once for each time that an entry is named, and not assign.
    """
    x, coordinates = as_tensor(x), []
    if not isinstance(indices, tuple | list):
        raise TypeError("index_put takes a tuple of indices, one for each leading axis.")
    for index in map(as_tensor, indices):
        if index.dtype != dtypes.bool_:
            coordinates.append(index)
        elif same_shape(index.dims, x.dims[len(coordinates) :][: index.ndim]):
            coordinates += unbind(index.nonzero(), 1)
        else:
            raise IndexError(f"A mask of shape {index.shape} does not fit {x.shape}.")
    if not 0 < len(coordinates) <= x.ndim:
        raise IndexError(f"index_put: {len(coordinates)} indices do not fit shape {x.shape}.")
    dims = broadcast_shapes(*(index.dims for index in coordinates))
    table, row = _as_rows(x, coordinates, dims, wraps=True)
    rows = stretched(convert(as_tensor(value), x.dtype), row.dims + table.dims[1:])
    return reshape_exactly((add_rows if accumulate else assign_rows)(table, rows, row), x.dims)


@method()
def index_sample(x: TensorLike, index: TensorLike) -> Tensor:
    """From each row of `x`, `[rows, n]`, the elements that that row of `index` names."""
    x, index = as_tensor(x), as_tensor(index)
    if (x.ndim, index.ndim) != (2, 2) or not may_equal(x.dims[0], index.dims[0]):
        raise ValueError(
            f"index_sample takes matrices with equally many rows, not {x.shape} and {index.shape}."
        )
    return apply(TAKE_ALONG, x, checked_index(index, x.dims[1], x, wraps=False), axis=1)


@method()
def take(x: TensorLike, index: TensorLike, mode: str = "raise") -> Tensor:
    """The elements at some positions of the flattened tensor, in the shape of `index`.

    Args:
        x: Any tensor.
        index: Integers.
        mode: For a position out of range, `"raise"`, `"wrap"` round, or `"clip"` to the ends.
    """
    line, index = flatten(x), as_tensor(index)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode != "raise":
        index, size = index + full([], 0, dtypes.int64), size_of(line.dims[0])
        index = index % size if mode == "wrap" else index.maximum(0).minimum(size - 1)
    return apply(TAKE, line, checked_index(index, line.dims[0], as_tensor(x)))


@method()
def put_along_axis(
    arr: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Tensor:
    """`arr` with values put where `take_along_axis` would take them from.

    Args:
        arr: Any tensor.
        indices: Positions along `axis`, with as many axes as `arr`.
        values: A number, or a tensor that broadcasts to the shape of `indices`.
        axis: The axis.
        reduce: How the values for one element combine: `"assign"` keeps the last, and the others
            are `"add"`, `"mul"` or `"multiply"`, `"mean"`, `"amax"` and `"amin"`.
        include_self: Whether the old element is combined with them.
        broadcast: Whether `indices` broadcasts to `arr` on the other axes. If not, it may be
            smaller than `arr` and `values`, and covers their first entries.

    Example:
        >>> dpt.put_along_axis(dpt.zeros([2, 3]), [[2], [0]], 1.0, axis=1).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    x, index = as_tensor(arr), as_tensor(indices)
    axis, values = one_axis(axis, x.ndim), convert(as_tensor(values), x.dtype)
    if reduce not in _REDUCTIONS:
        raise ValueError(f"put_along_axis: reduce must be one of {_REDUCTIONS}, not {reduce!r}.")
    others = zip(with_dim(index.dims, axis, 0), with_dim(x.dims, axis, 0), strict=False)
    known = [(a, b) for a, b in others if isinstance(a, int) and isinstance(b, int)]
    if index.ndim != x.ndim or any(1 != a != b if broadcast else a > b for a, b in known):
        raise ValueError(
            f"put_along_axis: indices of shape {index.shape} do not fit {x.shape} on axis {axis}."
        )
    index = checked_index(index, x.dims[axis], x)
    if broadcast:
        index = stretched(index, with_dim(x.dims, axis, index.dims[axis]))
        return _combined(x, stretched(values, index.dims), index, axis, reduce, include_self)
    values = _corner(values, index.dims) if values.size != 1 else stretched(values, index.dims)
    covered = _corner(x, with_dim(index.dims, axis, x.dims[axis]))
    return _over_corner(x, _combined(covered, values, index, axis, reduce, include_self))


def _combined(
    x: Tensor, values: Tensor, index: Tensor, axis: int, reduce: str, include_self: bool
) -> Tensor:
    if reduce == "assign":
        return assign_along(x, values, index, axis)
    size, values = x.dims[axis], addable(values)

    def total(terms: Tensor) -> Tensor:
        return apply(ADD_ALONG, terms, index, axis=axis, size=size)

    if reduce in ("amax", "amin"):
        result = extreme_along(values, index, axis, size, largest=reduce == "amax")
        if include_self:
            own = addable(x)
            found = where(total(ones_like(index, dtypes.int32)) > 0, result, detach(own))
            with no_grad():
                result = own.maximum(found) if reduce == "amax" else own.minimum(found)
            result = with_gradients(_TO_TIES, result, own, found)
        if is_float(x.dtype):
            is_tie = values == apply(TAKE_ALONG, detach(result), index, axis=axis)
            ties = total(convert(is_tie, dtypes.int64))
            result = sharing_gradient(result, ties + (own == result) if include_self else ties)
    elif reduce in ("mul", "multiply"):
        result = apply(MULTIPLY_ALONG, values, index, axis=axis, size=size)
        result = x * result if include_self else result
    else:
        result = x + total(values) if include_self else total(values)
    if reduce == "mean":
        result = averaged(result, total(ones_like(index)) + int(include_self))
    result = convert(result, x.dtype)
    return result if include_self else where(total(ones_like(index)) > 0, result, x)


def _corner(x: Tensor, dims: Shape) -> Tensor:
    """The first entries on each axis."""
    if x.ndim != len(dims):
        raise ValueError(f"put_along_axis: values of shape {x.shape} do not cover {list(dims)}.")
    for axis, dim in enumerate(dims):
        x = x if dim == x.dims[axis] else narrow(x, axis, 0, dim)
    return x


def _over_corner(x: Tensor, corner: Tensor) -> Tensor:
    is_covered = full([], True, dtypes.bool_)
    for axis, (dim, size) in enumerate(zip(corner.dims, x.dims, strict=True)):
        if dim != size:
            corner = apply(UNSLICE, corner, axis=axis, start=0, size=size, step=1)
            is_covered &= positions(size, x.ndim - 1 - axis) < size_of(dim)
    return where(is_covered, corner, x)


def _updates(name: str, given: TensorLike, dims: Shape, x: Tensor) -> Tensor:
    rows = convert(as_tensor(given), x.dtype)
    if not same_shape(rows.dims, dims):
        raise ValueError(
            f"{name}: for this index into {x.shape}, the new entries must have shape "
            f"{list(dims)}, not {rows.shape}."
        )
    return rows


def _along(name: str, x: TensorLike, index: TensorLike, axis: int) -> tuple[Tensor, Tensor, int]:
    x, index = as_tensor(x), as_tensor(index)
    if index.ndim > 1:
        raise ValueError(f"{name}: the index must be a vector, not shape {index.shape}.")
    axis = one_axis(axis, x.ndim)
    return x, checked_index(flatten(index), x.dims[axis], x), axis


def _by_coordinates(name: str, x: Tensor, given: TensorLike, wraps: bool) -> tuple[Tensor, Tensor]:
    index = as_tensor(given)
    if not index.ndim or not isinstance(index.dims[-1], int) or index.dims[-1] > x.ndim:
        raise ValueError(
            f"{name}: the last axis of the index, {index.shape}, must hold at most one coordinate "
            f"for each axis of {x.shape}."
        )
    return _as_rows(x, unbind(index, -1), index.dims[:-1], wraps)


def _as_rows(
    x: Tensor, coordinates: Sequence[Tensor], dims: Shape, wraps: bool
) -> tuple[Tensor, Tensor]:
    """`x` as a table with a row for each combination of coordinates, and the rows named."""
    row, count = full(dims, 0, dtypes.int64), len(coordinates)
    for index, size in zip(coordinates, x.dims, strict=False):
        row = row * size_of(size) + checked_index(index, size, x, wraps)
    return reshape_exactly(x, (product(x.dims[:count]), *x.dims[count:])), row
