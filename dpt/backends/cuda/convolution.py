"""Convolutions as products in cuBLAS, of the images themselves or of their unfolded patches."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

from dpt.backends.cuda import depthwise, kernels, scratch
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.loops import Calls, Job, copy_jobs
from dpt.backends.cuda.products import Products
from dpt.backends.cuda.windows import packs_in, sum_type, window_words
from dpt.ir.op import DType, Op
from dpt.ops.convolution import (
    CONVOLUTION,
    TO_FILTERS,
    TO_IMAGES,
    by_group,
    filters_by_group,
    patches_shape,
    windows_of,
)
from dpt.ops.windows import Windows
from dpt.tensor.device import Array


def _convolution(
    products: Products, x: Array, w: Array, y: Array, windows: Windows, groups: int
) -> Iterator[Calls]:
    filters = filters_by_group(w, groups).swapaxes(1, 2)
    for images, patches, unfolding in _unfolded(x, w, y, windows, groups):
        yield unfolding
        yield products.calls(by_group(patches, groups), filters, by_group(y[images], groups))


def _to_filters(
    products: Products, x: Array, g: Array, w: Array, windows: Windows, groups: int
) -> Iterator[Calls]:
    filters = filters_by_group(w, groups)
    for images, patches, unfolding in _unfolded(x, w, g, windows, groups):
        yield unfolding
        rows = by_group(g[images], groups).swapaxes(1, 2)
        yield products.calls(rows, by_group(patches, groups), filters, adds=images.start > 0)


def _to_images(
    products: Products, g: Array, w: Array, x: Array, windows: Windows, groups: int
) -> Iterator[Calls]:
    filters = filters_by_group(w, groups)
    if _is_pointwise(windows):
        yield products.calls(by_group(g, groups), filters, by_group(x, groups))
        return
    # Patches that overlap are terms of a sum, so they must not be rounded to 16 bits.
    dtype = x.dtype if windows.most_overlaps == 1 else np.promote_types(x.dtype, np.float32)
    if windows.stride == (1, 1) and g.nbytes <= x.size * dtype.itemsize:
        yield from _by_turned_filters(products, g, w, x, windows, groups)
        return
    for images, patches in _chunks(w, g, groups, dtype):
        yield products.calls(by_group(g[images], groups), filters, by_group(patches, groups))
        yield _patching("fold", patches, x[images], windows)


def _by_turned_filters(
    products: Products, g: Array, w: Array, x: Array, windows: Windows, groups: int
) -> Iterator[Calls]:
    """With no stride, the images' gradient is itself a convolution, by the filters turned round."""
    source = w.reshape(groups, -1, *w.shape[1:])[:, :, ::-1, ::-1].transpose(0, 4, 2, 3, 1)
    yield copy_jobs(source, turned := cupy.empty(source.shape, w.dtype))
    padding: Any = tuple(windows.span[side // 2] - 1 - n for side, n in enumerate(windows.padding))
    filters = turned.reshape(-1, *turned.shape[2:])
    yield from _convolution(products, g, filters, x, windows._replace(padding=padding), groups)


def _unfolded(
    x: Array, w: Array, y: Array, windows: Windows, groups: int
) -> Iterator[tuple[slice, Array, list[Queued]]]:
    """Runs of images, each with its patches and the calls that make them."""
    if _is_pointwise(windows):
        yield slice(0, len(x)), x, []
        return
    for images, patches in _chunks(w, y, groups, x.dtype):
        yield images, patches, _patching("unfold", x[images], patches, windows)


def _is_pointwise(windows: Windows) -> bool:
    return windows.window == windows.stride == (1, 1) and not any(windows.padding)


def _chunks(w: Array, y: Array, groups: int, dtype: DType) -> Iterator[tuple[slice, Array]]:
    """Runs of images, about equally long, each with room for its patches."""
    count, *each = patches_shape(y, w, groups)
    most = max(scratch.USUAL_BYTES // (math.prod(each) * dtype.itemsize), 1)
    step = kernels.ceil(count, kernels.ceil(count, most))
    (room,) = scratch.arrays(((step, *each), dtype))
    for start in range(0, count, step):
        yield slice(start, start + step), room[: count - start]


def _patching(name: str, source: Array, target: Array, windows: Windows) -> list[Queued]:
    images, patches = (source, target) if name == "unfold" else (target, source)
    arrays, groups, depth = [source, target], patches.shape[3], patches.shape[6]
    words = [*window_words(windows, images, patches, groups, depth), *kernels.addresses(arrays)]
    types = {"T": source.dtype, "Out": target.dtype, "Total": sum_type(source.dtype, windows)}
    kernel = kernels.from_file("patches.cu", name, **types)
    return kernels.over_threads(kernel, packs_in(target, depth), words, arrays)


_ALGORITHMS: dict[Op, tuple[Callable[..., Iterator[Calls]], Callable[..., Calls]]] = {
    CONVOLUTION: (_convolution, depthwise.convolution_calls),
    TO_IMAGES: (_to_images, depthwise.to_images_calls),
    TO_FILTERS: (_to_filters, depthwise.to_filters_calls),
}


def _calls(
    op: Op, products: Products, a: Array, b: Array, out: Array, groups: int, **attrs: Any
) -> Calls:
    if not (a.size and b.size):  # an empty shard
        return [kernels.zeroing(out)]
    if not (a.flags.c_contiguous and b.flags.c_contiguous):
        return None
    by_products, by_channel = _ALGORITHMS[op]
    w = out if op is TO_FILTERS else b
    windows = windows_of(**{**attrs, "window": w.shape[1:3]})
    if w.shape[3] == 1 and groups > 1:
        return by_channel(a, b, out, windows)
    calls: list[Job | Queued] = []
    for some in by_products(products, a, b, out, windows, groups):
        if some is None:
            return None
        calls += some
    return calls


NATIVE: dict[Op, Callable[..., Calls]] = {op: functools.partial(_calls, op) for op in _ALGORITHMS}
