"""Variances, and the sums in float64 that they and the norms are made of.

In float32, the square of 1e20 overflows and that of 1e-23 is zero, and the mean of equal numbers
can differ from them, which a norm would magnify. In float64 none of that befalls a float32 input.
"""

from collections.abc import Callable

from dpt.ir.op import Op
from dpt.ops.arithmetic import maximum
from dpt.ops.axes import Axes, refuse_flag, some_axes
from dpt.ops.casting import as_double, as_float, as_precise, convert, widened
from dpt.ops.functions import sqrt
from dpt.ops.logic import where
from dpt.ops.reductions import count_along, sum, without_axes
from dpt.ops.shapes import broadcast_to
from dpt.ops.shortcuts import with_gradients
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike, method

# Rules of their own, so that no copy of the input in float64 is kept for the gradient.
_WIDE_SUM = Op("wide_sum", gradients=[lambda g, y, x: broadcast_to(convert(g, x.dtype), x.dims)])
_SUM_OF_SQUARES = Op(
    "sum_of_squares", gradients=[lambda g, y, x: convert(2 * g * as_double(x), x.dtype)]
)


def wide_sum(x: Tensor, axis: Axes) -> Tensor:
    """The sum in float64. Its axes are kept with size 1, as they are by the next three."""
    with no_grad():
        total = sum(as_double(x), axis, keepdim=True)
    return with_gradients(_WIDE_SUM, total, x)


def sum_of_squares(x: Tensor, axis: Axes) -> Tensor:
    with no_grad():
        total = sum(as_double(x) ** 2, axis, keepdim=True)
    return with_gradients(_SUM_OF_SQUARES, total, x)


def wide_mean(x: Tensor, axis: Axes) -> Tensor:
    return wide_sum(x, axis) / count_along(x, axis)


def mean_square(x: Tensor, axis: Axes) -> Tensor:
    return sum_of_squares(x, axis) / count_along(x, axis)


def center(x: Tensor, mean_of: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and that mean, which `mean_of` gives in float64. Equal elements give 0."""
    mean = mean_of(x)
    rounded = convert(mean, x.dtype)
    offsets = x - rounded
    with no_grad():  # what rounding left out of the mean
        rest = mean_of(offsets) if x.dtype == mean.dtype else mean - as_double(rounded)
    return offsets - convert(rest, x.dtype), mean


def root(x: Tensor) -> Tensor:
    """The square root, but with a gradient of 0 at 0, as `abs` has."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


@method()
def var(x: TensorLike, axis: Axes = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    """The variance of the elements along `axis`, or of all.

    Args:
        x: Of any shape.
        axis: An axis or a list of them. By default, all.
        unbiased: Whether to divide by n - 1 and not n. One element gives 0 either way.
        keepdim: Whether the reduced axes stay, with size 1.

    Example:
        >>> dpt.var(dpt.to_tensor([1.0, 2.0, 3.0])).item()
        1.0
    """
    x = as_float(as_precise(x))
    return convert(_variance(x, axis, unbiased, keepdim), x.dtype)


@method()
def std(x: TensorLike, axis: Axes = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    """The standard deviation: the root of `var`, whose arguments it takes.

    Where all elements are equal, its gradient is 0.
    """
    x = as_float(as_precise(x))
    return convert(root(_variance(x, axis, unbiased, keepdim)), x.dtype)


def _variance(x: Tensor, axis: Axes, unbiased: bool, keepdim: bool) -> Tensor:
    refuse_flag(axis, "unbiased")
    offsets, _ = center(widened(x), lambda y: wide_mean(y, axis))
    count = count_along(x, axis)
    variance = sum_of_squares(offsets, axis) / (maximum(count - 1, 1) if unbiased else count)
    return variance if keepdim else without_axes(variance, some_axes(axis, x.ndim))
