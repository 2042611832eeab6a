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


class MaxPool1D(_Pool, function=pooling.max_pool1d): ...


class MaxPool2D(_Pool, function=pooling.max_pool2d): ...


class AvgPool1D(_Pool, function=pooling.avg_pool1d): ...


class AvgPool2D(_Pool, function=pooling.avg_pool2d): ...


class AdaptiveMaxPool1D(_Pool, function=pooling.adaptive_max_pool1d): ...


class AdaptiveMaxPool2D(_Pool, function=pooling.adaptive_max_pool2d): ...


class AdaptiveAvgPool1D(_Pool, function=pooling.adaptive_avg_pool1d): ...


class AdaptiveAvgPool2D(_Pool, function=pooling.adaptive_avg_pool2d): ...
