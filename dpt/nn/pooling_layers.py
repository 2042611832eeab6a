"""Pooling as layers. Each takes its function's arguments but the input."""

import inspect
from collections.abc import Callable
from typing import Any

from dpt.nn import pooling
from dpt.nn.stateless import FunctionLayer


class _Pool(FunctionLayer):
    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__(function)
        if function is not None:
            _, *options = inspect.signature(function).parameters.values()
            cls.__signature__ = inspect.Signature(options)


class MaxPool1D(_Pool, function=pooling.max_pool1d):
    """Max pooling over inputs of [batch, channels, length], with the arguments of `MaxPool2D`.

    Example:
        >>> nn.MaxPool1D(2)(dpt.to_tensor([[[1.0, 4.0, 3.0, 2.0]]])).tolist()
        [[[4.0, 3.0]]]
    """


class MaxPool2D(_Pool, function=pooling.max_pool2d):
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


class AvgPool1D(_Pool, function=pooling.avg_pool1d):
    """Average pooling over [batch, channels, length], with the arguments of `AvgPool2D`.

    Example:
        >>> nn.AvgPool1D(2)(dpt.to_tensor([[[1.0, 4.0, 3.0, 1.0]]])).tolist()
        [[[2.5, 2.0]]]
    """


class AvgPool2D(_Pool, function=pooling.avg_pool2d):
    """Average pooling over 2-D windows of images, [batch, channels, height, width].

    Its arguments are those of `functional.avg_pool2d`.

    Example:
        >>> nn.AvgPool2D(2)(dpt.ones([8, 3, 32, 32])).shape
        [8, 3, 16, 16]
    """


class AdaptiveMaxPool1D(_Pool, function=pooling.adaptive_max_pool1d):
    """Max pooling of [batch, channels, length] to the length `output_size`.

    Example:
        >>> nn.AdaptiveMaxPool1D(1)(dpt.ones([8, 3, 50])).shape
        [8, 3, 1]
    """


class AdaptiveMaxPool2D(_Pool, function=pooling.adaptive_max_pool2d):
    """Max pooling of images to `output_size`: one number, or a height and a width.

    Example:
        >>> nn.AdaptiveMaxPool2D(2)(dpt.ones([8, 3, 7, 9])).shape
        [8, 3, 2, 2]
    """


class AdaptiveAvgPool1D(_Pool, function=pooling.adaptive_avg_pool1d):
    """Average pooling of [batch, channels, length] to the length `output_size`.

    Example:
        >>> nn.AdaptiveAvgPool1D(1)(dpt.ones([8, 3, 50])).shape
        [8, 3, 1]
    """


class AdaptiveAvgPool2D(_Pool, function=pooling.adaptive_avg_pool2d):
    """Average pooling of images to `output_size`: one number, or a height and a width.

    Example:
        >>> nn.AdaptiveAvgPool2D(1)(dpt.ones([8, 3, 7, 9])).shape
        [8, 3, 1, 1]
    """
