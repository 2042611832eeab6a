"""Max, average and adaptive pooling in one and two dimensions."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.ir.dims import Dim, Shape
from dpt.nn.images import Layout, PaddingLike, Sizes
from dpt.nn.interpolation import area_means
from dpt.nn.taps import resample
from dpt.ops.axes import listed
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.indexing import TAKE
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SUM
from dpt.ops.shapes import broadcast_to
from dpt.ops.windows import Windows
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, apply_all, constant
from dpt.tensor.tensor import Tensor, TensorLike

OutputSize: TypeAlias = int | Sequence[int | None]
Largest: TypeAlias = Any
"""A tensor; with `return_mask`, also where each element lay in its flattened image, as int32."""


def max_pool1d(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: PaddingLike = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
) -> Largest:
    """Max pooling over windows of `x`, [batch, channels, length]. See `max_pool2d`."""
    layout = Layout("max_pool1d", 1, "NCL")
    images, windows = _windowed(layout, x, kernel_size, stride, padding, ceil_mode)
    return with_mask(layout, window_maxima(images, windows), return_mask)


def max_pool2d(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: PaddingLike = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
) -> Largest:
    """Max pooling over 2-D windows.

    Of equal elements in a window, the first gets the gradient.

    Args:
        x: [batch, channels, height, width].
        kernel_size: The window's size: one number, or one for each axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: One number, one for each axis, one for each side, "SAME" or "VALID".
        return_mask: Whether to also return each maximum's position in its flattened channel.
        ceil_mode: Whether a last window may reach past the end.
        data_format: "NCHW" or "NHWC".

    Example:
        >>> F.max_pool2d(dpt.to_tensor([[[[1.0, 4.0], [3.0, 2.0]]]]), 2).tolist()
        [[[[4.0]]]]
    """
    layout = Layout("max_pool2d", 2, data_format)
    images, windows = _windowed(layout, x, kernel_size, stride, padding, ceil_mode)
    return with_mask(layout, window_maxima(images, windows), return_mask)


def avg_pool1d(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: PaddingLike = 0,
    exclusive: bool = True,
    ceil_mode: bool = False,
) -> Tensor:
    """Average pooling over windows of `x`, [batch, channels, length]. See `avg_pool2d`."""
    layout = Layout("avg_pool1d", 1, "NCL")
    images, windows = _windowed(layout, x, kernel_size, stride, padding, ceil_mode)
    return layout.from_images(window_means(images, windows, exclusive))


def avg_pool2d(
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: PaddingLike = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """Average pooling over 2-D windows.

    Args:
        x: [batch, channels, height, width].
        kernel_size: The window's size: one number, or one for each axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: One number, one for each axis, one for each side, "SAME" or "VALID".
        ceil_mode: Whether a last window may reach past the end.
        exclusive: Whether padding is left out of a mean's count.
        divisor_override: Each mean is multiplied by the window's area and divided by this.
        data_format: "NCHW" or "NHWC".

    Example:
        >>> F.avg_pool2d(dpt.to_tensor([[[[1.0, 4.0], [3.0, 2.0]]]]), 2).tolist()
        [[[[2.5]]]]
    """
    if divisor_override is not None and not divisor_override > 0:
        raise ValueError(f"avg_pool2d: divisor_override must be positive, not {divisor_override}.")
    layout = Layout("avg_pool2d", 2, data_format)
    images, windows = _windowed(layout, x, kernel_size, stride, padding, ceil_mode)
    means = window_means(images, windows, exclusive)
    if divisor_override is not None:
        means = means * (math.prod(windows.window) / divisor_override)
    return layout.from_images(means)


def adaptive_max_pool1d(x: TensorLike, output_size: int, return_mask: bool = False) -> Largest:
    """Max pooling of `x`, [batch, channels, length], to the length `output_size`.

    The windows are those of `adaptive_avg_pool2d`, and `return_mask` is as in `max_pool2d`.
    """
    return _adaptive_max(Layout("adaptive_max_pool1d", 1, "NCL"), x, output_size, return_mask)


def adaptive_max_pool2d(
    x: TensorLike, output_size: OutputSize, return_mask: bool = False
) -> Largest:
    """Max pooling of `x`, [batch, channels, height, width], to `output_size`.

    The windows are those of `adaptive_avg_pool2d`, and `return_mask` is as in `max_pool2d`.
    """
    return _adaptive_max(Layout("adaptive_max_pool2d", 2, "NCHW"), x, output_size, return_mask)


def adaptive_avg_pool1d(x: TensorLike, output_size: int) -> Tensor:
    """Average pooling of `x`, [batch, channels, length], to the length `output_size`.

    The windows are those of `adaptive_avg_pool2d`.
    """
    return adaptive_mean(Layout("adaptive_avg_pool1d", 1, "NCL"), x, output_size)


def adaptive_avg_pool2d(
    x: TensorLike, output_size: OutputSize, data_format: str = "NCHW"
) -> Tensor:
    """Average pooling to a given height and width, whatever the input's are.

    Window i of n spans floor(i * size / n) to ceil((i + 1) * size / n).

    Args:
        x: [batch, channels, height, width].
        output_size: One number, or a height and a width. None keeps a size.
        data_format: "NCHW" or "NHWC".

    Example:
        >>> F.adaptive_avg_pool2d(dpt.ones([8, 3, 7, 9]), [2, None]).shape
        [8, 3, 2, 9]
    """
    return adaptive_mean(Layout("adaptive_avg_pool2d", 2, data_format), x, output_size)


def _windowed(
    layout: Layout,
    x: TensorLike,
    window: Sizes,
    stride: Sizes | None,
    padding: PaddingLike,
    ceil_mode: bool,
) -> tuple[Tensor, Windows]:
    images = layout.to_images(x := as_float(x))
    windows = layout.windows(images, window, window if stride is None else stride, padding)
    check_padding(layout, windows, window, padding)
    windows = rounded_up(windows) if ceil_mode else windows
    try:
        windows.counts(images.dims[1:3])
    except ValueError as error:
        raise ValueError(f"{layout.name}: in an input of shape {x.shape}, {error}.") from None
    return images, windows


def check_padding(layout: Layout, windows: Windows, window: Sizes, padding: PaddingLike) -> None:
    if any(n >= windows.window[side // 2] for side, n in enumerate(windows.padding)):
        raise ValueError(
            f"{layout.name}: padding {padding} must be less than kernel_size {window}."
        )


def rounded_up(windows: Windows) -> Windows:
    """For `ceil_mode`, which adds no window that would hold only padding."""
    top, bottom, left, right = windows.padding
    ends = zip((bottom, right), windows.stride, windows.window, strict=True)
    bottom, right = (min(end + step, length) - 1 for end, step, length in ends)
    return windows._replace(padding=(top, bottom, left, right))


def _attrs(windows: Windows) -> dict[str, Any]:
    return {"window": windows.window, "stride": windows.stride, "padding": windows.padding}


def window_maxima(images: Tensor, windows: Windows) -> list[Tensor]:
    return apply_all(WINDOW_MAX, images, **_attrs(windows))


def _sums(images: Tensor, windows: Windows) -> Tensor:
    return apply(WINDOW_SUM, widened(images), **_attrs(windows))


def with_mask(layout: Layout, results: list[Tensor], return_mask: bool) -> Largest:
    return (
        tuple(map(layout.from_images, results)) if return_mask else layout.from_images(results[0])
    )


def window_means(images: Tensor, windows: Windows, exclusive: bool) -> Tensor:
    sums = _sums(images, windows)
    if not any(windows.padding):
        return convert(sums / math.prod(windows.window), images.dtype)
    _, height, width, _ = images.dims
    if not exclusive:  # as in Paddle, no more padding counts after an axis than there is before it
        top, bottom, left, right = windows.padding
        height, width = height + top + min(top, bottom), width + left + min(left, right)
        windows = windows._replace(padding=(0, max(bottom - top, 0), 0, max(right - left, 0)))
    counted = broadcast_to(constant(1, sums.dtype), (1, height, width, 1))
    return convert(sums / _sums(counted, windows), images.dtype)


def adaptive_counts(layout: Layout, images: Tensor, output_size: OutputSize) -> Shape:
    """For each axis of the images but N and C."""
    given, sizes = listed(output_size), images.dims[1:-1]
    if 0 in sizes:
        shown = list(sizes[-layout.axes :])
        raise ValueError(f"{layout.name}: an image of size {shown} has nothing to pool.")
    is_kept = [n is None and len(given) == layout.axes for n in given]
    numbers = [1 if kept else n for n, kept in zip(given, is_kept, strict=True)]
    counts: list[Dim] = [1, *layout.each("output_size", numbers)]
    for axis, kept in enumerate(is_kept, -len(given)):
        counts[axis] = sizes[axis] if kept else counts[axis]
    return tuple(counts[-len(sizes) :])


# Where adaptive windows are uneven, pixels are repeated until they are even and lie side by side.


def _lines(layout: Layout, images: Tensor, counts: Sequence[Dim]) -> list[np.ndarray]:
    """For each axis, each window's pixels. A short window repeats its last."""
    lines = []
    for size, count in zip(images.dims[1:3], counts, strict=True):
        if not (isinstance(size, int) and isinstance(count, int)):
            raise ValueError(f"{layout.name} needs the image's size before the program runs.")
        edges = np.arange(count + 1)[:, None] * size
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        lines.append(np.minimum(starts + np.arange((stops - starts).max()), stops - 1))
    return lines


def _evened(images: Tensor, lines: list[np.ndarray]) -> tuple[Tensor, Windows]:
    for axis, line in enumerate(lines, 1):
        if line.size != images.dims[axis]:
            pixels = line.reshape(-1, 1)
            ones = constant(np.ones(pixels.shape), images.dtype)
            images = resample(images, axis, (constant(pixels, dtypes.int64), ones))
    window = lines[0].shape[1], lines[1].shape[1]
    return images, Windows(window, window, (0, 0, 0, 0))


def adaptive_maxima(
    layout: Layout, images: Tensor, counts: Sequence[Dim], return_mask: bool
) -> list[Tensor]:
    """The maxima, and their places. Those are right only with `return_mask`."""
    rows, columns = lines = _lines(layout, images, counts)
    largest, places = window_maxima(*_evened(images, lines))
    if return_mask:
        origins = rows.reshape(-1, 1) * images.shape[2] + columns.ravel()
        places = apply(TAKE, constant(origins.ravel(), dtypes.int32), places)
    return [largest, places]


def _adaptive_max(layout: Layout, x: TensorLike, size: OutputSize, return_mask: bool) -> Largest:
    images = layout.to_images(as_float(x))
    found = adaptive_maxima(layout, images, adaptive_counts(layout, images, size), return_mask)
    return with_mask(layout, found, return_mask)


def adaptive_mean(layout: Layout, x: TensorLike, size: OutputSize) -> Tensor:
    images = layout.to_images(x := as_float(x))
    counts = adaptive_counts(layout, images, size)[-layout.axes :]
    if any(count != 1 for count in counts):
        return area_means(x, 1 if layout.is_channels_last else 2, counts)
    means = widened(images).mean(list(range(1, images.ndim - 1)), keepdim=True)
    return layout.from_images(convert(means, x.dtype))
