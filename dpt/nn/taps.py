"""Which pixels each result of a resized axis reads, and their weights.

The tables are computed with ops, so that they follow sizes that only a run can tell.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.ir.dims import Dim, derive, is_bound
from dpt.ir.op import DType
from dpt.ir.varying import plain
from dpt.ops.arithmetic import maximum, minimum
from dpt.ops.casting import coerce, convert
from dpt.ops.creation import positions, size_of, to_tensor
from dpt.ops.logic import logical_or, where
from dpt.ops.resampling import RESAMPLE
from dpt.tensor import dtypes
from dpt.tensor.device import HOST
from dpt.tensor.dispatch import apply, constant
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor

Taps: TypeAlias = tuple[Tensor, Tensor]
"""The pixels and the weights, both of shape [results, taps]."""

_CUBIC = -0.75  # the free parameter of Keys's kernel, as in OpenCV


def resample(x: Tensor, axis: int, taps: Taps) -> Tensor:
    return apply(RESAMPLE, x, taps[0], convert(taps[1], x.dtype), axis=axis)


def taps_of(rule: Callable[..., Taps], *arguments: Any) -> Taps:
    """`rule(*arguments)`. Where all sizes are known, a program gets the tables as constants."""
    if not is_bound(arguments):
        return rule(*arguments)
    tables = _evaluated(rule, *plain(arguments))
    pixels, weights = (constant(table, table.dtype) for table in tables)
    return pixels, weights


@functools.lru_cache(maxsize=64)
def _evaluated(rule: Callable[..., Taps], *arguments: Any) -> list[np.ndarray]:
    with mode.using(recorder=None, device=HOST):
        return [table.numpy() for table in rule(*arguments)]


def area_taps(size: Dim, count: Dim) -> Taps:
    """Result i is the mean of the pixels from floor(i * size / count) to the next such ceiling."""
    edges, divisor = positions(count, 1) * size_of(size), size_of(count)
    starts, stops = edges // divisor, (edges + size_of(size + count - 1)) // divisor
    is_even = isinstance(size, int) and isinstance(count, int) and size % count == 0
    longest = size // count if is_even else derive("min", size // count + 2, size)
    pixels = starts + positions(longest)
    weights = coerce(pixels < stops, dtypes.float64) / coerce(stops - starts, dtypes.float64)
    return where(pixels < stops, pixels, -1), weights


def interpolation_taps(
    kind: str,
    axis: int,
    sizes: Sequence[Dim],
    counts: Sequence[Dim],
    scale: float | None,
    align_corners: bool,
    align_mode: int,
) -> Taps:
    """For one of the axes that go from `sizes` to `counts`. `kind` is nearest, linear or cubic."""
    # Which pixel is the nearest depends on rounding, so that is done as Paddle does it.
    dtype = dtypes.float32 if kind == "nearest" else dtypes.float64
    step = _step(axis, sizes, counts, scale, align_corners, dtype)
    results, last = coerce(positions(counts[axis], 1), dtype), size_of(sizes[axis] - 1)
    by_corner = align_corners or kind == "nearest" or (kind == "linear" and align_mode == 1)
    places = results * step if by_corner else (results + 0.5) * step - 0.5
    if kind == "linear":
        places = maximum(places, 0)
    taps = {"nearest": 1, "linear": 2, "cubic": 4}[kind]
    pixels = coerce(places.floor(), dtypes.int64) + (positions(taps) - (taps - 1) // 2)
    distances = abs(places - coerce(pixels, dtype))
    if kind == "cubic":
        near = ((_CUBIC + 2) * distances - (_CUBIC + 3)) * distances**2 + 1
        weights = where(distances <= 1, near, _CUBIC * (distances - 1) * (distances - 2) ** 2)
    else:
        weights = 1 - distances if kind == "linear" else coerce(distances >= 0, dtype)
    return minimum(maximum(pixels, 0), last), weights


def _step(
    axis: int,
    sizes: Sequence[Dim],
    counts: Sequence[Dim],
    scale: float | None,
    align_corners: bool,
    dtype: DType,
) -> Tensor:
    """The distance between two results, in pixels. As in Paddle, a lone result is at the start."""
    size, count = (to_tensor(size_of(dims[axis]), dtype) for dims in (sizes, counts))
    if align_corners:
        step = (size - 1) / maximum(count - 1, 1)
    elif scale is None:
        step = size / count
    else:  # a scale that changes no size leaves the image as it is
        changes = [to_tensor(size_of(n - m)) != 0 for n, m in zip(sizes, counts, strict=True)]
        is_changed = functools.reduce(logical_or, changes)
        step = where(is_changed, constant(1 / dtype.type(scale), dtype), 1)
    return where(count > 1, step, 0)
