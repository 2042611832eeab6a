"""Convolutions as calls that a graph can record: patches are unfolded, and cuBLAS multiplies."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cupy

from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.loops import Job
from dpt.backends.cuda.products import product_calls
from dpt.backends.scratch import ScratchPool
from dpt.ir.op import DType, Op
from dpt.ops.convolution import (
    CONVOLUTION,
    TO_FILTERS,
    TO_IMAGES,
    by_group,
    filters_by_group,
    fold,
    patches_shape,
    unfold,
    windows_of,
)
from dpt.tensor.device import Array

Calls = list[Job | Queued] | None

_scratch = ScratchPool(lambda size: cupy.empty(size, "uint8"))


def _patches(results: Array, w: Array, groups: int, dtype: DType) -> Array:
    shape = patches_shape(results, w, groups)
    needed = math.prod(shape) * dtype.itemsize
    return _scratch.of_at_least(needed)[:needed].view(dtype).reshape(shape)


def _convolution_calls(x: Array, w: Array, y: Array, groups: int, **attrs: Any) -> Calls:
    patches, filters = _patches(y, w, groups, x.dtype), filters_by_group(w, groups).swapaxes(1, 2)
    product = product_calls(by_group(patches, groups), filters, by_group(y, groups))
    windows = windows_of(w.shape[1:3], **attrs)
    return product and [Queued(functools.partial(unfold, x, patches, windows)), *product]


def _to_images_calls(g: Array, w: Array, x: Array, groups: int, **attrs: Any) -> Calls:
    patches, filters = _patches(g, w, groups, x.dtype), filters_by_group(w, groups)
    product = product_calls(by_group(g, groups), filters, by_group(patches, groups))
    windows = windows_of(w.shape[1:3], **attrs)
    return product and [*product, Queued(functools.partial(fold, patches, x, windows))]


def _to_filters_calls(x: Array, g: Array, w: Array, groups: int, **attrs: Any) -> Calls:
    patches, rows = _patches(g, w, groups, x.dtype), by_group(g, groups).swapaxes(1, 2)
    product = product_calls(rows, by_group(patches, groups), filters_by_group(w, groups))
    windows = windows_of(**attrs)
    return product and [Queued(functools.partial(unfold, x, patches, windows)), *product]


def _guarded(calls: Callable[..., Calls], a: Array, b: Array, out: Array, **attrs: Any) -> Calls:
    if not (a.size and b.size):  # an empty shard
        return [Queued(lambda: out.fill(0))]
    return calls(a, b, out, **attrs) if a.flags.c_contiguous and b.flags.c_contiguous else None


NATIVE: dict[Op, Callable[..., Calls]] = {
    CONVOLUTION: functools.partial(_guarded, _convolution_calls),
    TO_IMAGES: functools.partial(_guarded, _to_images_calls),
    TO_FILTERS: functools.partial(_guarded, _to_filters_calls),
}
