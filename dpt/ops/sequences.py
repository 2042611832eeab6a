"""Ragged batches: all samples' tokens in one tensor, with a length for each sample."""

from collections.abc import Callable, Iterator
from typing import Any

from dpt.ir.dims import Dim, Shape, same_shape
from dpt.ir.op import Cut, Draw, Linear, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ops.casting import as_float, convert, detach, widened
from dpt.ops.creation import positions
from dpt.ops.functions import sqrt
from dpt.ops.indexing import onnx_scatter_add
from dpt.ops.logic import isnan, where
from dpt.ops.reductions import cumsum
from dpt.ops.shapes import reshape_exactly
from dpt.ops.summation import scatter_sum, total_type
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike


def _folding(name: str) -> Callable[..., Any]:
    def kernel(xp: Any, tokens: Any, lengths: Any) -> Any:
        pooled = xp.zeros((len(lengths), *tokens.shape[1:]), tokens.dtype)
        starts = (lengths.cumsum() - lengths)[lengths > 0]
        if len(starts) == len(tokens):  # as for the rows that a mask selected
            pooled[lengths > 0] = tokens
            return pooled
        if name == "add" and len(starts):
            tokens = tokens.astype(total_type(tokens.dtype, int(lengths.max())), copy=False)
        pooled[lengths > 0] = getattr(xp, name).reduceat(tokens, starts)
        return pooled

    return kernel


def _pooled(tokens: Typed, lengths: Typed) -> Type:
    if not tokens.shape or len(lengths.shape) != 1 or lengths.dtype.kind not in "iu":
        raise ValueError(f"{describe(lengths)} cannot be the lengths of {describe(tokens)}")
    return Type(lengths.shape + tokens.shape[1:], tokens.dtype)


def _repeated(x: Typed, lengths: Typed, shape: Shape) -> Type:
    if not same_shape(_pooled(Type(shape, x.dtype), lengths).shape, x.shape):
        raise ValueError(f"shape {list(x.shape)} cannot be repeated to {list(shape)}")
    return Type(shape, x.dtype)


def _for_each_token(x: Any, lengths: Any, tokens: int) -> Any:
    """The lengths decide what is allocated, and a model's file may have supplied them."""
    if (lengths > tokens).any() or lengths.sum() != tokens:
        raise ValueError(f"The samples' lengths do not add up to their {tokens} tokens.")
    return x.repeat(lengths, 0)


def _by_sample(result: Typed, x: Typed, lengths: Typed, **attrs: Any) -> Iterator[Cut]:
    yield Cut((0, 0), 0, by_sample=True)
    for axis in range(1, len(x.shape)):
        yield Cut((axis, None), axis)


def _unbag(xp: Any, pooled: Any, ids: Any, lengths: Any, rows: int) -> Any:
    return scatter_sum(xp, _for_each_token(pooled, lengths, len(ids)), ids, rows, ids.size)


def _repeat(x: Tensor, lengths: Tensor, like: Tensor) -> Tensor:
    shape: Shape = (like.dims[0], *x.dims[1:])
    return apply(REPEAT, x, lengths, shape=shape)


def _onnx_samples(graph: Any, lengths: Typed, tokens: Dim) -> Any:
    """Each token's sample, which is the number of samples that end at or before it."""
    ends = graph("CumSum", graph.cast(lengths, "int64"), graph.size(0))
    zeros, ones = graph.full((tokens + 1,), 0, "int64"), graph.full(lengths.shape, 1, "int64")
    marks = graph("ScatterElements", zeros, ends, ones, reduction="add")
    return graph.slice(graph("CumSum", marks, graph.size(0)), 0, 0, tokens)


def _onnx_pool(graph: Any, y: Typed, tokens: Typed, lengths: Typed) -> Any:
    count = tokens.shape[0]
    return onnx_scatter_add(graph, y, tokens, _onnx_samples(graph, lengths, count), count)


_LENGTHS, _IDS = Draw((3,), 2, 3, int), Draw((6,), 0, 4, int)
POOL = Op(
    "pool",
    _pooled,
    _folding("add"),
    [lambda g, y, tokens, lengths: _repeat(g, lengths, tokens)],
    _by_sample,
    Linear.IN_FIRST,
    waits=True,
    onnx=_onnx_pool,
    samples=[Sample(Draw((6, 2)), _LENGTHS)],
)
POOL_MAX = Op(
    "pool_max", _pooled, _folding("maximum"), cuts=_by_sample, waits=True, samples=POOL.samples
)
REPEAT: Op = Op(
    "repeat",
    _repeated,
    lambda xp, x, lengths, shape: _for_each_token(x, lengths, shape[0]),
    [lambda g, y, x, lengths, shape: apply(POOL, g, lengths)],
    _by_sample,
    waits=True,
    onnx=lambda graph, y, x, lengths, shape: graph(
        "Gather", x, _onnx_samples(graph, lengths, shape[0])
    ),
    samples=[Sample(Draw((3, 2)), _LENGTHS, shape=(6, 2))],
)
# The compiler makes these two from a take and a pool, and from their gradients.
BAG = Op(
    "bag",
    lambda table, ids, lengths: Type(lengths.shape + ids.shape[1:] + table.shape[1:], table.dtype),
    lambda xp, table, ids, lengths: _folding("add")(xp, table.take(ids, 0), lengths),
    cuts=lambda *operands: [Cut((None, 0, 0), 0, by_sample=True)],
    waits=True,
    samples=[Sample(Draw((4, 2)), _IDS, _LENGTHS)],
)
UNBAG = Op(
    "unbag",
    lambda x, ids, lengths, rows: Type((rows, *x.shape[len(ids.shape) :]), x.dtype),
    _unbag,
    cuts=lambda *operands, rows: [Cut((0, 0, 0), PARTIAL, by_sample=True)],
    waits=True,
    samples=[Sample(Draw((3, 2)), _IDS, _LENGTHS, rows=4)],
)

_POOL_TYPES = ("sum", "average", "sqrt", "max", "first", "last")


def lengths_of(x: Tensor, function: str) -> Tensor:
    if x._lengths is None:
        raise ValueError(
            f"{function} takes a ragged batch: a list of arrays, one for each sample, or an "
            "input declared with lod_level=1, or what was computed from one token by token."
        )
    return x._lengths


def sequence_pool(input: TensorLike, pool_type: str, *, pad_value: float = 0.0) -> Tensor:
    """One row for each sample of a ragged batch, made from the sample's tokens.

    Args:
        input: The tokens, [tokens, ...]. The result is [samples, ...].
        pool_type: "sum", "average", "sqrt" (the sum over the root of the length), "max", "first" or
            "last".
        pad_value: What a sample with no tokens gives.

    Example:
        >>> ids = dpt.to_tensor([np.array([0, 1, 1]), np.array([0])])
        >>> F.sequence_pool(F.embedding(ids, dpt.eye(2)), "sum").tolist()
        [[1.0, 2.0], [1.0, 0.0]]
    """
    given, kind = as_float(input), pool_type.lower()
    tokens = widened(given)
    if kind not in _POOL_TYPES:
        raise ValueError(f"pool_type must be one of {_POOL_TYPES}, not {pool_type!r}.")
    lengths = lengths_of(tokens, "sequence_pool")
    column = reshape_exactly(lengths, lengths.dims + (1,) * (tokens.ndim - 1))
    if kind in ("max", "first", "last"):
        tokens = where(_chosen(tokens, lengths, column, kind), tokens, 0)
    pooled = apply(POOL, tokens, lengths)
    if kind in ("average", "sqrt"):
        count = convert(column.clip(1), pooled.dtype)
        pooled = pooled / (count if kind == "average" else sqrt(count))
    pooled = convert(pooled, given.dtype)
    pooled._lengths = None
    return where(column == 0, pad_value, pooled) if pad_value else pooled


def _chosen(tokens: Tensor, lengths: Tensor, column: Tensor, kind: str) -> Tensor:
    """True for one token of each sample; among equal maxima, for the first."""
    place = positions(tokens.dims[0], tokens.ndim - 1)
    if kind != "max":
        ends = cumsum(column, 0)
        return place == _repeat(ends - (column if kind == "first" else 1), lengths, tokens)

    def largest(x: Tensor) -> Tensor:
        return _repeat(apply(POOL_MAX, x, lengths), lengths, tokens)

    values = detach(tokens)
    earliness = where((values == largest(values)) | isnan(values), -place, -(2**62))
    return earliness == largest(earliness)
