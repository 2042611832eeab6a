"""Batch norm's arithmetic, arranged for few passes over the images and few collectives.

The result is `centered * scale + shift`, where the batch's statistics reach the gradient through
the two vectors alone. So the backward pass takes two sums, side by side, and then one pass more.
Group norm is the same, with statistics for each group of each sample.
"""

import math
from collections.abc import Callable, Sequence

from dpt.ir.dims import Dim, with_dim
from dpt.ir.op import Op
from dpt.ops.casting import as_double, convert, detach, settle
from dpt.ops.creation import zeros_like
from dpt.ops.functions import rsqrt
from dpt.ops.moments import center, mean_square, wide_mean
from dpt.ops.reductions import count_along
from dpt.ops.shapes import broadcast_to, reshape_exactly
from dpt.ops.shortcuts import with_gradients
from dpt.ops.slicing import SLICE
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike

_LEAST_PIXELS = 32  # with fewer, each image's moments cost as much as a second pass


def has_images(x: Tensor, pixels: Sequence[int]) -> bool:
    """Whether each channel's moments over these axes can be had in one pass, and that pays."""
    sizes = [size for axis in pixels if isinstance(size := x.dims[axis], int)]
    is_large = len(sizes) == len(pixels) > 1 and math.prod(sizes) >= _LEAST_PIXELS
    return is_large and x.dtype == dtypes.float32


def fixed_moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, and the mean and variance in float64, which count as constants."""
    if has_images(x, axes[1:]):
        mean, variance = _moments_by_images(detach(x), axes[1:], lambda y: settle(wide_mean(y, 0)))
        return center(x, lambda _: mean)[0], mean, variance
    centered, mean = center(x, lambda y: settle(wide_mean(detach(y), axes)))
    return centered, mean, settle(mean_square(detach(centered), axes))


def group_moments(x: Tensor, channel: int, groups: int) -> tuple[Tensor, Tensor]:
    """For `x` that `has_images`: it less each group's mean, and each group's variance."""

    def pooled(means: Tensor) -> Tensor:
        members = reshape_exactly(means, (x.dims[0], groups, x.dims[channel] // groups))
        return reshape_exactly(members.mean(2), with_dim(means.dims, channel, groups))

    pixels = [axis for axis in range(1, x.ndim) if axis != channel]
    mean, variance = _moments_by_images(detach(x), pixels, pooled)
    return center(x, lambda _: _for_channels(mean, x))[0], variance


def _group_sizes(statistic: Tensor, x: Tensor) -> dict[int, Dim]:
    """By axis, if it has an entry for each of several groups of several channels."""
    pairs = list(enumerate(zip(statistic.dims, x.dims, strict=True)))[1:]
    return {axis: size // groups for axis, (groups, size) in pairs if groups not in (1, size)}


def _for_channels(statistic: Tensor, x: Tensor) -> Tensor:
    """So that it broadcasts to `x`."""
    for axis, size in _group_sizes(statistic, x).items():
        samples, groups = statistic.dims[0], statistic.dims[axis]
        members = broadcast_to(
            reshape_exactly(statistic, (samples, groups, 1)), (samples, groups, size)
        )
        statistic = reshape_exactly(members, with_dim(statistic.dims, axis, x.dims[axis]))
    return statistic


def _moments_by_images(
    x: Tensor, pixels: Sequence[int], pooled: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """In one pass. Squares are taken around each image's first pixel, which is near enough to its
    mean that float64 loses nothing to cancellation, and makes them 0 for equal elements.

    `pooled` takes the mean over the channels or images that share their statistics.
    """
    first = x
    for axis in pixels:
        first = apply(SLICE, first, axis=axis, start=0, length=1, step=1)
    origins = as_double(first)
    means, squares = wide_mean(x, pixels), mean_square(as_double(x) - origins, pixels)
    within, mean = pooled(squares - (means - origins) ** 2), pooled(means)
    return mean, within + pooled((means - _for_channels(mean, x)) ** 2)


def scale_and_shift(
    centered: Tensor,
    variance: Tensor,
    weight: TensorLike | None,
    bias: TensorLike | None,
    shape: list[int],
) -> tuple[Tensor, Tensor]:
    """For the moments above. Their gradients make up for those being constants."""
    with no_grad():
        factor = convert(rsqrt(variance), centered.dtype)
    drift = with_gradients(_MEAN, zeros_like(factor), centered)
    scale = with_gradients(_INVERSE_DEVIATION, factor, centered, drift)
    scale, drift = _for_channels(scale, centered), _for_channels(drift, centered)
    if weight is not None:
        scale = scale * as_tensor(weight).reshape(shape)
    return scale, (0 if bias is None else as_tensor(bias).reshape(shape)) - drift * scale


def _per_term(g: Tensor, x: Tensor) -> Tensor:
    """The gradient of a mean of `x`, for each of its terms."""
    count = count_along(x, [axis for axis, size in enumerate(g.dims) if size == 1])
    for size in _group_sizes(g, x).values():
        count = count * size
    return _for_channels(g / count, x)


def _through_deviation(
    gs: list[Tensor], ys: list[Tensor], x: Tensor, mean: Tensor
) -> tuple[Tensor, None]:
    """A variance is least at the mean, so that gets none. Each product stays within range."""
    (g,), (y,) = gs, ys
    return (x - _for_channels(mean, x)) * _for_channels(y, x) * -_per_term(g * y * y, x), None


_MEAN = Op("batch_mean", gradients=[lambda g, y, x: broadcast_to(_per_term(g, x), x.dims)])
_INVERSE_DEVIATION = Op("batch_inverse_deviation", pullback=_through_deviation)
