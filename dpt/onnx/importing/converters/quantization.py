"""Operators on 8-bit integers. Quantized weights stay constants, and rounding has no gradient."""

from typing import Any

import dpt
from dpt import Tensor
from dpt.ir.op import DType
from dpt.onnx.importing.converters.elementwise import round_to_even
from dpt.onnx.importing.converters.shapes import window
from dpt.onnx.importing.converters.table import converts
from dpt.ops.axes import one_axis


def _spread(factor: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if factor.size == 1:
        return factor.reshape([])
    axis = one_axis(axis, x.ndim)
    if block_size:
        return window(dpt.repeat_interleave(factor, block_size, axis), axis, 0, x.dims[axis])
    return factor.reshape([-1] + [1] * (x.ndim - 1 - axis))


@converts("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    steps = round_to_even(x / _spread(scale, x, axis, block_size)).astype("float32")
    dtype: Any = (output_dtype or "uint8") if zero is None else zero.dtype
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size)
    return steps.clip(dpt.iinfo(dtype).min, dpt.iinfo(dtype).max).astype(dtype)


@converts("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    steps = x.astype("int32") - (0 if zero is None else _spread(zero, x, axis, block_size))
    y = steps.astype("float32") * _spread(scale, x, axis, block_size)
    return y.astype(output_dtype or scale.dtype)


@converts("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    """In float64, which holds these sums exactly and has BLAS."""
    left, right = a.astype("float64"), b.astype("float64")
    if a_zero is not None:
        left = left - (a_zero.unsqueeze(-1) if a_zero.ndim == 1 else a_zero)
    return (left @ (right if b_zero is None else right - b_zero)).astype("int32")
