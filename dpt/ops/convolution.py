"""Convolution and its two gradients. Each is bilinear, and its gradients are the other two.

Images are [N, H, W, C] and filters [O, height, width, C / groups]. Half precision is added up and
returned in float32. If the operands were rounded for the op, `sources` has the types that they had
before, which their gradients get.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dpt.ir.dims import Shape, may_equal
from dpt.ir.kinds import is_float
from dpt.ir.op import Cut, Draw, DType, GradientRule, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ir.varying import is_int
from dpt.ops.casting import convert
from dpt.ops.summation import DEEPEST_PLAIN_PRODUCT, deep_product, total_type
from dpt.ops.windows import Pair, Windows, check_images, onnx_channels_first, onnx_channels_last
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor

# Elements unfolded at a time: a processor's should stay in its cache, and a GPU wants few calls.
_UNFOLDED_ON_HOST, _UNFOLDED_ON_DEVICE = 2**19, 2**25
_FLOAT32_RUN_ON_HOST = 512


def windows_of(window: Any, stride: Any, padding: Any, dilation: Any, **others: Any) -> Windows:
    return Windows(window, stride, padding, dilation)


def _result(shape: Shape, a: Typed, b: Typed, fits: bool, sources: Any) -> Type:
    if not fits:
        raise ValueError(f"{describe(a)} and {describe(b)} do not fit together in those groups")
    if len(sources) not in (0, 2) or not all(
        isinstance(x, np.dtype) and is_float(x) for x in sources
    ):
        raise ValueError(f"sources must be empty or two float types, not {sources}")
    return Type(shape, np.promote_types(a.dtype, "f4"))


def _divides(groups: object, *channels: object) -> bool:
    is_count = is_int(groups) and groups > 0
    return is_count and all(isinstance(n, int) and n > 0 and n % groups == 0 for n in channels)  # type: ignore[operator]


def _convolved(x: Typed, w: Typed, groups: int, sources: Any, **at: Any) -> Type:
    check_images(x, w)
    counts = Windows(w.shape[1:3], **at).counts(x.shape[1:3])  # type: ignore[arg-type]
    fits = _divides(groups, x.shape[3], w.shape[0]) and x.shape[3] == w.shape[3] * groups
    return _result((x.shape[0], *counts, w.shape[0]), x, w, fits, sources)


def _images(g: Typed, w: Typed, size: Shape, groups: int, sources: Any, **at: Any) -> Type:
    check_images(g, w)
    Windows(w.shape[1:3], **at).check_results(g, size)  # type: ignore[arg-type]
    fits = _divides(groups, g.shape[3]) and _divides(1, w.shape[3]) and g.shape[3] == w.shape[0]
    return _result((g.shape[0], *size, w.shape[3] * groups), g, w, fits, sources)


def _filters(x: Typed, g: Typed, window: Pair, groups: int, sources: Any, **at: Any) -> Type:
    check_images(x, g)
    Windows(window, **at).check_results(g, x.shape[1:3])
    fits = _divides(groups, x.shape[3], g.shape[3]) and may_equal(x.shape[0], g.shape[0])
    return _result((g.shape[3], *window, x.shape[3] // (groups or 1)), x, g, fits, sources)


# With each window's pixels laid out in a row, all three are one matrix product for each group.


def patches_shape(results: Any, w: Any, groups: int) -> tuple[int, ...]:
    return (*results.shape[:3], groups, *w.shape[1:])


def unfold(x: Any, patches: Any, windows: Windows) -> Any:
    if any(windows.padding):
        patches.fill(0)
    grouped = x.reshape(*x.shape[:3], patches.shape[3], patches.shape[6])
    for tap in windows.taps(x.shape[1:3]):
        patches[(*tap.results, slice(None), tap.row, tap.column)] = grouped[tap.pixels]
    return patches


def fold(patches: Any, x: Any, windows: Windows) -> None:
    """The transpose of `unfold`. `x` must be dense."""
    x.fill(0)
    grouped = x.reshape(*x.shape[:3], patches.shape[3], patches.shape[6])
    for tap in windows.taps(x.shape[1:3]):
        pixels = grouped[tap.pixels]
        pixels += patches[(*tap.results, slice(None), tap.row, tap.column)]


def by_group(x: Any, groups: int) -> Any:
    """Images or patches as [groups, pixels, the rest]. Of a dense array it is a view."""
    rest = math.prod(x.shape[3:]) // groups
    return x.reshape(math.prod(x.shape[:3]), groups, rest).swapaxes(0, 1)


def filters_by_group(w: Any, groups: int) -> Any:
    return w.reshape(groups, len(w) // groups, math.prod(w.shape[1:]))


def _chunks(xp: Any, results: Any, w: Any, groups: int) -> Iterator[tuple[slice, Any]]:
    """Runs of images, each with room for its patches."""
    count, *each = patches_shape(results, w, groups)
    step = max((_UNFOLDED_ON_HOST if xp is np else _UNFOLDED_ON_DEVICE) // math.prod(each), 1)
    room = xp.empty((min(step, count), *each), w.dtype)
    for start in range(0, count, step):
        yield slice(start, start + step), room[: count - start]


def _convolve(xp: Any, x: Any, w: Any, groups: int, **attrs: Any) -> Any:
    windows, filters = windows_of(w.shape[1:3], **attrs), filters_by_group(w, groups)
    y = xp.empty((len(x), *windows.counts(x.shape[1:3]), len(w)), x.dtype)
    for rows, patches in _chunks(xp, y, w, groups):
        unfolded = by_group(unfold(x[rows], patches, windows), groups)
        by_group(y[rows], groups)[...] = deep_product(xp, unfolded, filters.swapaxes(1, 2))
    return y


def _to_images(xp: Any, g: Any, w: Any, size: Pair, groups: int, **attrs: Any) -> Any:
    windows, filters = windows_of(w.shape[1:3], **attrs), filters_by_group(w, groups)
    x = xp.empty((len(g), *size, w.shape[3] * groups), g.dtype)
    for rows, patches in _chunks(xp, g, w, groups):
        product = xp.matmul(by_group(g[rows], groups), filters)
        fold(product.swapaxes(0, 1).reshape(patches.shape), x[rows], windows)
    return x


def _to_filters(xp: Any, x: Any, g: Any, groups: int, **attrs: Any) -> Any:
    windows = windows_of(**attrs)
    w = xp.zeros((g.shape[3], *windows.window, x.shape[3] // groups), x.dtype)
    chunks = list(_chunks(xp, g, w, groups))
    totals = filters_by_group(w, groups).astype(total_type(w.dtype, len(chunks)), copy=False)
    # On some CPUs, BLAS adds all the terms of a product with so small a result in turn.
    run = _FLOAT32_RUN_ON_HOST if xp is np and x.dtype == np.float32 else DEEPEST_PLAIN_PRODUCT
    for rows, patches in chunks:
        unfolded = by_group(unfold(x[rows], patches, windows), groups)
        totals += deep_product(xp, by_group(g[rows], groups).swapaxes(1, 2), unfolded, run)
    return totals.astype(w.dtype, copy=False).reshape(w.shape)


def bilinear(op: Op, a: Tensor, b: Tensor, dtype: DType, **attrs: Any) -> Tensor:
    """One of the three ops, on operands rounded to `dtype`."""
    sources = () if a.dtype == b.dtype == dtype else (a.dtype, b.dtype)
    return apply(op, convert(a, dtype), convert(b, dtype), **attrs, sources=sources)


def _gradients(*roles: str) -> Callable[[int], GradientRule]:
    """`roles` says which of x, w and y = convolution(x, w) the inputs and the result stand for."""

    def for_input(position: int) -> GradientRule:
        def gradient(g: Tensor, result: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor:
            x, w, y = map(dict(zip(roles, (*inputs, g), strict=True)).__getitem__, "xwy")
            shared = {key: attrs[key] for key in ("stride", "padding", "dilation", "groups")}
            dtype, sources = inputs[0].dtype, attrs["sources"]
            if roles[position] == "x":
                found = bilinear(TO_IMAGES, y, w, dtype, size=x.dims[1:3], **shared)
            elif roles[position] == "w":
                found = bilinear(TO_FILTERS, x, y, dtype, window=w.dims[1:3], **shared)
            else:
                found = bilinear(CONVOLUTION, x, w, dtype, **shared)
            return convert(found, sources[position] if sources else dtype)

        return gradient

    return for_input


def _onnx_convolution(graph: Any, y: Typed, x: Typed, w: Typed, groups: int, **attrs: Any) -> Any:
    windows = windows_of(w.shape[1:3], **attrs)
    operands = (onnx_channels_first(graph, graph.cast(a, y.dtype)) for a in (x, w))
    geometry = {"dilations": windows.dilation, "group": groups, **windows.onnx_attributes()}
    return onnx_channels_last(graph, graph("Conv", *operands, **geometry))


def _onnx_to_images(
    graph: Any, x: Typed, g: Typed, w: Typed, size: Shape, groups: int, **attrs: Any
) -> Any:
    windows = windows_of(w.shape[1:3], **attrs)
    operands = [onnx_channels_first(graph, graph.cast(a, x.dtype)) for a in (g, w)]
    geometry = {"dilations": windows.dilation, "group": groups, **windows.onnx_attributes()}
    least = windows.least_size(g.shape[1:3])
    spare = [n - m for n, m in zip(size, least, strict=True)] if size != least else [0, 0]
    # An attribute cannot vary, so in place of a size that does, the largest is made and cut.
    extra = [n if isinstance(n, int) else s - 1 for n, s in zip(spare, windows.stride, strict=True)]
    images = graph("ConvTranspose", *operands, output_padding=extra, **geometry)
    for axis in (0, 1):
        if not isinstance(spare[axis], int):
            images = graph.slice(images, axis + 2, 0, size[axis])
    return onnx_channels_last(graph, images)


def _samples(first: str, second: str, **own: Pair) -> list[Sample]:
    shapes = {"x": (5, 3, 4, 2), "w": (2, 2, 2, 1), "y": (5, 2, 3, 2)}
    draws = Draw(shapes[first], 0, 0.5), Draw(shapes[second], 0, 0.5)
    geometry = {"stride": (2, 1), "padding": (1, 0, 0, 1), "dilation": (1, 2), "groups": 2}
    return [Sample(*draws, **own, **geometry, sources=())]


CONVOLUTION: Op = Op(
    "convolution",
    _convolved,
    _convolve,
    _gradients("x", "w", "y"),
    lambda y, x, w, **attrs: [Cut((0, None), 0)],
    onnx=_onnx_convolution,
    samples=_samples("x", "w"),
)
TO_IMAGES: Op = Op(
    "convolution_to_images",
    _images,
    _to_images,
    _gradients("y", "w", "x"),
    lambda x, g, w, **attrs: [Cut((0, None), 0)],
    onnx=_onnx_to_images,
    samples=_samples("y", "w", size=(3, 4)),
)
TO_FILTERS: Op = Op(
    "convolution_to_filters",
    _filters,
    _to_filters,
    _gradients("x", "y", "w"),
    lambda w, x, g, **attrs: [Cut((0, 0), PARTIAL)],
    samples=_samples("x", "y", window=(2, 2)),
)
CONVOLUTIONS = (CONVOLUTION, TO_IMAGES, TO_FILTERS)
