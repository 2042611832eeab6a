"""Pooling of volumes: first in each plane, and then through the planes."""

import math
from collections.abc import Callable

from dpt.nn.images import Layout, PaddingLike, Sizes
from dpt.nn.pooling import (
    Largest,
    OutputSize,
    adaptive_counts,
    adaptive_maxima,
    adaptive_mean,
    check_padding,
    rounded_up,
    window_maxima,
    window_means,
    with_mask,
)
from dpt.nn.volumes import as_planes, count_planes
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.creation import size_of
from dpt.ops.selection import TAKE_ALONG
from dpt.ops.shapes import reshape_exactly
from dpt.ops.windows import Windows
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike

_Maxima = Callable[[Tensor], list[Tensor]]


def max_pool3d(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: PaddingLike = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCDHW",
) -> Largest:
    """Max pooling over windows of `x`, [batch, channels, depth, height, width]. See `max_pool2d`.

    Example:
        >>> F.max_pool3d(dpt.ones([8, 3, 4, 6, 6]), 2).shape
        [8, 3, 2, 3, 3]
    """
    layout = Layout("max_pool3d", 3, data_format)
    volumes, depth, plane = _windowed(layout, x, kernel_size, stride, padding, ceil_mode)
    stages = (lambda y: window_maxima(y, plane)), (lambda y: window_maxima(y, depth))
    return with_mask(layout, _maxima(volumes, *stages, return_mask), return_mask)


def avg_pool3d(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: PaddingLike = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCDHW",
) -> Tensor:
    """Average pooling of `x`, [batch, channels, depth, height, width]. See `avg_pool2d`.

    Example:
        >>> F.avg_pool3d(dpt.ones([8, 3, 4, 6, 6]), 2).shape
        [8, 3, 2, 3, 3]
    """
    if divisor_override is not None and not divisor_override > 0:
        raise ValueError(f"avg_pool3d: divisor_override must be positive, not {divisor_override}.")
    layout = Layout("avg_pool3d", 3, data_format)
    volumes, depth, plane = _windowed(layout, x, kernel_size, stride, padding, ceil_mode)
    planes = window_means(as_planes(widened(volumes)), plane, exclusive)
    means = _as_volumes(window_means(_as_rows(planes, volumes), depth, exclusive), planes)
    if divisor_override is not None:
        means = means * (math.prod(depth.window + plane.window) / divisor_override)
    return layout.from_images(convert(means, volumes.dtype))


def adaptive_max_pool3d(
    x: TensorLike, output_size: OutputSize, return_mask: bool = False
) -> Largest:
    """Max pooling of `x`, [batch, channels, depth, height, width], to `output_size`.

    The windows are those of `adaptive_avg_pool2d`, and `return_mask` is as in `max_pool2d`.
    """
    layout = Layout("adaptive_max_pool3d", 3, "NCDHW")
    volumes = layout.to_images(as_float(x))
    depth, *plane = adaptive_counts(layout, volumes, output_size)
    found = _maxima(
        volumes,
        lambda planes: adaptive_maxima(layout, planes, plane, return_mask),
        lambda rows: adaptive_maxima(layout, rows, (depth, rows.dims[2]), return_mask),
        return_mask,
    )
    return with_mask(layout, found, return_mask)


def adaptive_avg_pool3d(
    x: TensorLike, output_size: OutputSize, data_format: str = "NCDHW"
) -> Tensor:
    """Average pooling of `x`, [batch, channels, depth, height, width], to `output_size`.

    The windows are those of `adaptive_avg_pool2d`.
    """
    return adaptive_mean(Layout("adaptive_avg_pool3d", 3, data_format), x, output_size)


def _windowed(
    layout: Layout,
    x: TensorLike,
    window: Sizes,
    stride: Sizes | None,
    padding: PaddingLike,
    ceil_mode: bool,
) -> tuple[Tensor, Windows, Windows]:
    volumes = layout.to_images(x := as_float(x))
    options = volumes, window, window if stride is None else stride, padding
    depth, plane = layout.depth_windows(*options), layout.windows(*options)
    for windows in (depth, plane):
        check_padding(layout, windows, window, padding)
    if ceil_mode:
        depth, plane = rounded_up(depth), rounded_up(plane)
    try:
        count_planes(depth, volumes.dims[1])
        plane.counts(volumes.dims[2:4])
    except ValueError as error:
        raise ValueError(f"{layout.name}: in an input of shape {x.shape}, {error}.") from None
    return volumes, depth, plane


def _as_rows(planes: Tensor, volumes: Tensor) -> Tensor:
    """What the volumes' planes were pooled to, as images with a row for each: [N, D, H * W, C]."""
    _, height, width, channels = planes.dims
    return reshape_exactly(planes, (*volumes.dims[:2], height * width, channels))


def _as_volumes(rows: Tensor, planes: Tensor) -> Tensor:
    return reshape_exactly(rows, rows.dims[:2] + planes.dims[1:])


def _maxima(
    volumes: Tensor, in_planes: _Maxima, through_planes: _Maxima, return_mask: bool
) -> list[Tensor]:
    planes, pixels = in_planes(as_planes(volumes))
    largest, places = through_planes(rows := _as_rows(planes, volumes))
    if not return_mask:
        return [_as_volumes(largest, planes)]
    samples, depth, row, channels = rows.dims
    places = reshape_exactly(places, (samples, places.dims[1] * row, channels))
    places = convert(places, dtypes.int64)
    pixels = reshape_exactly(pixels, (samples, depth * row, channels))
    area = size_of(volumes.dims[2] * volumes.dims[3])
    mask = places // size_of(row) * area + apply(TAKE_ALONG, pixels, places, axis=1)
    largest = _as_volumes(largest, planes)
    return [largest, reshape_exactly(convert(mask, dtypes.int32), largest.dims)]
