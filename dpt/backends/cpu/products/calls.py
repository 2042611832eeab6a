"""Prepared calls of products.c, which leaves most products to the BLAS that NumPy itself uses."""

import ctypes
import functools
import importlib
import math
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.cpu.kernels import CONTRACTING, KernelFile, NativeCall, address_of, integers
from dpt.ops.linalg import MATMUL
from dpt.ops.summation import DEEPEST_PLAIN_PRODUCT
from dpt.tensor.device import HOST

_KERNELS = KernelFile("products/products.c", (CONTRACTING,))
FILES = {MATMUL: _KERNELS}
_PANEL_WIDTH = 16


class _Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_stride", c_int64), ("column_stride", c_int64))


class _Product(ctypes.Structure):
    _fields_ = (
        ("gemm", c_void_p),
        ("gemv", c_void_p),
        ("blas_threads", c_void_p),
        *integers("is_double", "m", "n", "k"),
        ("a", _Matrix),
        ("b", _Matrix),
        ("c", c_void_p),
    )


class _PackedProduct(ctypes.Structure):
    _fields_ = (("product", _Product), ("panels", c_void_p))


class _AddedProduct(ctypes.Structure):
    _fields_ = (("product", _Product), ("total", c_void_p))


def product_call(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> NativeCall | None:
    """None if this product has to go through NumPy."""
    name = {"f": "cblas_sgemm", "d": "cblas_dgemm"}.get(a.dtype.char)
    if (
        not (name and blas_function(name))
        or a.ndim != 2
        or not all(x.size and x.flags.forc for x in (a, b))
    ):
        return None
    (m, k), n = a.shape, b.shape[1]
    functions = map(blas_function, (name, "cblas_sgemv", "openblas_get_num_threads"))
    product = _Product(
        *functions, a.itemsize == 8, m, n, k, _matrix(a), _matrix(b), out.ctypes.data
    )
    return NativeCall(_KERNELS.address("dpt_product"), product)


def added_product_call(total: np.ndarray, *others: np.ndarray) -> NativeCall | None:
    """`others` are those of `product_call`. The total is dense, as an earlier product left it."""
    if (plain := product_call(*others)) is None:
        return None
    added = _AddedProduct(plain.argument, total.ctypes.data)
    return NativeCall(_KERNELS.address("dpt_add_product"), added)


def packed_calls(
    a: np.ndarray, b: np.ndarray, out: np.ndarray
) -> tuple[NativeCall, NativeCall] | None:
    """A call that packs `b`, and one that multiplies by that. None where packing gains nothing."""
    plain = product_call(a, b, out) if a.dtype == np.float32 and a.flags.c_contiguous else None
    if plain is None or b.shape[1] < _PANEL_WIDTH or len(b) > DEEPEST_PLAIN_PRODUCT:
        return None
    panels = HOST.empty((len(b), math.ceil(b.shape[1] / _PANEL_WIDTH), _PANEL_WIDTH), b.dtype)
    packed = _PackedProduct(plain.argument, panels.ctypes.data)
    packed.holding = panels
    pack, multiply = map(_KERNELS.address, ("dpt_pack", "dpt_packed_product"))
    return NativeCall(pack, packed), NativeCall(multiply, packed)


def _matrix(x: np.ndarray) -> _Matrix:
    rows, columns = x.shape
    return _Matrix(x.ctypes.data, *((columns, 1) if x.flags.c_contiguous else (1, rows)))


@functools.cache
def blas_function(name: str) -> int | None:
    """NumPy's wheels name their 64-bit OpenBLAS like this; other builds go through NumPy."""
    numpy_core = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    function = getattr(numpy_core, f"scipy_{name}64_", None)
    return address_of(function) if function else None
