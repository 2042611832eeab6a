"""Reads the lengths of the samples in a padded batch."""

from dpt.ir.dims import Dim, same_shape
from dpt.ir.op import DType
from dpt.ops.casting import coerce
from dpt.ops.checks import forbid
from dpt.ops.creation import size_of
from dpt.ops.logic import where
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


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
