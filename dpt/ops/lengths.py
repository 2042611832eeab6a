"""Reads the lengths of the samples in a padded batch."""

from numpy.typing import DTypeLike

from dpt.ir.dims import Dim, same_shape
from dpt.ir.op import DType
from dpt.ops.axes import as_shape
from dpt.ops.casting import coerce
from dpt.ops.checks import forbid
from dpt.ops.creation import positions, size_of
from dpt.ops.found_sizes import count_of, one_integer
from dpt.ops.logic import where
from dpt.ops.reductions import largest_of
from dpt.ops.shapes import flatten, unsqueeze
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


def sequence_mask(
    x: TensorLike, maxlen: Dim | Tensor | None = None, dtype: DTypeLike = "int64"
) -> Tensor:
    """1 at the places of a padded batch that hold a token, and 0 at its padding.

    Args:
        x: The lengths, of any shape. The result has one more axis, of size `maxlen`.
        maxlen: The padded length, which may be a tensor. By default, the whole batch's longest.
        dtype: The result's type.

    Example:
        >>> F.sequence_mask(dpt.to_tensor([1, 3]), 4).tolist()
        [[1, 0, 0, 0], [1, 1, 1, 0]]
    """
    lengths = as_tensor(x)
    if maxlen is None:
        maxlen = largest_of(coerce(lengths, dtypes.int64), None)
    if isinstance(maxlen, Tensor):
        maxlen = count_of(flatten(one_integer(maxlen, "maxlen").clip(0)))
    return coerce(positions(as_shape([maxlen])[0]) < unsqueeze(lengths, -1), dtype)


def checked_lengths(
    lengths: TensorLike, name: str, rows: Dim, padded: Dim, model_dtype: DType
) -> Tensor:
    """As int64, and within `padded` even when the check fails, since it may be heard later."""
    x = as_tensor(lengths)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {x.dtype}.")
    if not same_shape(x.dims, (rows,)):
        raise ValueError(f"{name} needs one entry for each of {rows} samples, not shape {x.shape}.")
    x = coerce(x, dtypes.int64)
    bad = (x < 0) | (x > size_of(padded))
    limit = f" of {padded}" if isinstance(padded, int) else ""
    forbid(bad, x, f"{name} has {{}}, outside 0 to the padded length{limit}.", model_dtype)
    return where(bad, 0, x)
