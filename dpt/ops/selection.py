"""Picking elements: by index along an axis, by size, or by their side of a diagonal."""

import math
import operator
from typing import Any

from dpt.ir.dims import Dim, broadcast_shapes, same_shape, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import Draw, Op, Sample, Type, Typed
from dpt.ir.program import describe
from dpt.ir.varying import is_int
from dpt.ops.axes import one_axis
from dpt.ops.casting import detach
from dpt.ops.creation import positions, zeros_like
from dpt.ops.families import cuts_across
from dpt.ops.indexing import checked_index, index_select, onnx_add_along, stretched
from dpt.ops.logic import where
from dpt.ops.shapes import flatten, reshape_exactly
from dpt.ops.summation import scatter_sum
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


def _taken(x: Typed, index: Typed, axis: int) -> Type:
    others = [with_dim(y.shape, axis, 0) for y in (x, index)]
    if index.dtype != dtypes.int64 or len(x.shape) != len(index.shape) or not same_shape(*others):
        raise ValueError(f"{describe(index)} cannot index {describe(x)} along axis {axis}")
    return Type(index.shape, x.dtype)


def _placed(picked: Typed, index: Typed, axis: int, size: Dim) -> Type:
    if index.dtype != dtypes.int64 or not same_shape(picked.shape, index.shape):
        raise ValueError(f"{describe(index)} cannot place {describe(picked)}")
    return Type(with_dim(picked.shape, axis, size), picked.dtype)


def flat_places(xp: Any, index: Any, axis: int, shape: tuple[int, ...]) -> Any:
    """Where an index along an axis points, in the flattened array of that shape."""
    places = 0
    for own, length in enumerate(shape):
        line = with_dim((1,) * index.ndim, own, length)
        places = places * length + (index if own == axis else xp.arange(length).reshape(line))
    return places


def _add_along(xp: Any, picked: Any, index: Any, axis: int, size: int) -> Any:
    shape = (*picked.shape[:axis], size, *picked.shape[axis + 1 :])
    picked, most_uses = picked.ravel(), picked.shape[axis]  # NumPy is fastest on vectors
    places = flat_places(xp, index, axis, shape).ravel()
    return scatter_sum(xp, picked, places, math.prod(shape), most_uses).reshape(shape)


def _ranked(x: Typed, k: Dim, axis: int, largest: bool) -> Type:
    size = x.shape[axis]
    is_all = type(k) is type(size) and k == size
    if not is_all and (not is_int(k) or k < 1 or (isinstance(size, int) and k > size)):
        raise ValueError(f"k must be from 1 to the size of axis {axis} of {list(x.shape)}, not {k}")
    return Type(with_dim(x.shape, axis, k), dtypes.int64)


def _top_positions(xp: Any, x: Any, k: int, axis: int, largest: bool) -> Any:
    """Sorting backward, and not the negatives, keeps NaN the largest and ties in their order."""
    order = xp.argsort(xp.flip(x, axis) if largest else x, axis, kind="stable")
    order = x.shape[axis] - 1 - xp.flip(order, axis) if largest else order
    return order[(slice(None),) * axis + (slice(k),)].copy()


def _onnx_top(graph: Any, y: Typed, x: Typed, k: Dim, axis: int, largest: bool) -> Any:
    keys = x if is_float(x.dtype) else graph.cast(x, "int64")
    return graph.several("TopK", 2, keys, graph.sizes([k]), axis=axis, largest=int(largest))[1]


_INDEX = Draw((5, 4), 0, 3, int)
TAKE_ALONG: Op = Op(
    "take_along",
    _taken,
    lambda xp, x, index, axis: xp.take_along_axis(x, index, axis),
    [lambda g, y, x, index, axis: apply(ADD_ALONG, g, index, axis=axis, size=x.dims[axis])],
    cuts_across,
    onnx=lambda graph, y, x, index, axis: graph("GatherElements", x, index, axis=axis),
    samples=[Sample(Draw((5, 3)), _INDEX, axis=1), Sample(Draw((3, 4)), _INDEX, axis=0)],
)
ADD_ALONG: Op = Op(
    "add_along",
    _placed,
    _add_along,
    [lambda g, y, picked, index, axis, size: apply(TAKE_ALONG, g, index, axis=axis)],
    cuts_across,
    onnx=lambda graph, y, picked, index, axis, size: onnx_add_along(
        graph, y, picked, index, axis, picked.shape[axis]
    ),
    samples=[Sample(Draw((5, 4)), _INDEX, axis=axis, size=3) for axis in (0, 1)],
)
TOP_POSITIONS = Op(
    "topk",
    _ranked,
    _top_positions,
    cuts=cuts_across,
    waits=True,
    onnx=_onnx_top,
    samples=[Sample(Draw((5, 3)), k=2, axis=axis, largest=bool(axis)) for axis in (0, 1)],
)


@method()
def gather(x: TensorLike, index: TensorLike, axis: int | None = None) -> Tensor:
    """The entries of `x` along `axis`, by default the first, that `index` names.

    `index` is a vector or a column, or one number, which drops the axis. PyTorch's `gather` is
    `take_along_axis`.

    Example:
        >>> dpt.gather(dpt.to_tensor([[1, 2], [3, 4]]), dpt.to_tensor([1])).tolist()
        [[3, 4]]
    """
    if isinstance(axis, Tensor) and axis.ndim:
        raise TypeError(
            "gather takes the index before the axis, and picks whole rows. For PyTorch's "
            "x.gather(axis, index), write x.take_along_axis(index, axis)."
        )
    x, index = as_tensor(x), as_tensor(index)
    if index.dims[1:] not in ((), (1,)):
        raise ValueError(
            f"gather: an index of shape {index.shape} into {x.shape} must be a vector. For an "
            "index in each row, use take_along_axis."
        )
    return index_select(x, flatten(index) if index.ndim > 1 else index, axis or 0)


@method()
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int) -> Tensor:
    """The elements of `arr` at `indices` along `axis`, with other indices for each row.

    As in NumPy, the two have equally many axes, and broadcast on all but `axis`.

    Example:
        >>> x = dpt.to_tensor([[1, 2], [3, 4]])
        >>> dpt.take_along_axis(x, dpt.to_tensor([[1], [0]]), axis=1).tolist()
        [[2], [3]]
    """
    x, index = as_tensor(arr), as_tensor(indices)
    axis = one_axis(axis, x.ndim)
    misfit = ValueError(
        f"take_along_axis: indices of shape {index.shape} do not fit {x.shape}. They need as many "
        f"axes, and the same sizes or 1 on all but axis {axis}."
    )
    if index.ndim != x.ndim:
        raise misfit
    try:
        common = broadcast_shapes(*(with_dim(y.dims, axis, 1) for y in (x, index)))
    except ValueError:
        raise misfit from None
    index = checked_index(index, x.dims[axis], x)
    x, index = (stretched(y, with_dim(common, axis, y.dims[axis])) for y in (x, index))
    return apply(TAKE_ALONG, x, index, axis=axis)


@method()
def topk(
    x: TensorLike, k: int, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along an axis, and their positions.

    Ties keep their order, and NaN counts as the largest.

    Args:
        x: Of any shape. Both results have the same, but `k` along the axis.
        k: How many to take.
        axis: By default, the last.
        largest: False, for the smallest.
        sorted: Whether they must come in order. They always do.

    Example:
        >>> values, positions = dpt.topk(dpt.to_tensor([3, 9, 5]), 2)
        >>> values.tolist(), positions.tolist()
        ([9, 5], [1, 2])
    """
    return _in_order(x, operator.index(k), -1 if axis is None else axis, largest)


@method()
def sort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in order along `axis`. NaN counts as the largest."""
    return _in_order(x, None, axis, descending)[0]


@method()
def argsort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    """The positions that `sort` takes its elements from. Ties keep their order."""
    return _in_order(x, None, axis, descending)[1]


def _in_order(x: TensorLike, k: int | None, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The first `k` elements, or all, and their positions."""
    x = as_tensor(x)
    line = reshape_exactly(x, x.dims or (1,))
    axis = one_axis(axis, line.ndim)
    count = line.dims[axis] if k is None else k
    found = apply(TOP_POSITIONS, detach(line), k=count, axis=axis, largest=bool(largest))
    values, dims = apply(TAKE_ALONG, line, found, axis=axis), found.dims[: x.ndim]
    return reshape_exactly(values, dims), reshape_exactly(found, dims)


@method()
def tril(x: TensorLike, diagonal: int = 0) -> Tensor:
    """The lower triangle of each matrix in the last two axes, with zeros above.

    `diagonal` is the last one kept: 0 is the main one, and 1 the next one up.

    Example:
        >>> dpt.tril(dpt.ones([2, 2])).tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    x = as_tensor(x)
    return where(_diagonals("tril", x) <= operator.index(diagonal), x, zeros_like(x))


@method()
def triu(x: TensorLike, diagonal: int = 0) -> Tensor:
    """The upper triangle of each matrix, with zeros below. `diagonal` counts as in `tril`."""
    x = as_tensor(x)
    return where(_diagonals("triu", x) >= operator.index(diagonal), x, zeros_like(x))


def _diagonals(name: str, x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"{name} takes matrices, not a tensor of shape {x.shape}.")
    return positions(x.dims[-1]) - positions(x.dims[-2], 1)
