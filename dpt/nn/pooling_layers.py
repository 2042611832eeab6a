"""Pooling as layers. Each takes its function's arguments but the input."""

from dpt.nn import pooling, volume_pooling
from dpt.nn.stateless import UnaryLayer


class MaxPool1D(UnaryLayer, function=pooling.max_pool1d):
    """Max pooling over inputs of [batch, channels, length], with the arguments of `MaxPool2D`.

    Example:
        >>> nn.MaxPool1D(2)(dpt.to_tensor([[[1.0, 4.0, 3.0, 2.0]]])).tolist()
        [[[4.0, 3.0]]]
    """


class MaxPool2D(UnaryLayer, function=pooling.max_pool2d):
    """Max pooling over 2-D windows of images, [batch, channels, height, width].

    Args:
        kernel_size: The window's size: one number, or one for each axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: One number, one for each axis, one for each side, "SAME" or "VALID".
        return_mask: Whether to also return each maximum's position in its flattened channel.
        ceil_mode: Whether a last window may reach past the end.
        data_format: "NCHW" or "NHWC".

    Example:
        >>> nn.MaxPool2D(2)(dpt.ones([8, 3, 32, 32])).shape
        [8, 3, 16, 16]
    """


class AvgPool1D(UnaryLayer, function=pooling.avg_pool1d):
    """Average pooling over [batch, channels, length], with the arguments of `AvgPool2D`.

    Example:
        >>> nn.AvgPool1D(2)(dpt.to_tensor([[[1.0, 4.0, 3.0, 1.0]]])).tolist()
        [[[2.5, 2.0]]]
    """


class AvgPool2D(UnaryLayer, function=pooling.avg_pool2d):
    """Average pooling over 2-D windows of images, [batch, channels, height, width].

    Its arguments are those of `functional.avg_pool2d`.

    Example:
        >>> nn.AvgPool2D(2)(dpt.ones([8, 3, 32, 32])).shape
        [8, 3, 16, 16]
    """


class AdaptiveMaxPool1D(UnaryLayer, function=pooling.adaptive_max_pool1d):
    """Max pooling of [batch, channels, length] to the length `output_size`.

    Example:
        >>> nn.AdaptiveMaxPool1D(1)(dpt.ones([8, 3, 50])).shape
        [8, 3, 1]
    """


class AdaptiveMaxPool2D(UnaryLayer, function=pooling.adaptive_max_pool2d):
    """Max pooling of images to `output_size`: one number, or a height and a width.

    Example:
        >>> nn.AdaptiveMaxPool2D(2)(dpt.ones([8, 3, 7, 9])).shape
        [8, 3, 2, 2]
    """


class AdaptiveAvgPool1D(UnaryLayer, function=pooling.adaptive_avg_pool1d):
    """Average pooling of [batch, channels, length] to the length `output_size`.

    Example:
        >>> nn.AdaptiveAvgPool1D(1)(dpt.ones([8, 3, 50])).shape
        [8, 3, 1]
    """


class AdaptiveAvgPool2D(UnaryLayer, function=pooling.adaptive_avg_pool2d):
    """Average pooling of images to `output_size`: one number, or a height and a width.

    Example:
        >>> nn.AdaptiveAvgPool2D(1)(dpt.ones([8, 3, 7, 9])).shape
        [8, 3, 1, 1]
    """


class MaxPool3D(UnaryLayer, function=volume_pooling.max_pool3d):
    """Max pooling over volumes, [batch, channels, depth, height, width]. See `MaxPool2D`.

    Example:
        >>> nn.MaxPool3D([1, 2, 2])(dpt.ones([8, 3, 4, 6, 6])).shape
        [8, 3, 4, 3, 3]
    """


class AvgPool3D(UnaryLayer, function=volume_pooling.avg_pool3d):
    """Average pooling over volumes, [batch, channels, depth, height, width]. See `AvgPool2D`.

    Example:
        >>> nn.AvgPool3D(2)(dpt.ones([8, 3, 4, 6, 6])).shape
        [8, 3, 2, 3, 3]
    """


class AdaptiveMaxPool3D(UnaryLayer, function=volume_pooling.adaptive_max_pool3d):
    """Max pooling of volumes, [batch, channels, depth, height, width], to `output_size`.

    Example:
        >>> nn.AdaptiveMaxPool3D([1, None, 2])(dpt.ones([8, 3, 4, 5, 7])).shape
        [8, 3, 1, 5, 2]
    """


class AdaptiveAvgPool3D(UnaryLayer, function=volume_pooling.adaptive_avg_pool3d):
    """Average pooling of volumes, [batch, channels, depth, height, width], to `output_size`.

    Example:
        >>> nn.AdaptiveAvgPool3D(1)(dpt.ones([8, 3, 4, 5, 7])).shape
        [8, 3, 1, 1, 1]
    """
