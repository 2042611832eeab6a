"""The geometry that windows.cuh reads."""

import math

import numpy as np

from dpt.backends.cuda.kernels import PACK, ceil
from dpt.ir.op import DType
from dpt.ops.summation import total_type
from dpt.ops.windows import Windows
from dpt.tensor.device import Array


def window_words(
    windows: Windows, images: Array, results: Array, groups: int, depth: int
) -> list[int]:
    """A `Windows` struct. Of the two arrays, only the first three sizes count."""
    words = [*images.shape[:3], *results.shape[1:3], groups, depth]
    return [*words, *windows.window, *windows.stride, *windows.padding[0::2], *windows.dilation]


def packs_in(array: Array, channels: int) -> int:
    """How many packs it has, if it is made of runs of so many channels."""
    return array.size // channels * ceil(channels, PACK) if array.size else 0


def sum_type(dtype: DType, windows: Windows) -> DType:
    """The type in which a window's terms are added up."""
    return total_type(np.promote_types(dtype, np.float32), math.prod(windows.window))
