"""Moves elements between an image's channels and its pixels, or among its channels."""

import operator

from dpt.ir.dims import Dim, Shape
from dpt.nn.images import Layout
from dpt.nn.stateless import UnaryLayer
from dpt.ops.shapes import reshape_exactly, transpose
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


def pixel_shuffle(x: TensorLike, upscale_factor: int, data_format: str = "NCHW") -> Tensor:
    """Enlarges images by laying out each run of r * r channels as a square of r x r pixels.

    Args:
        x: [N, C * r * r, H, W], or with the channels last in the format "NHWC".
        upscale_factor: r.

    Returns:
        [N, C, H * r, W * r].

    Example:
        >>> F.pixel_shuffle(dpt.arange(4).reshape([1, 4, 1, 1]), 2).tolist()
        [[[[0, 1], [2, 3]]]]
    """
    layout, x = Layout("pixel_shuffle", 2, data_format), as_tensor(x)
    r = _factor(layout, "upscale_factor", upscale_factor)
    n, h, w, c = (images := layout.to_images(x)).dims
    c = _divided(layout, x, "channels", c, r * r)
    squares = transpose(reshape_exactly(images, (n, h, w, c, r, r)), (0, 1, 4, 2, 5, 3))
    return _joined(layout, squares, (n, h * r, w * r, c))


def pixel_unshuffle(x: TensorLike, downscale_factor: int, data_format: str = "NCHW") -> Tensor:
    """The inverse of `pixel_shuffle`: from [N, C, H * r, W * r] to [N, C * r * r, H, W].

    Example:
        >>> F.pixel_unshuffle(dpt.ones([8, 3, 4, 6]), 2).shape
        [8, 12, 2, 3]
    """
    layout, x = Layout("pixel_unshuffle", 2, data_format), as_tensor(x)
    r = _factor(layout, "downscale_factor", downscale_factor)
    n, h, w, c = (images := layout.to_images(x)).dims
    h, w = _divided(layout, x, "height", h, r), _divided(layout, x, "width", w, r)
    runs = transpose(reshape_exactly(images, (n, h, r, w, r, c)), (0, 1, 3, 5, 2, 4))
    return _joined(layout, runs, (n, h, w, c * r * r))


def channel_shuffle(x: TensorLike, groups: int, data_format: str = "NCHW") -> Tensor:
    """Interleaves so many groups of the channels of images, [N, C, H, W], as in ShuffleNet.

    Example:
        >>> F.channel_shuffle(dpt.arange(6).reshape([1, 6, 1, 1]), 2).flatten().tolist()
        [0, 3, 1, 4, 2, 5]
    """
    layout, x = Layout("channel_shuffle", 2, data_format), as_tensor(x)
    groups = _factor(layout, "groups", groups)
    *pixels, c = (images := layout.to_images(x)).dims
    grouped = reshape_exactly(images, (*pixels, groups, _divided(layout, x, "channels", c, groups)))
    return _joined(layout, transpose(grouped, (0, 1, 2, 4, 3)), images.dims)


def _factor(layout: Layout, argument: str, factor: int) -> int:
    if (factor := operator.index(factor)) < 1:
        raise ValueError(f"{layout.name}: {argument} must be positive, not {factor}.")
    return factor


def _divided(layout: Layout, x: Tensor, what: str, size: Dim, divisor: int) -> Dim:
    if isinstance(size, int) and size % divisor:
        raise ValueError(
            f"{layout.name}: the {what} of an input of shape {x.shape} and format "
            f"{layout.data_format!r} must be a multiple of {divisor}."
        )
    return size // divisor


def _joined(layout: Layout, parts: Tensor, shape: Shape) -> Tensor:
    return layout.from_images(reshape_exactly(parts, shape))


class PixelShuffle(UnaryLayer, function=pixel_shuffle):
    """Turns channels into pixels: from [N, C * r * r, H, W] to [N, C, H * r, W * r].

    Example:
        >>> nn.PixelShuffle(2)(dpt.ones([8, 12, 2, 3])).shape
        [8, 3, 4, 6]
    """


class PixelUnshuffle(UnaryLayer, function=pixel_unshuffle):
    """Turns pixels into channels: from [N, C, H * r, W * r] to [N, C * r * r, H, W].

    Example:
        >>> nn.PixelUnshuffle(2)(dpt.ones([8, 3, 4, 6])).shape
        [8, 12, 2, 3]
    """


class ChannelShuffle(UnaryLayer, function=channel_shuffle):
    """Interleaves so many groups of the channels of images, [N, C, H, W].

    Example:
        >>> nn.ChannelShuffle(2)(dpt.arange(4).reshape([1, 4, 1, 1])).flatten().tolist()
        [0, 2, 1, 3]
    """
