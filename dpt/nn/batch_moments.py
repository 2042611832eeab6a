"""Batch norm's arithmetic, arranged for few passes over the images and few collectives.

The result is `centered * scale + shift`, where the batch's statistics reach the gradient through
the two vectors alone. So the backward pass takes two sums, side by side, and then one pass more.
"""

import math
from collections.abc import Sequence

from dpt.ir.op import Op
from dpt.ops.casting import as_double, convert, detach, settle
from dpt.ops.creation import zeros_like
from dpt.ops.functions import rsqrt
from dpt.ops.moments import center, mean_square, wide_mean
from dpt.ops.reductions import count_along
from dpt.ops.shapes import broadcast_to
from dpt.ops.shortcuts import with_gradients
from dpt.ops.slicing import SLICE
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike

_LEAST_PIXELS = 32  # with fewer, each image's moments cost as much as a second pass


def fixed_moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, and the mean and variance in float64, which count as constants."""
    pixels = [x.dims[axis] for axis in axes[1:]]
    sizes = [size for size in pixels if isinstance(size, int)]
    has_images = len(sizes) == len(pixels) > 1 and math.prod(sizes) >= _LEAST_PIXELS
    if has_images and x.dtype == dtypes.float32:
        mean, variance = _moments_by_images(detach(x), axes[1:])
        return center(x, lambda _: mean)[0], mean, variance
    centered, mean = center(x, lambda y: settle(wide_mean(detach(y), axes)))
    return centered, mean, settle(mean_square(detach(centered), axes))


def _moments_by_images(x: Tensor, pixels: Sequence[int]) -> tuple[Tensor, Tensor]:
    """In one pass. Squares are taken around each image's first pixel, which is near enough to its
    mean that float64 loses nothing to cancellation, and makes them 0 for equal elements.
    """
    first = x
    for axis in pixels:
        first = apply(SLICE, first, axis=axis, start=0, length=1, step=1)
    origins = as_double(first)
    means, squares = wide_mean(x, pixels), mean_square(as_double(x) - origins, pixels)
    within = settle(wide_mean(squares - (means - origins) ** 2, 0))
    mean = settle(wide_mean(means, 0))
    return mean, within + settle(mean_square(means - mean, 0))


def scale_and_shift(
    centered: Tensor,
    variance: Tensor,
    weight: TensorLike | None,
    bias: TensorLike | None,
    shape: list[int],
) -> tuple[Tensor, Tensor]:
    """For what `fixed_moments` gave. Their gradients make up for its constants."""
    with no_grad():
        factor = convert(rsqrt(variance), centered.dtype)
    drift = with_gradients(_MEAN, zeros_like(factor), centered)
    scale = with_gradients(_INVERSE_DEVIATION, factor, centered, drift)
    if weight is not None:
        scale = scale * as_tensor(weight).reshape(shape)
    return scale, (0 if bias is None else as_tensor(bias).reshape(shape)) - drift * scale


def _per_term(g: Tensor, x: Tensor) -> Tensor:
    """The gradient of a mean of `x`, for each of its terms."""
    return g / count_along(x, [axis for axis, size in enumerate(g.dims) if size == 1])


def _through_deviation(
    gs: list[Tensor], ys: list[Tensor], x: Tensor, mean: Tensor
) -> tuple[Tensor, None]:
    """A variance is least at the mean, so that gets none. Each product stays within range."""
    (g,), (y,) = gs, ys
    return (x - mean) * y * -_per_term(g * y * y, x), None


_MEAN = Op("batch_mean", gradients=[lambda g, y, x: broadcast_to(_per_term(g, x), x.dims)])
_INVERSE_DEVIATION = Op("batch_inverse_deviation", pullback=_through_deviation)
