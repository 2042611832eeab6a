"""Prepared calls of products.c."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.base import Call
from dpt.backends.cpu.blas import blas_function
from dpt.backends.cpu.kernels import (
    CONTRACTING,
    MOST_LANES,
    Aim,
    KernelFile,
    NativeCall,
    integers,
    start_of,
)
from dpt.ir.kinds import BFLOAT16_CHAR
from dpt.ir.op import Op
from dpt.ops.linalg import ADD_PRODUCT, AFFINE, MATMUL, MIXED_MATMUL
from dpt.ops.summation import DEEPEST_PLAIN_PRODUCT
from dpt.tensor.device import HOST

_KERNELS = KernelFile("products/products.c", (CONTRACTING,))


class _Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("row_stride", "column_stride"))


class _Product(ctypes.Structure):
    _fields_ = (
        *integers("m", "n", "k", "is_bfloat16"),
        *[(name, _Matrix) for name in ("a", "b", "c", "addend")],
        ("gemm", c_void_p),
        ("blas_threads", c_void_p),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        ("first", _Product),
        *integers("outer", "inner"),
        ("a_strides", c_int64 * 2),
        ("b_strides", c_int64 * 2),
    )


class _PackedProduct(ctypes.Structure):
    _fields_ = (("product", _Product), ("panels", c_void_p), ("goes_back", c_int64))


def product_call(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, addend: np.ndarray | None = None
) -> NativeCall | None:
    """For `a @ b + addend`. None if it has to go through NumPy."""
    if a.dtype == np.float64:
        return _double_call(a, b, out) if addend is None else None
    if a.ndim > 4 or (product := _product(a, b, out, addend)) is None:
        return None
    counts, missing = (1, 1, *a.shape[:-2])[-2:], (0,) * (4 - a.ndim)
    batch = _Batch(product, *counts, missing + a.strides[:-2], missing + b.strides[:-2])
    return NativeCall(_KERNELS.address("dpt_product"), batch)


def aim_of(call: NativeCall, varying: dict[int, np.ndarray]) -> Aim | None:
    """For a product of two matrices, whose operands are those, any addend, and the result."""
    if not isinstance(call.argument, _Batch):
        return None
    product = call.argument.first
    matrices = [product.a, product.b, *[product.addend] * bool(product.addend.data), product.c]
    moving = [(i, matrices[i]) for i in varying]

    def aim(arrays: Sequence[np.ndarray], tokens: int) -> None:
        (product.m, product.k), product.n = arrays[0].shape, arrays[1].shape[1]
        for i, matrix in moving:
            matrix.data = arrays[i].ctypes.data

    return aim


def packed_calls(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, addend: np.ndarray | None = None
) -> tuple[NativeCall, NativeCall] | None:
    """A call that packs `b`, and one that multiplies by that. None where packing gains nothing."""
    if a.ndim != 2 or not a.flags.c_contiguous or len(b) > DEEPEST_PLAIN_PRODUCT:
        return None
    if len(a) == 1 or (product := _product(a, b, out, addend)) is None:
        return None
    panels = HOST.empty((len(b), math.ceil(b.shape[1] / MOST_LANES), MOST_LANES), out.dtype)
    packed = _PackedProduct(product, panels.ctypes.data)
    packed.holding = panels
    pack, multiply = map(_KERNELS.address, ("dpt_pack", "dpt_packed_product"))
    return NativeCall(pack, packed), NativeCall(multiply, packed)


def _product(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, addend: np.ndarray | None
) -> _Product | None:
    """Of the first matrices. With another BLAS, only that knows how many threads to use."""
    is_bfloat16 = a.dtype.char == BFLOAT16_CHAR
    if out.dtype != np.float32 or not (is_bfloat16 or a.dtype == np.float32):
        return None
    if not (
        a.size and b.size and out.flags.c_contiguous and (gemm := blas_function("cblas_sgemm"))
    ):
        return None
    (m, k), n = a.shape[-2:], b.shape[-1]
    product = _Product(m, n, k, is_bfloat16, _matrix(a), _matrix(b), _Matrix(out.ctypes.data, n, 1))
    product.gemm, product.blas_threads = gemm, blas_function("openblas_get_num_threads")
    if addend is not None:
        product.addend = _matrix(np.broadcast_to(addend, out.shape))
        if product.addend.column_stride != 1:
            return None
    return product


def _matrix(x: np.ndarray) -> _Matrix:
    """An axis of size 1 counts as dense, whatever stride it has."""
    axes = zip(x.shape[-2:], x.strides[-2:], strict=True)
    return _Matrix(start_of(x), *(step // x.itemsize if size > 1 else 1 for size, step in axes))


def _double_call(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> NativeCall | None:
    gemm = blas_function("cblas_dgemm")
    is_plain = a.ndim == 2 and len(b) <= DEEPEST_PLAIN_PRODUCT
    if not (gemm and is_plain and min(*a.shape, *b.shape) > 1 and a.flags.forc and b.flags.forc):
        return None
    stored = (
        _Matrix(x.ctypes.data, *((x.shape[1], 1) if x.flags.c_contiguous else (1, len(x))))
        for x in (a, b, out)
    )
    job = _Product(*out.shape, len(b), False, *stored, gemm=gemm)
    return NativeCall(_KERNELS.address("dpt_double_product"), job)


NATIVE: dict[Op, Callable[..., Call | None]] = {
    MATMUL: product_call,
    MIXED_MATMUL: lambda a, b, out, sources: product_call(a, b, out),
    AFFINE: lambda a, b, addend, out: product_call(a, b, out, addend),
    ADD_PRODUCT: lambda total, a, b, out: product_call(a, b, out, total),
}
FILES = dict.fromkeys(NATIVE, _KERNELS)
