"""What kind of numbers a type holds, and how large they can be."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.kinds import is_float
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import TensorLike, method


class FloatInfo(NamedTuple):
    min: float
    max: float
    eps: float
    tiny: float
    smallest_normal: float
    resolution: float
    bits: int
    dtype: str


class IntegerInfo(NamedTuple):
    min: int
    max: int
    bits: int
    dtype: str


def finfo(dtype: DTypeLike) -> FloatInfo:
    """The limits of a float type, as Python numbers.

    Returns:
        Its `min` and `max`; `eps`, the gap above 1; `tiny` or `smallest_normal`; `resolution`,
        `bits` and `dtype`.

    Example:
        >>> dpt.finfo(dpt.float16).max
        65504.0
    """
    dtype = dtypes.parse_dtype(dtype)
    if not is_float(dtype):
        raise ValueError(f"finfo takes a float type, not {dtype}. For integers, use iinfo.")
    info: Any
    if dtype.name == "bfloat16":
        import ml_dtypes  # only on demand: loading it can take a second

        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    else:
        info = np.finfo(dtype)
    low, high, eps, tiny = map(float, (info.min, info.max, info.eps, info.tiny))
    return FloatInfo(low, high, eps, tiny, tiny, float(info.resolution), info.bits, dtype.name)


def iinfo(dtype: DTypeLike) -> IntegerInfo:
    """The limits of an integer type: its `min`, `max`, `bits` and `dtype`."""
    dtype = dtypes.parse_dtype(dtype)
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo takes an integer type, not {dtype}. For floats, use finfo.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.min, info.max, info.bits, dtype.name)


@method()
def is_floating_point(x: TensorLike) -> bool:
    """Whether a tensor holds floats."""
    return is_float(as_tensor(x).dtype)


@method()
def is_integer(x: TensorLike) -> bool:
    """Whether a tensor holds integers. Booleans are not."""
    return as_tensor(x).dtype.kind in "iu"
