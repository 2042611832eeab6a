"""The axes and strides by which a loop steps through its operands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dpt.tensor.device import Array


class Axis(NamedTuple):
    size: int
    strides: Sequence[int]
    """In bytes, for each operand."""


def broadcast_strides(array: Array, axes: int) -> tuple[int, ...]:
    own = [
        stride if size != 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)
    ]
    return (0,) * (axes - array.ndim) + tuple(own)


def axes_of(domain: Sequence[Any], arrays: Sequence[Array]) -> list[Axis]:
    by_axis = zip(*[broadcast_strides(array, len(domain)) for array in arrays], strict=True)
    return list(map(Axis, domain, by_axis))


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Drops axes of size 1, and joins neighbours that every operand steps through as one."""
    result: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        if result and all(a == size * b for a, b in zip(result[-1].strides, strides, strict=True)):
            size *= result.pop().size
        result.append(Axis(size, strides))
    return result
