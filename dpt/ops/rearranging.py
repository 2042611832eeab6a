"""Conveniences that only reshape, transpose and slice."""

import builtins
from collections.abc import Sequence
from typing import Any

from dpt.ir.dims import Dim, Shape, broadcast_shapes, product
from dpt.ops.axes import ShapeLike, as_dims, as_shape, listed, one_axis, some_axes
from dpt.ops.casting import clone
from dpt.ops.reordering import flip
from dpt.ops.shapes import broadcast_to, reshape, reshape_exactly, transpose
from dpt.ops.slicing import slice_axis, unbind
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method
from dpt.tensor.views import view


def as_lines(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With those axes merged into one, which comes last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    dims = (*(x.dims[axis] for axis in kept), product(x.dims[axis] for axis in axes))
    order = [*kept, *axes]
    return reshape_exactly(x if order == sorted(order) else transpose(x, order), dims)


def reduced_dims(x: Tensor, axes: Sequence[int], keepdim: bool) -> Shape:
    """The shape of a reduction over those axes."""
    return tuple(1 if a in axes else d for a, d in enumerate(x.dims) if keepdim or a not in axes)


@method()
@view()
def unstack(x: TensorLike, axis: int = 0, num: int | None = None) -> list[Tensor]:
    """The tensors that `stack` would join into `x`.

    Args:
        x: Any tensor.
        axis: The axis to take apart.
        num: Its size, needed only if a feed decides that.
    """
    x = as_tensor(x)
    axis = one_axis(axis, x.ndim)
    if num is not None:
        if isinstance(x.dims[axis], int) and num != x.dims[axis]:
            raise ValueError(f"unstack: axis {axis} of shape {x.shape} does not have size {num}.")
        x = reshape_exactly(x, (*x.dims[:axis], num, *x.dims[axis + 1 :]))
    return unbind(x, axis)


@method()
@view()
def slice(input: TensorLike, axes: Sequence[int], starts: Any, ends: Any) -> Tensor:
    """`input[start:end]` on each of some axes.

    Args:
        input: Any tensor.
        axes: The axes to cut.
        starts: The first position on each. As in Python, a negative one counts from the end.
        ends: The position to stop before, on each.
    """
    return strided_slice(input, axes, starts, ends, [1] * len(listed(axes)))


@method()
@view()
def strided_slice(
    x: TensorLike, axes: Sequence[int], starts: Any, ends: Any, strides: Any
) -> Tensor:
    """`x[start:end:stride]` on each of some axes.

    Args:
        x: Any tensor.
        axes: The axes to cut.
        starts: The first position on each. As in Python, a negative one counts from the end.
        ends: The position to stop before. Going backward, -1 lies before the first entry.
        strides: The step on each, which may be negative.
    """
    x, lists = as_tensor(x), [as_dims(part) for part in (axes, starts, ends, strides)]
    if len(set(map(len, lists))) > 1:
        raise ValueError(f"Each of the axes {list(axes)} needs one start, one end and one stride.")
    some_axes(axes, x.ndim)  # raises for one that is named twice
    windows: Any = zip(*lists, strict=True)
    for axis, start, end, stride in windows:
        window = builtins.slice(start, None if end == -1 and stride < 0 else end, stride)
        x = slice_axis(x, one_axis(axis, x.ndim), window)
    return x if lists[0] else clone(x)


@method()
@view()
def moveaxis(
    x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int]
) -> Tensor:
    """`x` with the axes `source` moved to the places `destination`. The others keep their order."""
    x = as_tensor(x)
    moved, places = ([one_axis(a, x.ndim) for a in listed(axes)] for axes in (source, destination))
    if not len(moved) == len(places) == len(set(moved)) == len(set(places)):
        raise ValueError(f"moveaxis: {source} and {destination} must pair distinct axes.")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@method()
@view()
def unflatten(x: TensorLike, axis: int, shape: ShapeLike) -> Tensor:
    """`x` with one axis split into the sizes `shape`, of which one may be -1."""
    x = as_tensor(x)
    axis = one_axis(axis, x.ndim)
    return reshape(x, (*x.dims[:axis], *as_dims(shape), *x.dims[axis + 1 :]))


@method()
def rot90(x: TensorLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """`x` after `k` quarter turns, from the first of two `axes` toward the second."""
    x = as_tensor(x)
    if len(some_axes(axes, x.ndim)) != 2 or len(axes) != 2:
        raise ValueError(f"rot90 turns in the plane of two axes, not {list(axes)}.")
    turned = flip(x, [[], [axes[1]], list(axes), [axes[0]]][k % 4])
    return moveaxis(turned, axes, axes[::-1]) if k % 2 else turned


def meshgrid(*args: TensorLike) -> list[Tensor]:
    """The coordinates of each point of a grid.

    Args:
        *args: A vector for each axis, or one list of them.

    Returns:
        For each vector, a tensor of shape `[len(args[0]), len(args[1]), ...]`.

    Example:
        >>> rows, columns = dpt.meshgrid(dpt.arange(2), dpt.arange(3))
        >>> columns.tolist()
        [[0, 1, 2], [0, 1, 2]]
    """
    is_list = len(args) == 1 and isinstance(args[0], list | tuple)
    vectors = [as_tensor(x) for x in (args[0] if is_list else args)]
    if any(x.ndim > 1 for x in vectors):
        raise ValueError(f"meshgrid takes vectors, not shapes {[x.shape for x in vectors]}.")
    dims = tuple(product(x.dims) for x in vectors)
    lines = [(dim,) + (1,) * (len(dims) - 1 - axis) for axis, dim in enumerate(dims)]
    return [broadcast_to(line, dims) for line in map(reshape_exactly, vectors, lines)]


def broadcast_shape(x_shape: ShapeLike, y_shape: ShapeLike) -> list[Dim]:
    """The shape of an elementwise result of tensors with these shapes."""
    return list(broadcast_shapes(as_shape(x_shape), as_shape(y_shape)))


def broadcast_tensors(input: Sequence[TensorLike]) -> list[Tensor]:
    """The tensors of a list, each stretched to the shape that they broadcast to."""
    tensors = [as_tensor(x) for x in input]
    dims = broadcast_shapes((), *(x.dims for x in tensors))
    return [broadcast_to(x, dims) for x in tensors]
