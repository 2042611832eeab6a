"""The functions of the OpenBLAS inside NumPy."""

import ctypes
import functools
import importlib


@functools.cache
def blas_function(name: str) -> int | None:
    """Its address. NumPy's wheels name their 64-bit OpenBLAS like this; other builds give None."""
    numpy_core = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    function = getattr(numpy_core, f"scipy_{name}64_", None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None
