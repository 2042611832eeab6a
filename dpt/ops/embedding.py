"""Looking rows up in a table, and gradients that consist of just the rows that were used."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from dpt.ir.dims import Symbol
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed
from dpt.ops.arithmetic import add
from dpt.ops.casting import convert, detach
from dpt.ops.checks import forbid
from dpt.ops.indexing import SCATTER_ADD, TAKE
from dpt.ops.logic import where
from dpt.ops.shapes import flatten, unsqueeze
from dpt.ops.slicing import concat
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Node, Strength, Tensor, TensorLike


def _distinct(xp: Any, ids: Any, count: object) -> Any:
    ordered = xp.sort(ids, None)
    return xp.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _put_rows(xp: Any, table: Any, ids: Any, rows: Any) -> Any:
    table[ids] = rows
    return table


def _column_cuts(result: Typed, table: Typed, ids: Typed, rows: Typed) -> Iterator[Cut]:
    for axis in range(1, len(table.shape)):
        yield Cut((axis, None, axis), axis)


_SAME_IDS = Draw((5,), 2, 3, int)
DISTINCT = Op(
    "distinct",
    lambda ids, count: Type((count,), ids.dtype),
    _distinct,
    waits=True,
    samples=[Sample(_SAME_IDS, count=1)],
)
RANK = Op(
    "rank",
    lambda ids, distinct: Type(ids.shape, dtypes.int64),
    lambda xp, ids, distinct: xp.searchsorted(distinct, ids),
    samples=[Sample(_SAME_IDS, Draw((1,), 2, 3, int))],
)
PUT_ROWS = Op(
    "put_rows",
    lambda table, ids, rows: Type(table.shape, table.dtype),
    _put_rows,
    cuts=_column_cuts,
    updates=True,
    samples=[Sample(Draw((4, 3)), Draw((1,), 0, 4, int), Draw((1, 3)))],
)
# Never run: a take's Node is given this op so that its gradient comes out as rows.
_SPARSE_TAKE = Op(
    "sparse_take", gradients=[lambda g, y, table, ids: RowGradient([(ids, g)], table)]
)


class RowGradient(Tensor):
    """A table's gradient as (ids, rows) terms. It becomes dense only if it is used as a tensor."""

    def __init__(self, terms: list[tuple[Tensor, Tensor]], table: Tensor | RowGradient) -> None:
        self._terms, self._strength = terms, Strength.TENSOR
        self._dims, self._dtype = table.dims, table.dtype
        self._recorder = mode.recorder

    dims = property(lambda self: self._dims)
    dtype = property(lambda self: self._dtype)

    @functools.cached_property
    def _data(self) -> Any:  # type: ignore[override]
        with mode.using(recorder=self._recorder, grad_enabled=False):
            parts = [apply(SCATTER_ADD, rows, ids, rows=self._dims[0]) for ids, rows in self._terms]
            return functools.reduce(add, parts)._data

    @property
    def is_sparse(self) -> bool:
        """False once it has been given other elements, as by `grad.scale_`."""
        return not self._was_overwritten and self._recorder is mode.recorder

    def __add__(self, other: TensorLike) -> Tensor:
        if isinstance(other, RowGradient) and self.is_sparse and other.is_sparse:
            return RowGradient(self._terms + other._terms, self)
        return add(self, other)

    def merged(self) -> tuple[Tensor, Tensor]:
        """The distinct ids in rising order, and for each the sum of its rows."""
        ids, rows = self._terms[0]
        if len(self._terms) > 1:
            ids = concat([flatten(ids) for ids, _ in self._terms])
            rows = concat([flatten(unsqueeze(x, 0), 0, i.ndim) for i, x in self._terms])
        count = Symbol(mode.recorder.fresh_name("distinct") if mode.recorder else "distinct")
        distinct = apply(DISTINCT, ids, count=count)
        ranks = apply(RANK, ids, distinct)
        return detach(distinct), detach(apply(SCATTER_ADD, rows, ranks, rows=distinct.dims[0]))


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    """`ids` must be known to be rows of the table."""
    return apply(TAKE, table, ids)


def put_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """The table with those distinct rows replaced. A step that stores it writes only them."""
    return apply(PUT_ROWS, table, ids, convert(rows, table.dtype))


def embedding(
    x: TensorLike, weight: TensorLike, padding_idx: int | None = None, sparse: bool = False
) -> Tensor:
    """The row of `weight` for each id in `x`.

    Args:
        x: Integer ids from 0 to rows - 1, in any shape. The result has one more axis, of size
            width.
        weight: The table, [rows, width].
        padding_idx: An id that gives zeros, and whose row gets no gradient.
        sparse: Whether the gradient consists of the rows used, so that optimizers can update only
            those.

    Example:
        >>> F.embedding(dpt.to_tensor([1, 0]), dpt.eye(2)).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    ids, table = as_tensor(x), as_tensor(weight)
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"embedding: ids must be integers, not {ids.dtype}.")
    if table.ndim != 2 or table.shape[0] < 1:
        raise ValueError(f"embedding: the table must be [rows, width], not {table.shape}.")
    count, ids = table.shape[0], convert(ids, dtypes.int64)
    if padding_idx is not None and not -count <= padding_idx < count:
        raise ValueError(
            f"embedding: padding_idx {padding_idx} is outside a table of {count} rows."
        )
    bad = (ids < 0) | (ids >= count)
    message = (
        f"Id {{}} is outside the embedding table, whose {count} rows take ids from 0 to "
        f"{count - 1}. Map unknown words to an id of their own, or make the table larger."
    )
    forbid(bad, ids, message, table.dtype)
    vectors = take_rows(table, where(bad, 0, ids))
    if sparse and isinstance(vectors._origin, Node) and table.is_leaf:
        vectors._origin.op = _SPARSE_TAKE
    if padding_idx is None:
        return vectors
    return where(unsqueeze(ids, -1) == padding_idx % count, 0, vectors)
