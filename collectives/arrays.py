"""Helpers that treat NumPy's and CuPy's arrays alike, and never import CuPy itself."""

import itertools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""An array of NumPy or of CuPy."""


def is_on_gpu(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def module_of(array: Array) -> ModuleType:
    return sys.modules["cupy"] if is_on_gpu(array) else np


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def require(name: str, array: object) -> None:
    if not isinstance(array, np.ndarray):
        if is_on_gpu(array):
            return
        raise TypeError(
            f"{name} takes a NumPy array or a CuPy array, not {type(array).__name__}. "
            "Convert it with np.array(...), or use all_gather_object or broadcast_object."
        )
    if array.dtype.hasobject:
        raise TypeError(f"{name} cannot send Python objects; use the *_object collectives.")


def in_place(arrays: Sequence[Array], change: Callable[[Array], None]) -> None:
    """Apply `change` to the elements in C order, so that ranks with other layouts still agree.

    Arrays of one type on one device are joined, and changed by one call.
    """
    groups: dict[object, list[Array]] = {}
    for array in arrays:
        if not _is_writeable(array):
            raise ValueError("This collective works in place, but the array is read-only; copy it.")
        groups.setdefault((array.dtype, is_on_gpu(array)), []).append(array)
    for group in groups.values():
        first, start = group[0], 0
        if len(group) == 1 and first.flags.c_contiguous:
            change(flattened(first))
            continue
        joined = module_of(first).concatenate(
            [flattened(array) for array in group], dtype=first.dtype
        )
        change(joined)
        for array in group:
            array[...] = joined[start : start + array.size].reshape(array.shape)
            start += array.size


def flattened(array: Array) -> Array:
    """Dense and in C order: a view if `array` already is."""
    return module_of(array).ascontiguousarray(array).reshape(array.size)


def bytes_of(array: Array) -> Array:
    return flattened(array).view(np.uint8)


def shares(length: int, count: int) -> list[slice]:
    """So many spans, as even as they can be, that cover `length` elements."""
    bounds = [length * i // count for i in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


@np.errstate(all="ignore")
def fold(combine: np.ufunc, parts: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Always from first to last, so that every rank rounds alike."""
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)


def _is_writeable(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    # CuPy has no such flag, not even for a broadcast array.
    steps = zip(array.strides, array.shape, strict=True)
    return not array.size or all(stride or length == 1 for stride, length in steps)
