"""Shapes that depend on the elements of tensors, and so are found anew at each run."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Shape, Symbol
from dpt.ir.op import Draw, DType, Op, Sample, Type, Typed
from dpt.ops import reductions
from dpt.ops.casting import convert, settle
from dpt.ops.checks import forbid
from dpt.ops.logic import logical_or, where
from dpt.ops.shapes import reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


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
    onnx=_onnx_measure,
    samples=[Sample(Draw((), 3, 4, int), Draw((), 2, 3, int), dims=(3, 2))],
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
