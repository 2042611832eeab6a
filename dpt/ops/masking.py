"""Keeping the entries that a mask selects. How many there are is found anew at each run."""

from dpt.ir.dims import broadcast_shapes, product, same_shape
from dpt.ops.casting import convert
from dpt.ops.checks import forbid
from dpt.ops.creation import positions, size_of
from dpt.ops.found_sizes import count_of
from dpt.ops.indexing import stretched
from dpt.ops.rearranging import moveaxis
from dpt.ops.sequences import REPEAT
from dpt.ops.shapes import flatten, reshape_exactly, unsqueeze
from dpt.ops.slicing import concat
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def _selected(x: Tensor, mask: Tensor) -> Tensor:
    """`x[mask]`. It is a ragged batch in which each row of `x` has one token or none."""
    rows = reshape_exactly(x, (product(x.dims[: mask.ndim]), *x.dims[mask.ndim :]))
    return _repeated_rows(rows, convert(flatten(mask), dtypes.int64))


@method()
def _repeated(x: Tensor, repeats: Tensor, axis: int) -> Tensor:
    """Each entry along the axis as often as its own number says."""
    if repeats.dtype.kind not in "iu":
        raise TypeError(f"repeat_interleave: repeats must be integers, not {repeats.dtype}.")
    if repeats.dims not in ((), (1,)) and not same_shape(repeats.dims, x.dims[axis : axis + 1]):
        raise ValueError(
            f"repeat_interleave: repeats of shape {repeats.shape} do not fit axis {axis} of "
            f"{x.shape}."
        )
    counts = stretched(convert(repeats, dtypes.int64), x.dims[axis : axis + 1])
    forbid(counts < 0, counts, "repeat_interleave: a repeat is negative: {}.", x.dtype)
    return moveaxis(_repeated_rows(moveaxis(x, axis, 0), counts.clip(0)), 0, axis)


def _repeated_rows(rows: Tensor, counts: Tensor) -> Tensor:
    return apply(REPEAT, rows, counts, shape=(count_of(counts), *rows.dims[1:]))


@method()
def masked_select(x: TensorLike, mask: TensorLike) -> Tensor:
    """The elements of `x` where a boolean mask holds, as a vector. The two broadcast.

    Example:
        >>> x = dpt.to_tensor([[1, -2], [-3, 4]])
        >>> dpt.masked_select(x, x > 0).tolist()
        [1, 4]
    """
    x, mask = as_tensor(x), as_tensor(mask)
    if mask.dtype != dtypes.bool_:
        raise TypeError(f"masked_select: the mask must hold booleans, not {mask.dtype}.")
    dims = broadcast_shapes(x.dims, mask.dims)
    return _selected(stretched(x, dims), stretched(mask, dims))


@method()
def nonzero(x: TensorLike, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the elements that are not 0, in row-major order.

    Args:
        x: A tensor of at least one axis.
        as_tuple: Whether to give a column `[n, 1]` for each axis, and not one `[n, x.ndim]`.

    Example:
        >>> dpt.nonzero(dpt.to_tensor([[0, 5], [7, 0]])).tolist()
        [[0, 1], [1, 0]]
    """
    x = as_tensor(x)
    if not x.ndim:
        raise ValueError("nonzero takes a tensor of at least one axis.")
    mask = flatten(convert(x, dtypes.bool_))
    place, columns = unsqueeze(_selected(positions(mask.dims[0]), mask), 1), []
    for dim in reversed(x.dims[1:]):
        columns.append(place % size_of(dim))
        place //= size_of(dim)
    columns = [place, *reversed(columns)]
    return tuple(columns) if as_tuple else concat(columns, 1)
