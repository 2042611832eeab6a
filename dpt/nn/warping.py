"""Reads images at coordinates that are themselves tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

from dpt.ir.dims import Dim, may_equal, product, same_shape
from dpt.nn.affine import narrowed
from dpt.ops import functions
from dpt.ops.arithmetic import clip, maximum
from dpt.ops.axes import as_dims
from dpt.ops.casting import as_float, coerce, convert, detach, promote, widened
from dpt.ops.creation import positions, size_of
from dpt.ops.logic import where
from dpt.ops.resampling import RESAMPLE
from dpt.ops.shapes import reshape_exactly, transpose
from dpt.ops.slicing import stack, unbind
from dpt.ops.windows import to_channels_first, to_channels_last
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike

_MODES = ("bilinear", "nearest")
_PADDING_MODES = ("zeros", "border", "reflection")


def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Tensor:
    """Reads each image, or volume, at the points of a grid. Both get a gradient.

    Args:
        x: [N, C, H, W] or [N, C, D, H, W].
        grid: [N, H', W', 2] or [N, D', H', W', 3]. A point is (x, y) or (x, y, z), so the width
            comes first, and each runs from -1 to 1 across the image.
        mode: "bilinear" or "nearest".
        padding_mode: What lies outside the image: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the corner pixels, and not the image's
            edges.

    Returns:
        [N, C, H', W'] or [N, C, D', H', W'].

    Example:
        >>> x = dpt.to_tensor([[[[0.0, 4.0]]]])
        >>> F.grid_sample(x, dpt.to_tensor([[[[-1.0, 0.0], [0.5, 0.0]]]])).tolist()
        [[[[0.0, 3.0]]]]
    """
    x, grid = as_float(x), as_float(grid)
    _check(x, grid, mode, padding_mode)
    images, grid = promote(widened(x), widened(grid))
    (samples, channels, *sizes), counts = x.dims, grid.dims[1:-1]
    points = reshape_exactly(grid, (samples, product(counts), len(sizes)))
    along_axes = []
    for at, size in zip(unbind(points, 2)[::-1], sizes, strict=True):
        at = _padded(_in_pixels(at, size, align_corners), size, padding_mode, align_corners)
        along_axes.append(_taps(at, size, mode))
    pixels, weights = [], []
    for corner in itertools.product(*along_axes):
        (pixel, weight), *others = corner
        for (own, factor), size in zip(others, sizes[1:], strict=True):
            pixel = where((pixel < 0) | (own < 0), -1, pixel * size_of(size) + own)
            weight = weight * factor
        pixels.append(pixel)
        weights.append(weight)
    images = transpose(images, to_channels_last(x.ndim))
    rows = reshape_exactly(images, (samples, product(sizes), channels))
    y = apply(RESAMPLE, rows, stack(pixels, 2), stack(weights, 2), axis=1)
    y = reshape_exactly(y, (samples, *counts, channels))
    return narrowed(transpose(y, to_channels_first(x.ndim)), x)


def _check(x: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"grid_sample: mode must be one of {_MODES}, not {mode!r}.")
    if padding_mode not in _PADDING_MODES:
        raise ValueError(
            f"grid_sample: padding_mode must be one of {_PADDING_MODES}, not {padding_mode!r}."
        )
    fits = x.ndim in (4, 5) and grid.ndim == x.ndim and 0 not in x.dims[2:]
    if not (fits and may_equal(x.dims[0], grid.dims[0]) and may_equal(grid.dims[-1], x.ndim - 2)):
        raise ValueError(
            f"grid_sample: an input of shape {x.shape} and a grid of shape {grid.shape} do not "
            "fit. Images of [N, C, H, W] take a grid of [N, H', W', 2], and volumes one of "
            "[N, D', H', W', 3]."
        )


def _in_pixels(at: Tensor, size: Dim, align_corners: bool) -> Tensor:
    if align_corners:
        return (at + 1) * 0.5 * size_of(size - 1)
    return (at + 1) * 0.5 * size_of(size) - 0.5


def _padded(at: Tensor, size: Dim, padding_mode: str, align_corners: bool) -> Tensor:
    """Moves points that are outside to the place in the image that they repeat."""
    if padding_mode == "zeros":
        return at
    if padding_mode == "reflection":
        margin, span = (0, size - 1) if align_corners else (0.5, size)
        period = maximum(2 * size_of(span), 1)
        at = abs(at + margin)
        at = at - functions.floor(detach(at) / period) * period
        at = where(2 * at <= period, at, period - at) - margin
    last = size_of(size - 1)  # on which, as beyond it, a point has no gradient
    return where(at <= 0, 0, where(at >= last, last, at))


def _taps(at: Tensor, size: Dim, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that each point reads, with -1 for outside, and their weights."""

    def pixel(place: Tensor) -> Tensor:
        return coerce(where((place >= 0) & (place < size_of(size)), place, -1), dtypes.int64)

    if mode == "nearest":
        # The weight is flat in the grid, which thus gets a gradient of zeros, and not none.
        return [(pixel(functions.round(detach(at))), functions.floor(clip(at, 0, 0)) + 1)]
    low = functions.floor(detach(at))
    return [(pixel(low), 1 - (at - low)), (pixel(low + 1), at - low)]


def affine_grid(theta: TensorLike, out_shape: Sequence[Any], align_corners: bool = True) -> Tensor:
    """The grid with which `grid_sample` applies an affine map to each image.

    Args:
        theta: [N, 2, 3], or [N, 3, 4] for volumes. Each matrix maps a point (x, y, 1) of the
            result to the point of the input that it reads.
        out_shape: That of the images to make: [N, C, H, W] or [N, C, D, H, W].
        align_corners: As in `grid_sample`, which should be given the same.

    Returns:
        [N, H, W, 2] or [N, D, H, W, 3].

    Example:
        >>> mirror = dpt.to_tensor([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])
        >>> x = dpt.to_tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
        >>> F.grid_sample(x, F.affine_grid(mirror, x.shape)).tolist()
        [[[[2.0, 1.0], [4.0, 3.0]]]]
    """
    theta, shape = as_float(theta), as_dims(out_shape)
    axes, sizes = len(shape) - 2, shape[2:]
    fits = axes in (2, 3) and same_shape(theta.dims[1:], (axes, axes + 1))
    is_sized = not any(isinstance(size, int) and size < 1 for size in sizes)
    if not (fits and is_sized and (shape[0] == -1 or may_equal(theta.dims[0], shape[0]))):
        raise ValueError(
            f"affine_grid: a theta of shape {theta.shape} does not fit out_shape {list(shape)}. "
            "[N, 2, 3] goes with [N, C, H, W], and [N, 3, 4] with [N, C, D, H, W]."
        )
    # Not a matrix product, which auto_cast would round to a few bits.
    matrices = reshape_exactly(widened(theta), (theta.dims[0], *[1] * axes, axes, axes + 1))
    *columns, grid = unbind(matrices, -1)
    for after, (column, size) in enumerate(zip(columns, sizes[::-1], strict=True), 1):
        line = coerce(2 * positions(size, after) - size_of(size - 1), dtypes.float64)
        line = line / (maximum(size_of(size - 1), 1) if align_corners else size_of(size))
        grid = grid + column * convert(line, column.dtype)
    return narrowed(grid, theta)
