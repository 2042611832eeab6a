"""Lays out an image's windows as columns, and adds such columns back into an image.

A channel's columns are its patches under the swapped windows, so where there are such windows no
array is transposed.
"""

import math

from dpt.ir.dims import same_shape
from dpt.nn.images import Layout, Sizes
from dpt.nn.stateless import UnaryLayer
from dpt.ops.axes import as_dims, listed
from dpt.ops.casting import as_float
from dpt.ops.patches import FOLD, UNFOLD
from dpt.ops.shapes import reshape_exactly, transpose
from dpt.ops.windows import Windows
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike


def unfold(
    x: TensorLike,
    kernel_sizes: Sizes,
    strides: Sizes = 1,
    paddings: Sizes = 0,
    dilations: Sizes = 1,
) -> Tensor:
    """Copies each window of an image into a column. It is also known as im2col.

    Args:
        x: [N, C, H, W].
        kernel_sizes: The window's height and width, or one number for both.
        strides: The distance between windows.
        paddings: One number; a height and a width; or top, left, bottom and right.
        dilations: The distance between two pixels of a window.

    Returns:
        [N, C * height * width, windows], with the windows in reading order.

    Example:
        >>> F.unfold(dpt.to_tensor([[[[1.0, 2.0, 3.0]]]]), [1, 2]).tolist()
        [[[1.0, 2.0], [2.0, 3.0]]]
    """
    layout, x = Layout("unfold", 2, "NCHW"), as_float(x)
    images = layout.to_images(x)
    windows = _windows(layout, kernel_sizes, strides, paddings, dilations)
    try:
        down, across = windows.counts(images.dims[1:3])
    except ValueError as error:
        raise ValueError(f"unfold: in an input of shape {x.shape}, {error}.") from None
    if swapped := windows.swapped(x.dims[2:]):
        planes = reshape_exactly(x, (x.dims[0] * x.dims[1], *x.dims[2:], 1))
        columns = apply(UNFOLD, planes, **swapped._asdict())
    else:
        columns = transpose(apply(UNFOLD, images, **windows._asdict()), (0, 5, 3, 4, 1, 2))
    shape = x.dims[0], x.dims[1] * math.prod(windows.window), down * across
    return reshape_exactly(columns, shape)


def fold(
    x: TensorLike,
    output_sizes: Sizes,
    kernel_sizes: Sizes,
    strides: Sizes = 1,
    paddings: Sizes = 0,
    dilations: Sizes = 1,
) -> Tensor:
    """Adds columns into the windows that `unfold` takes them from. It is also known as col2im.

    Args:
        x: [N, C * height * width, windows].
        output_sizes: The result's H and W. The other arguments are those of `unfold`.

    Returns:
        [N, C, H, W]. Where windows overlap, it has their sum.

    Example:
        >>> F.fold(dpt.to_tensor([[[1.0, 2.0], [2.0, 3.0]]]), [1, 3], [1, 2]).tolist()
        [[[[1.0, 4.0, 3.0]]]]
    """
    layout, x, size = Layout("fold", 2, "NCHW"), as_float(x), as_dims(output_sizes)
    windows = _windows(layout, kernel_sizes, strides, paddings, dilations)
    size, area = size * (2 if len(size) == 1 else 1), math.prod(windows.window)
    try:
        down, across = windows.counts(size)
    except ValueError as error:
        raise ValueError(f"fold: {error}.") from None
    if x.ndim != 3 or not same_shape(x.dims[1:], (x.dims[1] // area * area, down * across)):
        raise ValueError(
            f"fold: an image of {list(size)} has {down} x {across} windows of "
            f"{list(windows.window)}, so the input must be [N, C * {area}, {down * across}], not "
            f"{x.shape}."
        )
    samples, channels, plane = x.dims[0], x.dims[1] // area, (*windows.window, down, across)
    if swapped := windows.swapped(size):
        columns = reshape_exactly(x, (samples * channels, *plane, 1))
        planes = apply(FOLD, columns, size=size, **swapped._asdict())
        return reshape_exactly(planes, (samples, channels, *size))
    columns = reshape_exactly(x, (samples, channels, *plane))
    patches = transpose(columns, (0, 4, 5, 2, 3, 1))
    return layout.from_images(apply(FOLD, patches, size=size, **windows._asdict()))


def _windows(
    layout: Layout, window: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Windows:
    sides = listed(padding)
    top, bottom, left, right = layout.sides(sides[0::2] + sides[1::2] if len(sides) == 4 else sides)
    return Windows(
        layout.pair("kernel_sizes", window),
        layout.pair("strides", stride),
        (top, bottom, left, right),
        layout.pair("dilations", dilation),
    )


# Paddle's layers take the options in another order than its functions.


def _unfold(
    x: TensorLike,
    kernel_sizes: Sizes,
    dilations: Sizes = 1,
    paddings: Sizes = 0,
    strides: Sizes = 1,
) -> Tensor:
    return unfold(x, kernel_sizes, strides, paddings, dilations)


def _fold(
    x: TensorLike,
    output_sizes: Sizes,
    kernel_sizes: Sizes,
    dilations: Sizes = 1,
    paddings: Sizes = 0,
    strides: Sizes = 1,
) -> Tensor:
    return fold(x, output_sizes, kernel_sizes, strides, paddings, dilations)


class Unfold(UnaryLayer, function=_unfold):
    """Copies each window of images, [N, C, H, W], into a column. See `functional.unfold`.

    Example:
        >>> nn.Unfold(2, strides=2)(dpt.ones([8, 3, 4, 6])).shape
        [8, 12, 6]
    """


class Fold(UnaryLayer, function=_fold):
    """Adds columns into the windows of images of `output_sizes`. See `functional.fold`.

    Example:
        >>> nn.Fold([4, 6], 2, strides=2)(dpt.ones([8, 12, 6])).shape
        [8, 3, 4, 6]
    """
