"""Cutting tensors along an axis, and joining them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, Shape, derive, may_equal, same_shape, with_dim
from dpt.ir.op import Draw, GradientRule, Linear, Op, Sample, Type, Typed, from_input
from dpt.ir.varying import as_index
from dpt.ops.axes import as_dims, one_axis
from dpt.ops.casting import promote
from dpt.ops.creation import size_of
from dpt.ops.families import cuts_across
from dpt.ops.found_sizes import find_sizes, one_integer
from dpt.ops.logic import where
from dpt.ops.shapes import reshape_exactly, unsqueeze
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import can_read
from dpt.tensor.tensor import Tensor, TensorLike, method
from dpt.tensor.views import view


def _window(axis: int, start: int, length: int, step: int) -> tuple[slice, ...]:
    stop = start + length * step
    window = slice(start, stop if stop >= 0 else None, step) if length else slice(0, 0)
    return (slice(None),) * axis + (window,)


def _sliced(x: Typed, axis: int, start: Dim, length: Dim, step: int) -> Type:
    size, last = x.shape[axis], start + (length - 1) * step
    for end in (start, last) if length != 0 else ():
        if isinstance(size, int) and isinstance(end, int) and not 0 <= end < size:
            raise ValueError(f"position {end} is outside axis {axis} of shape {list(x.shape)}")
    return Type(with_dim(x.shape, axis, length), x.dtype)


def _unslice(xp: Any, x: Any, axis: int, start: int, size: int, step: int) -> Any:
    padded = xp.zeros(with_dim(x.shape, axis, size), x.dtype)
    padded[_window(axis, start, x.shape[axis], step)] = x
    return padded


def unslice_into(padded: Any, x: Any, axis: int, start: int, step: int) -> None:
    """For memory that is not fresh. Around one run, it clears only the margins."""
    length, before = x.shape[axis], (slice(None),) * axis
    margins = [slice(start), slice(start + length, None)] if step == 1 and length else [slice(None)]
    for margin in margins:
        padded[(*before, margin)] = 0
    padded[_window(axis, start, length, step)] = x


def _joined(*parts: Typed, axis: int) -> Type:
    others = [with_dim(part.shape, axis, 0) for part in parts]
    for part, shape in zip(parts, others, strict=True):
        if len(part.shape) != len(parts[0].shape) or not same_shape(shape, others[0]):
            shapes = ", ".join(str(list(part.shape)) for part in parts)
            raise ValueError(f"shapes {shapes} may differ only on axis {axis}")
    return Type(with_dim(others[0], axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)


def _shares(gs: list[Tensor], results: list[Tensor], *parts: Tensor, axis: int) -> list[Tensor]:
    """All at once, since a rule for each of a loop's many parts would go through the others."""
    lengths = [part.dims[axis] for part in parts]
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(gs[0], axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def _joined_along(*inputs: Typed, axis: str, shape: Shape) -> Type:
    *parts, number = inputs
    is_last = axis == from_input(len(parts)) and number.dtype.kind in "iu"
    if not (parts and is_last and all(len(part.shape) == len(shape) for part in parts)):
        raise ValueError(f"it takes tensors of {len(shape)} axes, and then an integer")
    return Type(shape, parts[0].dtype)


def _share_along(position: int) -> GradientRule:
    def gradient(g: Tensor, result: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor:
        """On the axes that were not joined, a part is as long as the whole, so it starts at 0."""
        for axis, length in enumerate(inputs[position].dims):
            before = sum(part.dims[axis] for part in inputs[:position])
            g = narrow(g, axis, derive("min", before, result.dims[axis] - length), length)
        return g

    return gradient


def _onnx_slice(
    graph: Any, y: Typed, x: Typed, axis: int, start: Dim, length: Dim, step: int
) -> Any:
    """Always forward, since Slice would count an end of -1 from the back."""
    low = start if step > 0 else start + (length - 1) * step
    window = graph.slice(x, axis, low, low + length * abs(step), abs(step))
    return window if step > 0 else graph.flip(window, axis)


def _onnx_unslice(
    graph: Any, y: Typed, x: Typed, axis: int, start: Dim, size: Dim, step: int
) -> Any:
    line = with_dim((1,) * len(x.shape), axis, x.shape[axis])
    places = graph("Range", *map(graph.size, (start, start + x.shape[axis] * step, step)))
    targets = graph("Expand", graph.reshape(places, line), graph.sizes(x.shape))
    return graph("ScatterElements", graph.full(y.shape, 0, y.dtype), targets, x, axis=axis)


SLICE = Op(
    "slice",
    _sliced,
    lambda xp, x, **window: x[_window(**window)],
    [lambda g, y, x, axis, length, **at: apply(UNSLICE, g, axis=axis, size=x.dims[axis], **at)],
    cuts_across,
    Linear.JOINTLY,
    view=True,
    onnx=_onnx_slice,
    samples=[
        Sample(Draw((5, 4)), axis=0, start=1, length=3, step=1),
        Sample(Draw((5, 4)), axis=1, start=3, length=2, step=-2),
    ],
)
UNSLICE: Op = Op(
    "unslice",
    lambda x, axis, start, size, step: Type(with_dim(x.shape, axis, size), x.dtype),
    _unslice,
    [lambda g, y, x, axis, start, size, step: narrow(g, axis, start, x.dims[axis], step)],
    cuts_across,
    onnx=_onnx_unslice,
    samples=[Sample(Draw((5, 2)), axis=1, start=1, size=6, step=2)],
)
CONCAT = Op(
    "concat",
    _joined,
    lambda xp, *parts, axis: xp.concatenate(parts, axis),
    cuts=cuts_across,
    linear=Linear.JOINTLY,
    pullback=_shares,
    onnx=lambda graph, y, *parts, axis: graph("Concat", *parts, axis=axis),
    samples=[
        Sample(Draw((5, 3)), Draw((2, 3)), axis=0),
        Sample(Draw((5, 3)), Draw((5, 1)), Draw((5, 2)), axis=1),
    ],
    tensor_attrs=["axis"],
)
# What a concat is recorded as if its axis is a tensor. It has none of the other's cuts.
CONCAT_ALONG = Op(
    "concat_along",
    _joined_along,
    lambda xp, *inputs, axis, shape: xp.concatenate(inputs[:-1], inputs[-1].item()),
    _share_along,
    waits=True,
    samples=[
        Sample(Draw((5, 3)), Draw((5, 2)), Draw((1,), 1, 2, int), axis=from_input(2), shape=(5, 5))
    ],
    tensor_attrs=["axis"],
)


def narrow(x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    return apply(SLICE, x, axis=axis, start=start, length=length, step=step)


def slice_axis(x: Tensor, axis: int, window: slice) -> Tensor:
    """Python's slicing, also of an axis whose size is a symbol."""
    size = x.dims[axis]
    step = 1 if window.step is None else operator.index(window.step)
    if step == 0:
        raise ValueError("A slice's step must not be 0.")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def bound(index: int | None, default: Dim) -> Dim:
        if index is None:
            return default
        index = as_index(index)
        return derive("max", size + index, lowest) if index < 0 else derive("min", index, highest)

    start = bound(window.start, lowest if step > 0 else highest)
    stop = bound(window.stop, highest if step > 0 else lowest)
    distance = stop - start if step > 0 else start - stop
    return narrow(x, axis, start, derive("max", (distance + (abs(step) - 1)) // abs(step), 0), step)


def select(x: Tensor, axis: int, index: int) -> Tensor:
    """One position of an axis, which is dropped."""
    check_position(x, axis, index)
    picked = narrow(x, axis, x.dims[axis] + index if index < 0 else index, 1)
    return reshape_exactly(picked, x.dims[:axis] + x.dims[axis + 1 :])


def check_position(x: Tensor, axis: int, index: int) -> None:
    if isinstance(size := x.dims[axis], int) and not -size <= index < size:
        raise IndexError(f"Index {index} is outside axis {axis} of shape {x.shape}.")


def concat(x: Sequence[TensorLike], axis: int | Tensor = 0) -> Tensor:
    """A list of tensors joined along `axis`. Their other sizes must be equal.

    Example:
        >>> dpt.concat([dpt.ones([2, 3]), dpt.ones([2, 1])], axis=1).shape
        [2, 4]
    """
    if not len(x):
        raise ValueError("concat needs at least one tensor.")
    parts = promote(*x)
    if isinstance(axis, Tensor):
        number = one_integer(axis, "concat: axis")
        if not can_read():
            shape = _find_joined_shape(parts, axis, number)
            return apply(CONCAT_ALONG, *parts, axis, axis=from_input(len(parts)), shape=shape)
        axis = int(number)
    elif isinstance(axis, np.ndarray):  # as a step's argument is, with its decorator taken off
        axis = axis.item()
    return apply(CONCAT, *parts, axis=one_axis(axis, parts[0].ndim))


def _find_joined_shape(parts: Sequence[Tensor], axis: Tensor, number: Tensor) -> Shape:
    """`number` is the one element of `axis`."""
    rank, shapes = parts[0].ndim, ", ".join(str(part.shape) for part in parts)
    if not rank or any(part.ndim != rank for part in parts):
        raise ValueError(f"concat: shapes {shapes} must have the same number of axes, and not 0.")
    outside = (number < -rank) | (number >= rank)
    sizes, misfit = [], outside & False
    for own, dims in enumerate(zip(*(part.dims for part in parts), strict=True)):
        is_joined = (number == own) | (number == own - rank)
        sizes.append(where(is_joined, size_of(sum(dims)), size_of(dims[0])))
        for dim in dict.fromkeys(dim for dim in dims if dim != dims[0]):
            misfit |= ~is_joined & ~outside & (size_of(dim) != size_of(dims[0]))
    faults = [
        (outside, f"Axis {{}} is out of range for a tensor with {rank} dimensions."),
        (misfit, f"concat: shapes {shapes} may differ only on axis {{}}"),
    ]
    rules = [(reshape_exactly(bad, axis.dims), axis, message) for bad, message in faults]
    return find_sizes(sizes, rules, parts[0].dtype)


def stack(x: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """A list of tensors of one shape, joined along a new axis at the position `axis`.

    Example:
        >>> dpt.stack([dpt.ones([5, 3]), dpt.ones([5, 3])], axis=1).shape
        [5, 2, 3]
    """
    shapes = [part.dims if isinstance(part, Tensor) else np.shape(part) for part in x]
    if not shapes or not all(same_shape(shape, shapes[0]) for shape in shapes):
        raise ValueError(f"stack needs tensors of one shape, but got {[list(s) for s in shapes]}.")
    return concat([unsqueeze(part, axis) for part in x], axis)


@method()
@view()
def split(x: TensorLike, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """A list of consecutive parts of `x` along `axis`.

    `num_or_sections` is the number of equal parts, or a list of their sizes, of which one may be
    -1. In PyTorch one number is a size.

    Example:
        >>> [part.shape for part in dpt.split(dpt.ones([2, 6]), [1, -1], axis=1)]
        [[2, 1], [2, 5]]
    """
    x = as_tensor(x)
    axis = one_axis(axis, x.ndim)
    size = x.dims[axis]
    if isinstance(num_or_sections, Sequence) or np.ndim(num_or_sections):
        sections = as_dims(num_or_sections)
        rest = size - sum(length for length in sections if length != -1)
        lengths = [rest if length == -1 else length for length in sections]
    else:
        lengths = [size // num_or_sections] * num_or_sections if num_or_sections > 0 else [-1]
    total = sum(lengths)
    if not may_equal(total, size) or any(isinstance(n, int) and n < 0 for n in lengths):
        raise ValueError(f"split: axis {axis} of shape {x.shape} cannot give {num_or_sections}.")
    x = reshape_exactly(x, with_dim(x.dims, axis, total))  # repeats that check for a symbol
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


@method()
@view()
def chunk(x: TensorLike, chunks: int, axis: int = 0) -> list[Tensor]:
    """A list of `chunks` equal parts of `x` along `axis`, whose size they must divide."""
    return split(x, chunks, axis)


@method()
@view()
def unbind(input: TensorLike, axis: int = 0) -> list[Tensor]:
    """A list of the entries along `axis`, each without that axis."""
    x = as_tensor(input)
    axis = one_axis(axis, x.ndim)
    if not isinstance(x.dims[axis], int):
        raise ValueError(f"unbind: the size of axis {axis} is not known until the program runs.")
    return [select(x, axis, index) for index in range(x.shape[axis])]
