"""Functions that pass over NaN."""

import math

from numpy.typing import DTypeLike

from dpt.ir.kinds import is_float
from dpt.ops.axes import Axes
from dpt.ops.casting import as_float, clone, convert, promote, widened
from dpt.ops.limits import finfo
from dpt.ops.logic import isnan, masked_fill, where
from dpt.ops.reductions import sum
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def nan_to_num(
    x: TensorLike, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x` with numbers in place of NaN and the infinities.

    Args:
        x: Any tensor.
        nan: What replaces NaN.
        posinf: What replaces infinity; by default the type's largest number.
        neginf: What replaces minus infinity; by default the type's lowest.
    """
    x = as_tensor(x)
    if not is_float(x.dtype):
        return clone(x)
    limits = finfo(x.dtype)
    result = masked_fill(x, isnan(x), nan)
    result = masked_fill(result, x == math.inf, limits.max if posinf is None else posinf)
    return masked_fill(result, x == -math.inf, limits.min if neginf is None else neginf)


@method()
def nansum(
    x: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, keepdim: bool = False
) -> Tensor:
    """The `sum` of the elements that are not NaN."""
    return sum(masked_fill(x, isnan(x), 0), axis, dtype, keepdim)


@method()
def nanmean(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The `mean` of the elements that are not NaN. That of none is NaN."""
    x = as_float(x)
    count = sum(~isnan(x), axis, keepdim=keepdim)
    return convert(nansum(widened(x), axis, keepdim=keepdim) / count, x.dtype)


@method()
def fmax(x: TensorLike, y: TensorLike) -> Tensor:
    """The larger of each pair of elements, or the one that is not NaN."""
    x, y = promote(x, y)
    return where((x >= y) | isnan(y), x, y)


@method()
def fmin(x: TensorLike, y: TensorLike) -> Tensor:
    """The smaller of each pair of elements, or the one that is not NaN."""
    x, y = promote(x, y)
    return where((x <= y) | isnan(y), x, y)
