"""Shapes that depend on the elements of tensors, and so are found anew at each run."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import COUNTED, Dim, Shape, Symbol
from dpt.ir.op import Draw, DType, Op, Sample, Type, Typed
from dpt.ir.program import Operation, Value
from dpt.ir.structural import CONSTANT
from dpt.ops import reductions
from dpt.ops.casting import convert, settle
from dpt.ops.checks import forbid
from dpt.ops.logic import logical_or, where
from dpt.ops.shapes import reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, apply_all
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor

_DEEPEST_COMPARISON = 10


def _measured(*sizes: Typed, dims: Shape) -> Type:
    if len(sizes) != len(dims) or any(x.shape or x.dtype != dtypes.int64 for x in sizes):
        raise ValueError(f"each of {list(dims)} needs one int64 number")
    return Type((0, *dims), dtypes.bool_)


def _onnx_measure(graph: Any, y: Typed, *sizes: Typed, dims: Shape) -> Any:
    vectors = [graph.reshape(graph("Max", size, graph.size(0)), (1,)) for size in sizes]
    return graph("Expand", np.array(False), graph("Concat", graph.sizes([0]), *vectors, axis=0))


# Its result has no elements. It is there for its shape, from which a run learns the symbols.
# A negative size counts as 0, and means that a check is about to fail.
MEASURE = Op(
    "measure",
    _measured,
    lambda xp, *sizes, dims: xp.zeros((0, *(max(int(size), 0) for size in sizes)), bool),
    waits=True,
    measures=True,
    onnx=_onnx_measure,
    samples=[Sample(Draw((), 3, 4, int), Draw((), 2, 3, int), dims=(3, 2))],
)


def _counted(counts: Typed, dims: Shape) -> list[Type]:
    if len(counts.shape) != 1 or counts.dtype != dtypes.int64 or not dims:
        raise ValueError("it takes a vector of int64 counts")
    return [Type((0, dim), dtypes.bool_) for dim in dims]


def _count(xp: Any, counts: Any, dims: Shape) -> list[Any]:
    sizes = [int(counts.sum()), *counts[: len(dims) - 1].tolist()]
    return [xp.zeros((0, max(size, 0)), bool) for size in sizes]


def _onnx_count(graph: Any, ys: Sequence[Typed], counts: Typed, dims: Shape) -> list[Any]:
    total = graph("ReduceSum", counts)
    return [graph("Expand", np.array(False), graph("Concat", graph.sizes([0]), total, axis=0))]


# Like a measure, of the total of some counts. Given a count for each shard, it also binds those.
COUNT = Op(
    "count",
    _counted,
    _count,
    several=True,
    waits=True,
    measures=True,
    onnx=_onnx_count,
    samples=[Sample(Draw((5,), 2, 3, int), dims=(10,))],
)


def count_of(counts: Tensor) -> Dim:
    """The total of a vector of counts, as a size.

    Equal counts get one symbol, so the rows of `x[y > 0]` and `z[y > 0]` lie alike on the workers.
    """
    if (recorder := mode.recorder) is None or recorder.can_read:
        return int(reductions.sum(counts))
    value, producers = recorder.value_of(counts), recorder.program.producers()
    for earlier in recorder.program.of(COUNT):
        if _are_equal(value, earlier.inputs[0], producers, _DEEPEST_COMPARISON):
            return earlier.attrs["dims"][0]
    size = Symbol(COUNTED + recorder.fresh_name("size"))
    apply_all(COUNT, counts, dims=(size,))
    return size


def _are_equal(x: Value, y: Value, producers: Mapping[Value, Operation], depth: int) -> bool:
    """Whether they are plainly computed in the same way."""
    if x is y or not depth or (x.shape, x.dtype) != (y.shape, y.dtype):
        return x is y
    a, b = producers.get(x), producers.get(y)
    if not (a and b and a.op is b.op):
        return False
    if a.op is CONSTANT:
        return a.attrs["value"].tobytes() == b.attrs["value"].tobytes()
    pairs = zip(a.inputs, b.inputs, strict=True)
    return (
        bool(a.op.elementwise or a.op.view or a.op.folds)
        and a.attrs == b.attrs
        and all(_are_equal(*pair, producers, depth - 1) for pair in pairs)
    )


def integers(x: Tensor, what: str) -> Tensor:
    """As int64, and whole on every worker."""
    if x.dtype.kind not in "iu":
        raise TypeError(f"{what} must hold integers, not {x.dtype}. Convert it with astype.")
    return settle(convert(x, dtypes.int64))


def one_integer(x: Tensor, what: str) -> Tensor:
    if any(isinstance(dim, int) and dim != 1 for dim in x.dims):
        raise ValueError(f"{what} must be one number, but has shape {x.shape}.")
    return reshape_exactly(integers(x, what), ())


def find_sizes(
    sizes: Sequence[Tensor], rules: Sequence[tuple[Tensor, Tensor, str]], model_dtype: DType
) -> Shape:
    """A symbol for each size. `rules` has the first arguments of `forbid` for what they came from.

    Ops may use a size and nothing else of what gave it. The checks are therefore made to need the
    measurement, since a check is never pruned and runs as early as it can.
    """
    assert mode.recorder is not None
    stem = mode.recorder.fresh_name("size")
    dims = tuple(Symbol(f"{stem}.{position}") for position in range(len(sizes)))
    is_void = functools.reduce(logical_or, [reductions.any(bad) for bad, _, _ in rules])
    never = reductions.any(apply(MEASURE, *(where(is_void, -1, n) for n in sizes), dims=dims))
    for bad, values, message in rules:
        forbid(bad | never, values, message, model_dtype)
    return dims
