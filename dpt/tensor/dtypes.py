"""The element types that tensors may have."""

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.kinds import BFLOAT16_CHAR, DType, is_float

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

all_float64 = False
"""Every float type that is asked for is float64, as when a check repeats a doubtful step."""


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The type to give a tensor. None is the default float type."""
    named = _default if dtype is None else parse_dtype(dtype)
    return float64 if all_float64 and is_float(named) else named


def parse_dtype(dtype: DTypeLike) -> DType:
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # only on demand: loading it can take a second

        dtype = ml_dtypes.bfloat16
    native = np.dtype(dtype).newbyteorder("=")
    if native.char == BFLOAT16_CHAR:
        return np.dtype(dtype)
    if native not in _SUPPORTED:
        names = ", ".join([*map(str, _SUPPORTED), "bfloat16"])
        raise TypeError(f"Tensors cannot hold {native} data; convert it to one of {names}.")
    return _SUPPORTED[_SUPPORTED.index(native)]


def set_default_dtype(d: DTypeLike) -> None:
    """Set the type of new parameters, and of tensors made from Python floats."""
    global _default
    if not is_float(as_dtype(d)):
        raise TypeError(f"The default dtype must be a float type, such as float32, not {d}.")
    _default = as_dtype(d)


def get_default_dtype() -> str:
    """The name of the type of new parameters and of Python floats. At first it is "float32"."""
    return _default.name
