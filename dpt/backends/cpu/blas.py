"""Matrix products, called from C in the BLAS that NumPy itself uses."""

import ctypes
import functools
import importlib
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.cpu.calls import NativeCall, native_call
from dpt.backends.cpu.kernels import address_of


class _Product(ctypes.Structure):
    _fields_ = (
        ("gemm", c_void_p),
        *[(name, c_int64) for name in ("is_double", "transpose_a", "transpose_b", "m", "n", "k")],
        *[field for name in "abc" for field in ((name, c_void_p), (f"ld{name}", c_int64))],
    )


def product_call(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> NativeCall | None:
    """None if this product has to go through NumPy."""
    gemm = _gemm(a.dtype.char)
    if gemm is None or a.ndim != 2 or not (a.size and b.size):
        return None
    layouts = _layout(a), _layout(b)
    if layouts[0] is None or layouts[1] is None:
        return None
    (transpose_a, lda), (transpose_b, ldb) = layouts[0], layouts[1]
    (m, k), n = a.shape, b.shape[1]
    sizes = (a.itemsize == 8, transpose_a, transpose_b, m, n, k)
    product = _Product(gemm, *sizes, a.ctypes.data, lda, b.ctypes.data, ldb, out.ctypes.data, n)
    return native_call("dpt_product", product)


def _layout(matrix: np.ndarray) -> tuple[bool, int] | None:
    """Whether it is stored transposed, and the distance between its stored rows."""
    if matrix.flags.c_contiguous:
        return False, matrix.shape[1]
    return (True, matrix.shape[0]) if matrix.flags.f_contiguous else None


@functools.cache
def _gemm(type_code: str) -> int | None:
    """NumPy's wheels name their 64-bit OpenBLAS like this; other builds go through NumPy."""
    prefix = {"f": "s", "d": "d"}.get(type_code)
    numpy_core = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    function = prefix and getattr(numpy_core, f"scipy_cblas_{prefix}gemm64_", None)
    return address_of(function) if function else None
