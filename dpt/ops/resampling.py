"""Weighted sums of a few entries along one axis, which is all that interpolation takes.

Two tables of shape [results, taps] give each tap's entry and weight. With an axis of samples in
front, they resample axis 1 of each sample in its own way. A tap outside the axis reads zero. As
with convolution, there are three bilinear ops, and the gradients of each are the other two.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, may_equal, same_shape, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import Cut, Draw, DType, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ops.summation import total_type, tree_sum
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply

# Elements taken at a time: a processor's should stay in its cache, and a GPU wants few calls.
_CHUNK_ON_HOST, _CHUNK_ON_DEVICE = 2**16, 2**25
_MOST_UNROLLED = 8


def _check(x: Typed, index: Typed, other: Typed, axis: int) -> None:
    """`x` is on either side of the op, and `other` is its second float operand."""
    if not (type(axis) is int and 0 <= axis < len(x.shape)):
        raise ValueError(f"{describe(x)} has no axis {axis}")
    by_sample = len(index.shape) == 3 and axis == 1 and may_equal(index.shape[0], x.shape[0])
    if index.dtype != dtypes.int64 or not (by_sample or len(index.shape) == 2):
        raise ValueError(f"{describe(index)} is no table of taps for {describe(x)}")
    if not is_float(x.dtype) or other.dtype != x.dtype:
        raise ValueError(f"{describe(x)} and {describe(other)} must be floats of one type")


def _resampled(x: Typed, index: Typed, weights: Typed, axis: int) -> Type:
    _check(x, index, weights, axis)
    if not same_shape(index.shape, weights.shape):
        raise ValueError(f"{describe(weights)} cannot weigh the taps of {describe(index)}")
    return Type(with_dim(x.shape, axis, index.shape[-2]), x.dtype)


def _check_results(y: Typed, expected: Type) -> None:
    if not same_shape(y.shape, expected.shape):
        raise ValueError(f"the taps give {describe(expected)}, not {describe(y)}")


def _entries(y: Typed, index: Typed, weights: Typed, axis: int, size: Dim) -> Type:
    _check_results(y, _resampled(y, index, weights, axis))
    return Type(with_dim(y.shape, axis, size), y.dtype)


def _weights(x: Typed, index: Typed, y: Typed, axis: int) -> Type:
    _check(x, index, y, axis)
    _check_results(y, Type(with_dim(x.shape, axis, index.shape[-2]), x.dtype))
    return Type(index.shape, x.dtype)


# The kernels see an array as slabs: [what comes before the axis, the axis, what comes after].
# They give each slab one more row, of zeros, for the taps that are outside.


def as_slabs(x: Any, axis: int) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _chunks(xp: Any, x: Any, y: Any) -> Iterator[slice]:
    slab = max(x.shape[1], y.shape[1]) * x.shape[2]
    step = max((_CHUNK_ON_HOST if xp is np else _CHUNK_ON_DEVICE) // max(slab, 1), 1)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _taps(table: Any, chunk: slice) -> Iterator[Any]:
    """Each tap's column of the table: [1 or the chunk's slabs, results]."""
    part = table[chunk] if table.ndim == 3 else table[None]
    return (part[..., tap] for tap in range(table.shape[-1]))


def _bounded(xp: Any, index: Any, size: int) -> Any:
    return xp.where((index < 0) | (index > size), size, index)


def _rows(xp: Any, x: Any, index: Any, chunk: slice) -> Iterator[Any]:
    """For each tap, the rows that it reads, numbered through the chunk."""
    count, size = x[chunk].shape[:2]
    firsts = xp.arange(count)[:, None] * (size + 1)
    return (firsts + rows for rows in _taps(index, chunk))


def _tapped(xp: Any, x: Any, index: Any, chunk: slice) -> Iterator[Any]:
    """For each tap, what it reads."""
    count, size, width = x[chunk].shape
    padded = xp.concatenate([x[chunk], xp.zeros((count, 1, width), x.dtype)], 1)
    if index.ndim == 2:
        return (padded.take(rows[0], 1) for rows in _taps(index, chunk))
    table = padded.reshape(count * (size + 1), width)
    return (table.take(rows, 0) for rows in _rows(xp, x, index, chunk))


def _resample(xp: Any, x: Any, index: Any, weights: Any, axis: int) -> Any:
    order = list(range(x.ndim))
    if index.ndim == 2:  # as it lies in memory, which after a convolution is channels-last
        order.sort(key=lambda own: -abs(x.strides[own]))
    x, axis = x.transpose(order), order.index(axis)
    index, shape = _bounded(xp, index, x.shape[axis]), with_dim(x.shape, axis, index.shape[-2])
    result = xp.zeros(shape, total_type(x.dtype, index.shape[-1]))
    x, y = as_slabs(x, axis), as_slabs(result, axis)
    for chunk in _chunks(xp, x, y):
        totals = y[chunk]
        for terms, weight in zip(_tapped(xp, x, index, chunk), _taps(weights, chunk), strict=True):
            terms *= weight[..., None]
            totals += terms
    return result.astype(x.dtype, copy=False).transpose([*map(order.index, range(len(order)))])


def _inverted(index: Any, weights: Any, size: int) -> tuple[Any, Any]:
    """The tables that have, for each entry, the results that read it."""
    results, taps = np.nonzero(index < size)
    order = np.argsort(index[results, taps], kind="stable")
    results, taps = results[order], taps[order]
    entries = index[results, taps]
    turns = np.arange(len(entries)) - np.searchsorted(entries, entries)
    shape = size, turns.max(initial=0) + 1
    readers, factors = np.full(shape, -1), np.zeros(shape, weights.dtype)
    readers[entries, turns], factors[entries, turns] = results, weights[results, taps]
    return readers, factors


def _to_entries(xp: Any, y: Any, index: Any, weights: Any, axis: int, size: int) -> Any:
    index = _bounded(xp, index, size)
    if index.ndim == 3:
        return _scatter(xp, y, index, weights, axis, size)
    if xp is np:  # gathering is several times as fast as scattering
        return _resample(np, y, *_inverted(index, weights, size), axis)
    # A GPU adds rows in turn, so they should be few and long.
    return _scatter(xp, y.swapaxes(0, axis), index, weights, 0, size).swapaxes(0, axis)


def _scatter(xp: Any, y: Any, index: Any, weights: Any, axis: int, size: int) -> Any:
    result = xp.empty(with_dim(y.shape, axis, size), y.dtype)
    x, y = as_slabs(result, axis), as_slabs(y, axis)
    width, dtype = x.shape[2], total_type(y.dtype, y.shape[1])
    for chunk in _chunks(xp, x, y):
        count = len(x[chunk])
        totals = xp.zeros((count * (size + 1), width), dtype)
        for rows, weight in zip(_rows(xp, x, index, chunk), _taps(weights, chunk), strict=True):
            terms = (y[chunk] * weight[..., None]).astype(dtype, copy=False)
            if xp is np:  # whose `at` is fast only on vectors
                places = rows[..., None] * width + np.arange(width)
                np.add.at(totals.ravel(), places.ravel(), terms.ravel())
            else:
                xp.add.at(totals, rows, terms)
        x[chunk] = totals.reshape(count, size + 1, width)[:, :size]
    return result


def _to_weights(xp: Any, x: Any, index: Any, y: Any, axis: int) -> Any:
    x, y, index = as_slabs(x, axis), as_slabs(y, axis), _bounded(xp, index, x.shape[axis])
    products = xp.empty((len(x), *index.shape[-2:]), x.dtype)
    for chunk in _chunks(xp, x, y):
        for tap, terms in enumerate(_tapped(xp, x, index, chunk)):
            products[chunk, :, tap : tap + 1] = tree_sum(xp, terms * y[chunk], (2,))
    return products if index.ndim == 3 else tree_sum(xp, products, (0,))[0]


def _cuts(result: Typed, x: Typed, index: Typed, _: Typed, axis: int, **size: Dim) -> list[Cut]:
    if len(index.shape) == 3:
        return [Cut((0, 0, 0), 0)]
    return [Cut((other, None, None), other) for other in range(len(x.shape)) if other != axis]


def _weight_cuts(weights: Typed, x: Typed, index: Typed, y: Typed, axis: int) -> list[Cut]:
    if len(index.shape) == 3:
        return [Cut((0, 0, 0), 0)]
    return [Cut((other, None, other), PARTIAL) for other in range(len(x.shape)) if other != axis]


def _onnx_resample(graph: Any, y: Typed, x: Typed, index: Typed, weights: Typed, axis: int) -> Any:
    """A tap at a time if they are few, so that nothing is larger than the result."""
    rank, taps, size = len(x.shape), index.shape[-1], graph.size(x.shape[axis])
    padded = graph("Pad", x, graph.sizes([0] * rank + [int(a == axis) for a in range(rank)]))
    places = graph("Where", graph("Less", index, np.int64(0)), size, graph("Min", index, size))

    def weighted(places: Any, weights: Any) -> Any:
        if len(index.shape) == 2:
            terms = graph("Gather", padded, places, axis=axis)
        else:
            column = graph("Unsqueeze", places, graph.sizes([-1]))
            terms = graph("GatherND", padded, column, batch_dims=1)
        if after := range(axis + 1 - rank, 0):
            weights = graph("Unsqueeze", weights, graph.sizes(after))
        return graph("Mul", terms, weights)

    def summed(terms: Any, dtype: DType) -> Any:
        return graph("ReduceSum", terms, graph.sizes([axis + 1]), keepdims=0)

    if not (isinstance(taps, int) and 0 < taps <= _MOST_UNROLLED):
        return graph.summed(weighted(places, weights), y.dtype, taps, summed)
    total = None
    for tap in range(taps):
        term = weighted(*(graph("Gather", t, np.int64(tap), axis=-1) for t in (places, weights)))
        total = graph("Add", total, term) if total else term
    return total


def _samples(first: str, last: str, **attrs: int) -> list[Sample]:
    """With shared tables, and with a table for each sample. Some taps are outside."""
    samples = []
    for table in [(4, 2), (5, 4, 2)]:
        draws = {"x": Draw((5, 3, 2)), "y": Draw((5, 4, 2)), "weights": Draw(table, -0.5, 0.5)}
        samples.append(Sample(draws[first], Draw(table, -1, 4, int), draws[last], axis=1, **attrs))
    return samples


RESAMPLE: Op = Op(
    "resample",
    _resampled,
    _resample,
    [
        lambda g, y, x, index, w, axis: apply(
            TO_ENTRIES, g, index, w, axis=axis, size=x.dims[axis]
        ),
        None,
        lambda g, y, x, index, w, axis: apply(TO_WEIGHTS, x, index, g, axis=axis),
    ],
    _cuts,
    onnx=_onnx_resample,
    samples=_samples("x", "weights"),
)
TO_ENTRIES: Op = Op(
    "resample_to_entries",
    _entries,
    _to_entries,
    [
        lambda g, x, y, index, w, axis, size: apply(RESAMPLE, g, index, w, axis=axis),
        None,
        lambda g, x, y, index, w, axis, size: apply(TO_WEIGHTS, g, index, y, axis=axis),
    ],
    _cuts,
    samples=_samples("y", "weights", size=3),
)
TO_WEIGHTS: Op = Op(
    "resample_to_weights",
    _weights,
    _to_weights,
    [
        lambda g, w, x, index, y, axis: apply(
            TO_ENTRIES, y, index, g, axis=axis, size=x.dims[axis]
        ),
        None,
        lambda g, w, x, index, y, axis: apply(RESAMPLE, x, index, g, axis=axis),
    ],
    _weight_cuts,
    samples=_samples("x", "y"),
)
RESAMPLINGS = (RESAMPLE, TO_ENTRIES, TO_WEIGHTS)
