"""Moving and repeating the entries along an axis."""

from collections.abc import Sequence

import numpy as np

from dpt.ir.dims import Dim, derive, with_dim
from dpt.ops.axes import Axes, as_dims, as_shape, listed, one_axis, some_axes
from dpt.ops.casting import clone
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly, unsqueeze
from dpt.ops.slicing import concat, narrow, slice_axis
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def flip(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """`x` in reverse order along an axis, or along each of a list."""
    x = as_tensor(x)
    axes = some_axes(axis, x.ndim) if x.ndim and listed(axis) else ()
    for own in axes:
        x = slice_axis(x, own, slice(None, None, -1))
    return x if axes else clone(x)


@method()
def roll(x: TensorLike, shifts: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x` with its entries moved up by `shifts`, wrapping round at the end.

    Give one shift for each axis. With no axis, the flattened tensor is rolled.

    Example:
        >>> dpt.roll(dpt.to_tensor([1, 2, 3]), 1).tolist()
        [3, 1, 2]
    """
    x = as_tensor(x)
    result, axes = (flatten(x), [0]) if axis is None else (x, listed(axis))
    if not axes or len(as_dims(shifts)) != len(axes):
        raise ValueError(f"roll needs one shift for each axis, but got {shifts} and axis={axis}.")
    for shift, own in zip(as_dims(shifts), axes, strict=True):
        result = _rolled(result, shift, one_axis(own, result.ndim))
    return reshape_exactly(result, x.dims)


def _rolled(x: Tensor, shift: Dim, axis: int) -> Tensor:
    size = x.dims[axis]
    is_backward = isinstance(shift, int) and shift < 0
    distance = shift * -1 if is_backward else shift  # ONNX would round a negative quotient up
    rest = distance - distance // derive("max", size, 1) * derive("max", size, 1)
    cut = rest if is_backward else size - rest
    parts = [narrow(x, axis, cut, size - cut), narrow(x, axis, 0, cut)]
    return reshape_exactly(concat(parts, axis), x.dims)


@method()
def repeat_interleave(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> Tensor:
    """Each entry along `axis`, `repeats` times in a row; with no axis, of the flattened tensor.

    `repeats` is a number, or a vector with one for each entry.

    Example:
        >>> dpt.repeat_interleave(dpt.to_tensor([1, 2]), 2).tolist()
        [1, 1, 2, 2]
    """
    x = flatten(x) if axis is None else as_tensor(x)
    axis = one_axis(axis or 0, x.ndim)
    if isinstance(repeats, Tensor) or np.ndim(repeats):
        return x._repeated(as_tensor(repeats), axis)
    (count,) = as_shape([repeats])
    spaced = unsqueeze(x, axis + 1)
    copies = broadcast_to(spaced, with_dim(spaced.dims, axis + 1, count))
    return reshape_exactly(copies, with_dim(x.dims, axis, x.dims[axis] * count))
