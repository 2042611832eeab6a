"""Lengths of vectors, angles between them, and points between two points."""

import math

from dpt.ops.arithmetic import maximum, subtract
from dpt.ops.axes import Axes, some_axes
from dpt.ops.casting import as_double, as_float, convert, detach
from dpt.ops.logic import isfinite, where
from dpt.ops.moments import root, sum_of_squares, wide_sum
from dpt.ops.reductions import MAX, without_axes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def norm(x: TensorLike, p: float | str = "fro", axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The `p`-norm of the elements along `axis`, or of all.

    Args:
        x: Of any shape.
        p: A positive number, `float("inf")`, or "fro" for 2.
        axis: An axis or a list of them. By default, all.
        keepdim: Whether the reduced axes stay, with size 1.

    Example:
        >>> dpt.norm(dpt.to_tensor([[3.0, 4.0], [0.0, 1.0]]), axis=1).tolist()
        [5.0, 1.0]
    """
    p = 2 if p == "fro" else p
    if isinstance(p, str) or not p > 0:
        raise ValueError(f"norm: p must be positive or 'fro', but is {p!r}.")
    values = as_float(x)
    result = convert(wide_norm(values, p, axis), values.dtype)
    return result if keepdim else without_axes(result, some_axes(axis, values.ndim))


def wide_norm(x: Tensor, p: float, axis: Axes) -> Tensor:
    """The `p`-norm in float64, with its axes kept."""
    if p == 2:
        return root(sum_of_squares(x, axis))
    if p == 1:
        return wide_sum(x.abs(), axis)
    if p == math.inf:
        return as_double(x.abs().max(axis, keepdim=True))
    sizes = as_double(x).abs()
    largest = apply(MAX, detach(sizes), axes=some_axes(axis, x.ndim))
    unit = where((largest > 0) & isfinite(largest), largest, 1)  # in which no power overflows
    return _power(_power(sizes / unit, p).sum(axis, keepdim=True), 1 / p) * unit


def _power(x: Tensor, p: float) -> Tensor:
    """With a gradient of 0 at 0, where that of a root is not finite."""
    return where(x == 0, 0, where(x == 0, 1, x) ** p)


def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors of `x1` and `x2` that lie along `axis`.

    The shapes broadcast, and the result lacks that axis. `eps` is the least that the product of the
    two lengths counts as.
    """
    given = as_float(x1)
    x, y = as_double(given), as_double(as_float(x2))
    cosine = (x * y).sum(axis) / maximum(norm(x, 2, axis) * norm(y, 2, axis), eps)
    return convert(cosine, given.dtype)


@method()
def lerp(x: TensorLike, y: TensorLike, weight: TensorLike) -> Tensor:
    """The point at a share `weight` of the way from `x` to `y`."""
    return subtract(y, x) * weight + x
