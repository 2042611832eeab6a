"""Elements of a given rank: medians, quantiles and extremes. Ties share the gradient evenly."""

from collections.abc import Sequence

import numpy as np

from dpt.ir.op import Op
from dpt.ops.axes import Axes, one_axis, some_axes
from dpt.ops.casting import as_double, as_float, clone, convert, detach
from dpt.ops.creation import ones_like, positions
from dpt.ops.functions import ceil, floor
from dpt.ops.logic import isnan, where
from dpt.ops.rearranging import as_lines, moveaxis, reduced_dims
from dpt.ops.reductions import cumsum, max, min, sum
from dpt.ops.selection import ADD_ALONG, TAKE_ALONG, sort, topk
from dpt.ops.shapes import broadcast_to, reshape_exactly
from dpt.ops.shortcuts import with_gradients
from dpt.ops.slicing import narrow
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor, constant
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike, method


def _preceding(lines: Tensor) -> Tensor:
    """For each element the one before it along the last axis, and for the first itself."""
    places = broadcast_to((positions(lines.dims[-1]) - 1).clip(0), lines.dims)
    return apply(TAKE_ALONG, lines, places, axis=lines.ndim - 1)


def _mean_over_ties(g: Tensor, y: Tensor, ordered: Tensor) -> Tensor:
    last, size = g.ndim - 1, g.dims[-1]
    runs = cumsum((ordered != _preceding(ordered)) & (positions(size) > 0), last)
    totals, counts = (apply(ADD_ALONG, x, runs, axis=last, size=size) for x in (g, ones_like(runs)))
    return apply(TAKE_ALONG, totals / counts.clip(1), runs, axis=last)


_SHARED_BY_TIES = Op("shared_by_ties", gradients=[_mean_over_ties])
_DIVIDED = Op("divided", gradients=[lambda g, y, x, count: g / count.clip(1)])


def sharing_gradient(x: Tensor, count: Tensor) -> Tensor:
    """`x`, whose gradient is divided by `count`, an integer."""
    with no_grad():
        same = clone(x)
    return with_gradients(_DIVIDED, same, x, count)


@method()
def median(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The middle element along axes, or the mean of the middle two. With a NaN, it is NaN.

    Args:
        x: Any tensor. Integers give floats.
        axis: An axis or several; None is all.
        keepdim: Whether those axes stay, with size 1.
    """
    return _quantiles("median", x, 0.5, axis, keepdim, skips_nan=False)


@method()
def nanmedian(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The `median` of the elements that are not NaN."""
    return _quantiles("nanmedian", x, 0.5, axis, keepdim, skips_nan=True)


@method()
def quantile(
    x: TensorLike, q: float | Sequence[float], axis: Axes = None, keepdim: bool = False
) -> Tensor:
    """The value below which a share `q` of the elements lie, interpolated linearly.

    Args:
        x: Any tensor. Integers give floats, and a NaN gives NaN.
        q: From 0 to 1. A list of several adds a first axis to the result.
        axis: An axis or several; None is all.
        keepdim: Whether those axes stay, with size 1.

    Example:
        >>> dpt.quantile(dpt.to_tensor([0.0, 10.0, 20.0]), [0.25, 0.5]).tolist()
        [5.0, 10.0]
    """
    return _quantiles("quantile", x, q, axis, keepdim, skips_nan=False)


@method()
def nanquantile(
    x: TensorLike, q: float | Sequence[float], axis: Axes = None, keepdim: bool = False
) -> Tensor:
    """The `quantile` of the elements that are not NaN."""
    return _quantiles("nanquantile", x, q, axis, keepdim, skips_nan=True)


def _quantiles(
    name: str, x: TensorLike, q: float | Sequence[float], axis: Axes, keepdim: bool, skips_nan: bool
) -> Tensor:
    x, shares = as_float(x), np.array(q, float, ndmin=1)
    if shares.ndim > 1 or not shares.size or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"{name}: q must be a number from 0 to 1, or a list of them, not {q}.")
    axes = some_axes(axis, x.ndim)
    lines = as_lines(x, axes)
    x._require_elements(name, lines.dims[-1])
    is_nan = isnan(lines)
    ordered = sort(where(is_nan, np.inf, lines))  # ONNX does not say where a NaN would go
    with no_grad():
        same = clone(ordered)
    ordered = with_gradients(_SHARED_BY_TIES, same, ordered)

    count = sum(~is_nan, -1, keepdim=True)
    place = as_double((count - 1).clip(0)) * constant(shares, dtypes.float64)
    low, high = (
        as_double(apply(TAKE_ALONG, ordered, convert(end, dtypes.int64), axis=lines.ndim - 1))
        for end in (floor(place), ceil(place))
    )
    weight = place - floor(place)
    found = where(low == high, low, low * (1 - weight) + high * weight)
    found = where(count == 0 if skips_nan else is_nan.any(-1, keepdim=True), np.nan, found)
    dims = (len(shares),) * (len(shares) > 1) + reduced_dims(x, axes, keepdim)
    found = convert(found, x.dtype)
    return reshape_exactly(moveaxis(found, -1, 0) if len(shares) > 1 else found, dims)


@method()
def kthvalue(
    x: TensorLike, k: int, axis: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The `k`-th smallest element along an axis, by default the last, and its position."""
    x = as_tensor(x)
    axis = one_axis(-1 if axis is None else axis, x.ndim)
    dims = reduced_dims(x, [axis], keepdim)
    values, places = (narrow(y, axis, k - 1, 1) for y in topk(x, k, axis, largest=False))
    return reshape_exactly(values, dims), reshape_exactly(places, dims)


@method()
def amax(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """As `max`, but elements that tie share the gradient evenly."""
    x = as_tensor(x)
    return _shared(x, max(x, axis, keepdim=True), axis, keepdim)


@method()
def amin(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """As `min`, but elements that tie share the gradient evenly."""
    x = as_tensor(x)
    return _shared(x, min(x, axis, keepdim=True), axis, keepdim)


def _shared(x: Tensor, extreme: Tensor, axis: Axes, keepdim: bool) -> Tensor:
    result = sharing_gradient(extreme, sum(x == detach(extreme), axis, keepdim=True))
    return reshape_exactly(result, reduced_dims(x, some_axes(axis, x.ndim), keepdim))
