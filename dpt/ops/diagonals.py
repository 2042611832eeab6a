"""Reading the diagonals of matrices, and making matrices from them."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.dims import derive
from dpt.ops.casting import convert
from dpt.ops.creation import positions, to_tensor
from dpt.ops.logic import masked_fill
from dpt.ops.rearranging import moveaxis
from dpt.ops.selection import TAKE_ALONG
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly, unsqueeze
from dpt.ops.slicing import UNSLICE, narrow
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method
from dpt.tensor.views import view


@method()
@view()
def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of each matrix, as the last axis.

    Args:
        x: A tensor of at least two axes.
        offset: 0 is the main diagonal, and 1 the next one up.
        axis1: The axis of the matrices' rows.
        axis2: That of their columns.
    """
    x, offset = moveaxis(x, [axis1, axis2], [-2, -1]), operator.index(offset)
    (*batch, rows, columns), top, left = x.dims, max(-offset, 0), max(offset, 0)
    length = derive("max", derive("min", rows - top, columns - left), 0)
    if rows == columns and not offset:
        length = rows
    if length != rows:
        x = narrow(x, x.ndim - 2, derive("min", top, rows), length)
    index = broadcast_to(positions(length, 1) + left, (*batch, length, 1))
    return reshape_exactly(apply(TAKE_ALONG, x, index, axis=x.ndim - 1), (*batch, length))


@method()
def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum along a diagonal of each matrix. The arguments are those of `diagonal`."""
    line = diagonal(x, offset, axis1, axis2)
    return line.sum(-1, line.dtype if line.dtype.kind in "iu" else None)


@method()
def diag(x: TensorLike, offset: int = 0, padding_value: float = 0) -> Tensor:
    """The square matrix that has a vector as its diagonal, or the diagonal of a matrix.

    Args:
        x: A vector or a matrix.
        offset: 0 is the main diagonal, and 1 the next one up.
        padding_value: For a vector, what the matrix holds elsewhere.

    Example:
        >>> dpt.diag(dpt.to_tensor([1, 2])).tolist()
        [[1, 0], [0, 2]]
    """
    x = as_tensor(x)
    if x.ndim > 2:
        raise ValueError(f"diag takes a vector or a matrix, not shape {x.shape}. Use diagonal.")
    return diagonal(x, offset) if x.ndim == 2 else _embedded(flatten(x), offset, padding_value)


@method()
def diagflat(x: TensorLike, offset: int = 0) -> Tensor:
    """The square matrix that has all elements of `x` on the diagonal `offset`."""
    return _embedded(flatten(x), offset, 0)


@method()
def diag_embed(input: TensorLike, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A square matrix for each vector along the last axis, with that vector as its diagonal.

    Args:
        input: A tensor of at least one axis.
        offset: 0 is the main diagonal, and 1 the next one up.
        dim1: The axis of the result that holds the matrices' rows.
        dim2: That of their columns.
    """
    x = as_tensor(input)
    return moveaxis(_embedded(x if x.ndim else flatten(x), offset, 0), [-2, -1], [dim1, dim2])


def _embedded(x: Tensor, offset: int, elsewhere: float) -> Tensor:
    size = x.dims[-1] + abs(offset := operator.index(offset))
    if offset:
        x = apply(UNSLICE, x, axis=x.ndim - 1, start=max(-offset, 0), size=size, step=1)
    is_off = positions(size) - positions(size, 1) != offset
    return convert(masked_fill(unsqueeze(x, -1), is_off, elsewhere), x.dtype)


def tril_indices(row: int, col: int, offset: int = 0, dtype: DTypeLike = "int64") -> Tensor:
    """The rows and columns, as `[2, n]`, of what `tril` keeps of a `[row, col]` matrix."""
    return to_tensor(np.stack(np.tril_indices(row, offset, col)), dtype)


def triu_indices(
    row: int, col: int | None = None, offset: int = 0, dtype: DTypeLike = "int64"
) -> Tensor:
    """The rows and columns, as `[2, n]`, of what `triu` keeps of a `[row, col]` matrix."""
    return to_tensor(np.stack(np.triu_indices(row, offset, col)), dtype)
