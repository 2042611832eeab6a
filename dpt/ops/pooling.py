"""The largest element and the sum of each window, on images of shape [N, H, W, C].

A place is a pixel's number in its image, in reading order. Given a place for each window and
channel, a sum or its transpose passes only the element that lies there.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Shape, product, same_shape
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed
from dpt.ir.program import describe
from dpt.ops.summation import is_long, total_type
from dpt.ops.windows import (
    Pair,
    Tap,
    Windows,
    check_images,
    onnx_channels_first,
    onnx_channels_last,
)
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor


def _checked(x: Typed, size: Shape, window: Any, stride: Any, padding: Any) -> Shape:
    """The shape that pooling gives to images of that size, and otherwise like `x`."""
    check_images(x)
    counts = Windows(window, stride, padding).counts(size)
    if any(n >= window[side // 2] for side, n in enumerate(padding)):
        raise ValueError(f"padding {list(padding)} must be smaller than the window {list(window)}")
    if isinstance(pixels := product(size), int) and pixels >= 2**31:
        raise ValueError(f"an image of {list(size)} has too many pixels to number in int32")
    return (x.shape[0], *counts, x.shape[3])


def _check_places(places: Sequence[Typed], shape: Shape) -> None:
    if len(places) > 1 or any(
        x.dtype != dtypes.int32 or not same_shape(x.shape, shape) for x in places
    ):
        raise ValueError(f"the places must be int32{list(shape)}, not {[*map(describe, places)]}")


def _pooled(x: Typed, *places: Typed, **at: Any) -> Type:
    _check_places(places, shape := _checked(x, x.shape[1:3], **at))
    return Type(shape, x.dtype)


def _largest_types(x: Typed, **at: Any) -> list[Type]:
    return [y := _pooled(x, **at), Type(y.shape, dtypes.int32)]


def _spread_type(g: Typed, *places: Typed, size: Shape, **at: Any) -> Type:
    _check_places(places, _checked(g, size, **at))
    Windows(**at).check_results(g, size)
    return Type((g.shape[0], *size, g.shape[3]), g.dtype)


def _numbered_taps(xp: Any, size: Pair, **at: Any) -> Iterator[tuple[Tap, Any]]:
    numbers = xp.arange(math.prod(size), dtype="int32").reshape(1, *size, 1)
    return ((tap, numbers[tap.pixels]) for tap in Windows(**at).taps(size))


def _largest(xp: Any, x: Any, **at: Any) -> list[Any]:
    """Of equals it takes the first. A NaN beats any number."""
    shape = _pooled(x, **at).shape
    y, places = xp.full(shape, -np.inf, x.dtype), xp.full(shape, -1, "int32")
    for tap, numbers in _numbered_taps(xp, x.shape[1:3], **at):
        seen, best, place = x[tap.pixels], y[tap.results], places[tap.results]
        place += ((seen > best) | (seen != seen) | (place < 0)) * (numbers - place)
        best[...] = xp.maximum(best, seen)
    return [y, places]


def _passed(xp: Any, x: Any, places: Sequence[Any], tap: Tap, numbers: Any) -> Any:
    return xp.where(places[0][tap.results] == numbers, x, 0) if places else x


def _sum(xp: Any, x: Any, *places: Any, **at: Any) -> Any:
    y = xp.zeros(_pooled(x, **at).shape, total_type(x.dtype, math.prod(at["window"])))
    for tap, numbers in _numbered_taps(xp, x.shape[1:3], **at):
        y[tap.results] += _passed(xp, x[tap.pixels], places, tap, numbers)
    return y.astype(x.dtype, copy=False)


def _spread(xp: Any, g: Any, *places: Any, size: Pair, **at: Any) -> Any:
    x = xp.zeros((len(g), *size, g.shape[3]), total_type(g.dtype, Windows(**at).most_overlaps))
    for tap, numbers in _numbered_taps(xp, size, **at):
        x[tap.pixels] += _passed(xp, g[tap.results], places, tap, numbers)
    return x.astype(g.dtype, copy=False)


def _spread_back(g: Tensor, y: Tensor, x: Tensor, *places: Tensor, **at: Any) -> Tensor:
    return apply(WINDOW_SPREAD, g, *places, size=x.dims[1:3], **at)


def _cuts(result: Any, *inputs: Typed, **attrs: Any) -> list[Cut]:
    return [Cut((axis,) * len(inputs), axis) for axis in (0, 3)]


def _onnx_largest(graph: Any, results: list[Typed], x: Typed, **at: Any) -> list[Any]:
    images = onnx_channels_first(graph, x)
    y, numbers = graph.several("MaxPool", 2, images, **Windows(**at).onnx_attributes())
    places = graph.cast(graph("Mod", numbers, graph.size(product(x.shape[1:3]))), "int32")
    return [onnx_channels_last(graph, y), onnx_channels_last(graph, places)]


def _onnx_sum(graph: Any, y: Typed, x: Typed, *places: Typed, **at: Any) -> Any:
    if places:
        raise ValueError("The second derivative of max pooling has no ONNX form.")
    if is_long(math.prod(at["window"])) or y.dtype == dtypes.float64:
        return graph.cast(_onnx_sum_in_double(graph, y, x, **at), y.dtype)
    geometry = Windows(**at).onnx_attributes()
    means = graph("AveragePool", onnx_channels_first(graph, x), count_include_pad=1, **geometry)
    area = np.array(math.prod(at["window"]), y.dtype)
    return graph("Mul", onnx_channels_last(graph, means), area)


def _onnx_sum_in_double(
    graph: Any, y: Typed, x: Typed, window: Pair, stride: Pair, padding: Any
) -> Any:
    """An axis at a time. ONNX Runtime's AveragePool adds in turn, and only in float32."""
    top, bottom, left, right = padding
    pads = graph.sizes([0, top, left, 0, 0, bottom, right, 0])
    total = graph("Pad", graph.cast(x, "float64"), pads)
    for axis, length, step in zip((1, 2), window, stride, strict=True):
        starts = graph("Range", *map(graph.size, (0, y.shape[axis] * step, step)))
        taps = graph("Range", *map(graph.size, (0, length, 1)))
        pixels = graph("Add", graph("Unsqueeze", starts, graph.sizes([1])), taps)
        windows = graph("Gather", total, pixels, axis=axis)
        total = graph("ReduceSum", windows, graph.sizes([axis + 1]), keepdims=0)
    return total


_IMAGES, _RESULTS = Draw((5, 3, 4, 2)), Draw((5, 2, 2, 2))
_PLACES = Draw(_RESULTS.shape, 0, 12, np.int32)
_AT = {"window": (2, 3), "stride": (1, 2), "padding": (0, 0, 1, 0)}

WINDOW_MAX = Op(
    "window_max",
    _largest_types,
    _largest,
    cuts=lambda results, x, **at: [Cut((axis,), (axis, axis)) for axis in (0, 3)],
    several=True,
    pullback=lambda gs, ys, x, **at: [_spread_back(gs[0], ys[0], x, ys[1], **at)],
    onnx=_onnx_largest,
    samples=[Sample(_IMAGES, **_AT)],
)
WINDOW_SUM: Op = Op(
    "window_sum",
    _pooled,
    _sum,
    [_spread_back],
    _cuts,
    onnx=_onnx_sum,
    samples=[Sample(_IMAGES, **_AT)],
)
WINDOW_SPREAD: Op = Op(
    "window_spread",
    _spread_type,
    _spread,
    [lambda g, x, y, *places, size, **at: apply(WINDOW_SUM, g, *places, **at)],
    _cuts,
    samples=[Sample(_RESULTS, *places, size=(3, 4), **_AT) for places in ([], [_PLACES])],
)
POOLINGS = (WINDOW_MAX, WINDOW_SUM, WINDOW_SPREAD)
