"""Max, average and adaptive pooling in one and two dimensions."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.nn.images import Layout, PaddingLike, Sizes
from dpt.ops.axes import listed
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.indexing import TAKE
from dpt.ops.logic import where
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SUM
from dpt.ops.shapes import broadcast_to, transpose
from dpt.ops.windows import Pair, Windows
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
    return _with_mask(layout, _largest(images, windows), return_mask)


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
    return _with_mask(layout, _largest(images, windows), return_mask)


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
    return layout.from_images(_means(images, windows, exclusive))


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
    means = _means(images, windows, exclusive)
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
    return _adaptive_mean(Layout("adaptive_avg_pool1d", 1, "NCL"), x, output_size)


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
    return _adaptive_mean(Layout("adaptive_avg_pool2d", 2, data_format), x, output_size)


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
    if any(n >= windows.window[side // 2] for side, n in enumerate(windows.padding)):
        raise ValueError(
            f"{layout.name}: padding {padding} must be less than kernel_size {window}."
        )
    if ceil_mode:  # which adds no window that would hold only padding
        top, bottom, left, right = windows.padding
        ends = zip((bottom, right), windows.stride, windows.window, strict=True)
        bottom, right = (min(end + step, length) - 1 for end, step, length in ends)
        windows = windows._replace(padding=(top, bottom, left, right))
    try:
        windows.counts(images.dims[1:3])
    except ValueError as error:
        raise ValueError(f"{layout.name}: in an input of shape {x.shape}, {error}.") from None
    return images, windows


def _attrs(windows: Windows) -> dict[str, Any]:
    return {"window": windows.window, "stride": windows.stride, "padding": windows.padding}


def _largest(images: Tensor, windows: Windows) -> list[Tensor]:
    return apply_all(WINDOW_MAX, images, **_attrs(windows))


def _sums(images: Tensor, windows: Windows) -> Tensor:
    return apply(WINDOW_SUM, widened(images), **_attrs(windows))


def _with_mask(layout: Layout, results: list[Tensor], return_mask: bool) -> Largest:
    return (
        tuple(map(layout.from_images, results)) if return_mask else layout.from_images(results[0])
    )


def _means(images: Tensor, windows: Windows, exclusive: bool) -> Tensor:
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


# Where adaptive windows are uneven, pixels are repeated until they are even and lie side by side.


def _adaptive_counts(layout: Layout, images: Tensor, output_size: OutputSize) -> Pair:
    given, sizes = listed(output_size), images.shape[3 - layout.axes : 3]
    if len(given) == layout.axes:
        given = [size if n is None else n for n, size in zip(given, sizes, strict=True)]
    if 0 in sizes:
        raise ValueError(f"{layout.name}: an image of size {sizes} has nothing to pool.")
    return layout.pair("output_size", given)


def _lines(layout: Layout, images: Tensor, counts: Pair) -> list[np.ndarray]:
    """For each axis, each window's pixels. A short window repeats its last."""
    lines = []
    for size, count in zip(images.dims[1:3], counts, strict=True):
        if not isinstance(size, int):
            raise ValueError(f"{layout.name} needs the image's size before the program runs.")
        edges = np.arange(count + 1)[:, None] * size
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        lines.append(np.minimum(starts + np.arange((stops - starts).max()), stops - 1))
    return lines


def _evened(images: Tensor, lines: list[np.ndarray]) -> tuple[Tensor, Windows]:
    for line, swap in zip(lines, [(1, 0, 2, 3), (2, 1, 0, 3)], strict=True):
        if line.size != images.dims[swap[0]]:
            picked = apply(TAKE, transpose(images, swap), constant(line.ravel(), dtypes.int64))
            images = transpose(picked, swap)
    window = lines[0].shape[1], lines[1].shape[1]
    return images, Windows(window, window, (0, 0, 0, 0))


def _adaptive_max(layout: Layout, x: TensorLike, size: OutputSize, return_mask: bool) -> Largest:
    images = layout.to_images(as_float(x))
    rows, columns = lines = _lines(layout, images, _adaptive_counts(layout, images, size))
    largest, places = _largest(*_evened(images, lines))
    if return_mask:
        origins = rows.reshape(-1, 1) * images.shape[2] + columns.ravel()
        places = apply(TAKE, constant(origins.ravel(), dtypes.int32), places)
    return _with_mask(layout, [largest, places], return_mask)


def _adaptive_mean(layout: Layout, x: TensorLike, size: OutputSize) -> Tensor:
    images = layout.to_images(as_float(x))
    if (counts := _adaptive_counts(layout, images, size)) == (1, 1):
        means = widened(images).mean([1, 2], keepdim=True)
    else:
        lines = _lines(layout, images, counts)
        evened, windows = _evened(images, lines)
        rows, columns = (np.diff(line, prepend=-1) > 0 for line in lines)
        if not (is_new := np.outer(rows, columns)).all():
            evened = where(is_new[..., None], evened, 0)
        sums = _sums(evened, windows)
        means = sums / constant(np.outer(rows.sum(1), columns.sum(1))[..., None], sums.dtype)
    return layout.from_images(convert(means, images.dtype))
