"""Names on their way into the package's own list."""

from dpt.nn.convolution import conv1d, conv2d
from dpt.nn.normalization import group_norm
from dpt.nn.padding import pad
from dpt.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "group_norm",
    "max_pool1d",
    "max_pool2d",
    "pad",
]
