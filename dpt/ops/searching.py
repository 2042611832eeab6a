"""Finding where values belong in sorted sequences."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dpt.ir.dims import same_shape, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed
from dpt.ops.casting import convert, promote
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method

_MOST_HALVINGS = 36  # for a length that only a run can tell


def _searched(lines: Typed, values: Typed, right: bool) -> Type:
    fits = len(lines.shape) == 1 or same_shape(lines.shape[:-1], values.shape[:-1])
    if not (lines.shape and fits and lines.dtype == values.dtype):
        raise ValueError(
            f"values of shape {list(values.shape)} need one sorted vector, or one for each of "
            f"their rows, not shape {list(lines.shape)}"
        )
    return Type(values.shape, dtypes.int64)


def _search(xp: Any, lines: Any, values: Any, right: bool) -> Any:
    """Each answer is built up from its highest bit. NaN is the largest, as for `sort`."""
    length, found = lines.shape[-1], xp.zeros(values.shape, "int64")
    for bit in reversed(range(length.bit_length())):
        trial = found + (1 << bit)
        places = xp.minimum(trial, length) - 1
        met = lines.take(places) if lines.ndim == 1 else xp.take_along_axis(lines, places, -1)
        small, large = (values, met) if right else (met, values)
        is_less = (small < large) | ((large != large) & (small == small))
        found = xp.where((is_less != right) & (trial <= length), trial, found)
    return found


def _onnx_search(graph: Any, y: Typed, lines: Typed, values: Typed, right: bool) -> Any:
    length, last = lines.shape[-1], len(lines.shape) - 1
    # With an entry in front, a trial is its own position, and there is always one to read.
    front = graph.full(with_dim(lines.shape, last, 1), 0, lines.dtype)
    padded, found = graph("Concat", front, lines, axis=last), graph.full(y.shape, 0, "int64")
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else _MOST_HALVINGS)):
        trial = graph("Add", found, np.int64(1 << bit))
        is_inside = graph("LessOrEqual", trial, graph.size(length))
        places = graph("Where", is_inside, trial, found)
        met = graph("GatherElements" if last else "Gather", padded, places, axis=last)
        small, large = (values, met) if right else (met, values)
        is_less = graph("Less", small, large)
        if is_float(lines.dtype):
            is_nan_last = graph("And", graph("IsNaN", large), graph("Equal", small, small))
            is_less = graph("Or", is_less, is_nan_last)
        found = graph("Where", is_less, *((found, places) if right else (places, found)))
    return found


def _cuts(y: Typed, lines: Typed, values: Typed, right: bool) -> Iterator[Cut]:
    for axis in range(len(y.shape)):
        yield Cut((axis if axis < len(lines.shape) - 1 else None, axis), axis)


SEARCH = Op(
    "searchsorted",
    _searched,
    _search,
    cuts=_cuts,
    onnx=_onnx_search,
    samples=[
        Sample(Draw((6,)), Draw((5, 2)), right=False),
        Sample(Draw((5, 3)), Draw((5, 2)), right=True),
    ],
)


def searchsorted(
    sorted_sequence: TensorLike, values: TensorLike, out_int32: bool = False, right: bool = False
) -> Tensor:
    """For each value, the position at which to insert it so that a sequence stays in order.

    Args:
        sorted_sequence: Rising along its last axis: `[n]`, or `[..., n]` with a row for each
            row of `values`.
        values: Any shape for one sequence, or else `[..., m]`.
        out_int32: Whether the result is int32, and not int64.
        right: Whether a value goes after those that equal it.

    Example:
        >>> dpt.searchsorted(dpt.to_tensor([1, 3, 5]), dpt.to_tensor([0, 3, 9])).tolist()
        [0, 1, 3]
    """
    found = apply(SEARCH, *promote(sorted_sequence, values), right=bool(right))
    return convert(found, dtypes.int32) if out_int32 else found


@method()
def bucketize(
    x: TensorLike, sorted_sequence: TensorLike, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The bucket of each element, given a rising vector of boundaries. See `searchsorted`."""
    bounds = as_tensor(sorted_sequence)
    if bounds.ndim != 1:
        raise ValueError(f"bucketize: the boundaries must be a vector, not shape {bounds.shape}.")
    return searchsorted(bounds, x, out_int32, right)
