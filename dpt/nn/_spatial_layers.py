"""Names on their way into the package's own list."""

from dpt.nn.convolution import Conv1D, Conv2D
from dpt.nn.normalization import BatchNorm2D, GroupNorm
from dpt.nn.pooling_layers import (
    AdaptiveAvgPool1D,
    AdaptiveAvgPool2D,
    AdaptiveMaxPool1D,
    AdaptiveMaxPool2D,
    AvgPool1D,
    AvgPool2D,
    MaxPool1D,
    MaxPool2D,
)

__all__ = [
    "AdaptiveAvgPool1D",
    "AdaptiveAvgPool2D",
    "AdaptiveMaxPool1D",
    "AdaptiveMaxPool2D",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm2D",
    "Conv1D",
    "Conv2D",
    "GroupNorm",
    "MaxPool1D",
    "MaxPool2D",
]
