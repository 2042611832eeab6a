"""Arithmetic on a gradient that leaves a sparse one sparse."""

from collections.abc import Callable

from dpt.ir.roles import Role
from dpt.ops.casting import settle, widened
from dpt.ops.embedding import RowGradient
from dpt.tensor.dispatch import mark
from dpt.tensor.tensor import Tensor


class _MergedRows(RowGradient):
    """Its one term has distinct ids, and rows that are summed over all workers."""

    def __init__(self, ids: Tensor, rows: Tensor, table: Tensor) -> None:
        super().__init__([(ids, rows)], table)
        self._dtype = rows.dtype

    def merged(self) -> tuple[Tensor, Tensor]:
        return self._terms[0]


def split(gradient: Tensor) -> tuple[Tensor | None, Tensor]:
    """The distinct ids and their rows; for a dense gradient, None and the gradient."""
    if isinstance(gradient, RowGradient) and gradient.is_sparse:
        return gradient.merged()
    return None, gradient


def mapped(function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
    """`function` must take zeros to zeros, as it is not shown the rows that are left out."""
    ids, rows = split(gradient)
    return function(rows) if ids is None else _MergedRows(ids, function(rows), gradient)


def settled(gradient: Tensor) -> Tensor:
    """Merged, summed over the workers, and in at least single precision."""
    return mapped(lambda rows: settle(mark(widened(rows), Role.GRADIENT)), gradient)
