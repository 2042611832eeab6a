"""Copies out each window of an image, and adds such patches back. Each is the other's gradient.

Images are [N, H, W, C], and patches [N, windows down, windows across, height, width, C].
"""

import math
from typing import Any

from dpt.ir.dims import Dim, Shape, with_dim
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed
from dpt.ops.convolution import fold, unfold
from dpt.ops.indexing import onnx_add_along
from dpt.ops.summation import total_type
from dpt.ops.windows import Pair, Windows, check_images
from dpt.tensor.dispatch import apply


def _patches(x: Typed, **at: Any) -> Type:
    check_images(x)
    counts = Windows(**at).counts(x.shape[1:3])
    return Type((x.shape[0], *counts, *at["window"], x.shape[3]), x.dtype)


def _images(patches: Typed, size: Shape, **at: Any) -> Type:
    check_images(results := Type(patches.shape[:3] + patches.shape[5:], patches.dtype))
    Windows(**at).check_results(results, size)
    if patches.shape[3:5] != at["window"]:
        raise ValueError(f"patches of shape {list(patches.shape)} have no window of {at['window']}")
    return Type((patches.shape[0], *size, patches.shape[5]), patches.dtype)


def _with_fewest_taps(patches: Any, size: Pair, windows: Windows) -> tuple[Any, Windows]:
    """The same work, with the patches as one group. Each tap costs a call."""
    down, across, height, width = patches.shape[1:5]
    if down * across < height * width and (swapped := windows.swapped(size)):
        patches, windows = patches.transpose(0, 3, 4, 1, 2, 5), swapped
    return patches[:, :, :, None], windows


def most_terms(patches: Any, **at: Any) -> int:
    """How many of them may be folded into one pixel."""
    return min(Windows(**at).most_overlaps, math.prod(patches.shape[1:3]))


def unfold_into(x: Any, patches: Any, **at: Any) -> Any:
    unfold(x, *_with_fewest_taps(patches, x.shape[1:3], Windows(**at)))
    return patches


def fold_into(patches: Any, x: Any, **at: Any) -> Any:
    grouped, windows = _with_fewest_taps(patches, x.shape[1:3], Windows(**at))
    fold(grouped, x, windows)
    return x


def _unfold(xp: Any, x: Any, **at: Any) -> Any:
    return unfold_into(xp.ascontiguousarray(x), xp.empty(*_patches(x, **at)), **at)


def _fold(xp: Any, patches: Any, size: Pair, **at: Any) -> Any:
    dtype = total_type(patches.dtype, most_terms(patches, **at))
    x = fold_into(patches, xp.empty(_images(patches, size, **at).shape, dtype), **at)
    return x.astype(patches.dtype, copy=False)


def _onnx_pixels(graph: Any, windows: Windows, axis: int, count: Dim) -> Any:
    """[windows, taps]: what each tap sees along that axis of the padded image."""
    stride, gap = windows.stride[axis], windows.dilation[axis]
    starts = graph("Range", *map(graph.size, (0, count * stride, stride)))
    taps = graph("Range", *map(graph.size, (0, windows.span[axis], gap)))
    return graph("Add", graph("Unsqueeze", starts, graph.sizes([1])), taps)


def _onnx_unfold(graph: Any, y: Typed, x: Typed, **at: Any) -> Any:
    top, bottom, left, right = (windows := Windows(**at)).padding
    patches = graph("Pad", x, graph.sizes([0, top, left, 0, 0, bottom, right, 0]))
    for axis in (1, 0):
        pixels = _onnx_pixels(graph, windows, axis, y.shape[axis + 1])
        patches = graph("Gather", patches, pixels, axis=axis + 1)
    return graph("Transpose", patches, perm=(0, 1, 3, 2, 4, 5))


def _onnx_fold(graph: Any, x: Typed, patches: Typed, size: Shape, **at: Any) -> Any:
    windows, (samples, down, across, height, width, channels) = Windows(**at), patches.shape
    shape: Shape = samples, down * height, across * width, channels
    total = graph.reshape(graph("Transpose", patches, perm=(0, 1, 3, 2, 4, 5)), shape)
    for axis, count in enumerate((down, across)):
        before, after = windows.padding[2 * axis : 2 * axis + 2]
        if (windows.window[axis], windows.stride[axis], before, after) == (1, 1, 0, 0):
            continue
        line = with_dim((1, 1, 1, 1), axis + 1, shape[axis + 1])
        pixels = graph.reshape(_onnx_pixels(graph, windows, axis, count), line)
        pixels = graph("Expand", pixels, graph.sizes(shape))
        padded = Type(with_dim(shape, axis + 1, size[axis] + before + after), x.dtype)
        total = onnx_add_along(graph, padded, total, pixels, axis + 1, windows.window[axis])
        total = graph.slice(total, axis + 1, before, size[axis] + before)
        shape = with_dim(shape, axis + 1, size[axis])
    return total


_AT = {"window": (2, 2), "stride": (2, 1), "padding": (1, 0, 0, 1), "dilation": (1, 2)}

UNFOLD: Op = Op(
    "unfold",
    _patches,
    _unfold,
    [lambda g, patches, x, **at: apply(FOLD, g, size=x.dims[1:3], **at)],
    lambda patches, x, **at: [Cut((0,), 0), Cut((3,), 5)],
    onnx=_onnx_unfold,
    samples=[Sample(Draw((5, 3, 4, 2)), **_AT)],
)
FOLD: Op = Op(
    "fold",
    _images,
    _fold,
    [lambda g, x, patches, size, **at: apply(UNFOLD, g, **at)],
    lambda x, patches, **attrs: [Cut((0,), 0), Cut((5,), 3)],
    onnx=_onnx_fold,
    samples=[Sample(Draw((5, 2, 3, 2, 2, 2)), size=(3, 4), **_AT)],
)
