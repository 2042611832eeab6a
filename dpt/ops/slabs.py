"""Finds the slab that an index keeps to: a span of one axis, with all of the other axes."""

from typing import Any, NamedTuple

import numpy as np

from dpt.ir.dims import Dim, Shape
from dpt.ir.varying import as_index, is_int
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


class Span(NamedTuple):
    """Consecutive positions. A `range` would pin sizes that vary."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Slab(NamedTuple):
    axis: int
    span: Span
    within: tuple[Any, ...]
    """The index that picks the same elements from the slab alone."""


def slab_of(shape: Shape, index: Any, preferred_axis: int | None = None) -> Slab | None:
    """The thinnest, unless the preferred axis has one. None too if the index does not fit."""
    parts = index if isinstance(index, tuple) else (index,)
    best, least = None, 1.0
    for position, (entry, axis) in enumerate(zip(parts, _axes_of(parts, shape), strict=False)):
        if axis is None or not isinstance(size := shape[axis], int):
            continue
        span, inner = _span_of(entry, size)
        if span.length and (span.start < 0 or span.stop > size):
            return None
        if not 0 < span.length < size:
            continue
        if (share := 0 if axis == preferred_axis else span.length / size) < least:
            best = Slab(axis, span, (*parts[:position], inner, *parts[position + 1 :]))
            least = share
    return best


def covering_shape(shape: Shape, index: tuple[Any, ...]) -> Shape | None:
    """The shape that a slab's index gives, if it picks every element in order."""
    result: list[Dim] = []
    axis = 0
    for entry in index:
        if entry is None:
            result.append(1)
        elif entry is ...:
            count = len(shape) - sum(x is not None and x is not ... for x in index)
            result += shape[axis : axis + count]
            axis += count
        elif isinstance(entry, slice) and _takes_all(entry, shape[axis]):
            result.append(shape[axis])
            axis += 1
        elif is_int(entry) and shape[axis] == 1:
            axis += 1
        else:
            return None
    return (*result, *shape[axis:])


def _takes_all(window: slice, size: Dim) -> bool:
    if window.start is window.stop is window.step is None:
        return True
    if not isinstance(size, int):
        return False
    span, inner = _span_of(window, size)
    return span == (0, size) and (inner.step is None or size < 2)


def _axes_of(parts: tuple[Any, ...], shape: Shape) -> list[int | None]:
    """The axis of each entry that indexes just one. Empty if they do not fit."""
    masks = [_mask_shape(entry) for entry in parts]
    widths = [
        0 if entry is None or entry is ... else 1 if mask is None else len(mask)
        for entry, mask in zip(parts, masks, strict=True)
    ]
    spare = len(shape) - sum(widths)
    if spare < 0 or sum(entry is ... for entry in parts) > 1:
        return []
    axes: list[int | None] = []
    axis = 0
    for entry, mask, width in zip(parts, masks, widths, strict=True):
        if mask is not None and (not mask or mask != shape[axis : axis + width]):
            return []
        axes.append(axis if width and mask is None else None)
        axis += spare if entry is ... else width
    return axes


def _mask_shape(entry: Any) -> Shape | None:
    if isinstance(entry, Tensor):
        return entry.dims if entry.dtype.kind == "b" else None
    if isinstance(entry, np.ndarray | list | tuple | bool):
        return array.shape if (array := np.asarray(entry)).dtype.kind == "b" else None
    return None


def _span_of(entry: Any, size: int) -> tuple[Span, Any]:
    """From the first position that it picks to the last, and the entry within that span."""
    if isinstance(entry, slice) and entry.step is None:
        start, stop = _clipped(entry.start, 0, size), _clipped(entry.stop, size, size)
        return (Span(start, stop), slice(None)) if start < stop else (Span(0, 0), entry)
    if isinstance(entry, slice):
        picked = range(size)[entry] if entry.step else range(0)
        if not picked:
            return Span(0, 0), entry
        low, high = sorted((picked[0], picked[-1]))
        return Span(low, high + 1), slice(None, None, None if picked.step == 1 else picked.step)
    if isinstance(entry, Tensor):
        if mode.recorder or entry.ndim or entry.dtype.kind not in "iu":
            return Span(0, size), entry
    elif isinstance(entry, np.ndarray | list | tuple | range):
        places = np.asarray(entry)
        if places.dtype.kind not in "iu" or not places.size:
            return Span(0, size), entry
        places = places.astype(np.int64)
        places = np.where(places < 0, places + size, places)
        span = Span(int(places.min()), int(places.max()) + 1)
        is_worthwhile = 2 * span.length <= size or span.start < 0 or span.stop > size
        return (span, np.asarray(places - span.start)) if is_worthwhile else (Span(0, size), entry)
    place = as_index(entry)
    place += size * (place < 0)
    return Span(place, place + 1), 0


def _clipped(bound: Any, default: int, size: int) -> int:
    if bound is None:
        return default
    place = as_index(bound)
    return max(place + size, 0) if place < 0 else min(place, size)
