"""The element types that tensors may have."""

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.op import DType

bool_ = np.dtype("bool")
uint8 = np.dtype("uint8")
int8 = np.dtype("int8")
int16 = np.dtype("int16")
int32 = np.dtype("int32")
int64 = np.dtype("int64")
float16 = np.dtype("float16")
float32 = np.dtype("float32")
float64 = np.dtype("float64")

_SUPPORTED = (bool_, uint8, int8, int16, int32, int64, float16, float32, float64)
_default: DType = float32


def as_dtype(dtype: DTypeLike | None) -> DType:
    """None is the default float type."""
    if dtype is None:
        return _default
    native = np.dtype(dtype).newbyteorder("=")
    if native not in _SUPPORTED:
        names = ", ".join(map(str, _SUPPORTED))
        raise TypeError(f"Tensors cannot hold {native} data; convert it to one of {names}.")
    return _SUPPORTED[_SUPPORTED.index(native)]


def set_default_dtype(d: DTypeLike) -> None:
    """Set the type of new parameters, and of tensors made from Python floats."""
    global _default
    if as_dtype(d).kind != "f":
        raise TypeError(f"The default dtype must be float16, float32 or float64, not {d}.")
    _default = as_dtype(d)


def get_default_dtype() -> str:
    return _default.name
