"""Operators that work element by element."""

import functools
import math
from typing import Any

import numpy as np

import dpt
from dpt import Tensor
from dpt.ir.kinds import is_float
from dpt.ir.op import DType
from dpt.nn import functional as F
from dpt.onnx.importing.converters.table import Raw, convert_all, converts, option
from dpt.onnx.importing.values import as_tensor

convert_all(
    {
        "Add": dpt.add,
        "Sub": dpt.subtract,
        "Mul": dpt.multiply,
        "Neg": dpt.neg,
        "Abs": dpt.abs,
        "Sign": dpt.sign,
        "Reciprocal": dpt.reciprocal,
        "Sqrt": dpt.sqrt,
        "Exp": dpt.exp,
        "Expm1": dpt.expm1,
        "Log": dpt.log,
        "Log1p": dpt.log1p,
        "Erf": dpt.erf,
        "Sin": dpt.sin,
        "Cos": dpt.cos,
        "Tan": dpt.tan,
        "Asin": dpt.asin,
        "Acos": dpt.acos,
        "Atan": dpt.atan,
        "Sinh": dpt.sinh,
        "Cosh": dpt.cosh,
        "Tanh": dpt.tanh,
        "Asinh": dpt.asinh,
        "Acosh": dpt.acosh,
        "Atanh": dpt.atanh,
        "Floor": dpt.floor,
        "Ceil": dpt.ceil,
        "IsNaN": dpt.isnan,
        "Where": dpt.where,
        "Equal": dpt.equal,
        "Less": dpt.less_than,
        "LessOrEqual": dpt.less_equal,
        "Greater": dpt.greater_than,
        "GreaterOrEqual": dpt.greater_equal,
        "And": dpt.logical_and,
        "Or": dpt.logical_or,
        "Xor": dpt.logical_xor,
        "Not": dpt.logical_not,
        "BitwiseNot": dpt.bitwise_not,
        "BitwiseOr": dpt.bitwise_or,
        "BitwiseAnd": dpt.bitwise_and,
        "BitwiseXor": dpt.bitwise_xor,
        "Sigmoid": F.sigmoid,
        "Softplus": F.softplus,
        "Softsign": F.softsign,
        "Mish": F.mish,
        "HardSwish": F.hardswish,
        "Elu": F.elu,
        "Celu": F.celu,
        "Relu": lambda x: F.relu(x) if is_float(x.dtype) else dpt.maximum(x, 0),
        "LeakyRelu": lambda x, *, alpha: F.leaky_relu(x, alpha),
        "PRelu": lambda x, slope: dpt.where(x > 0, x, x * slope),
        "Selu": lambda x, *, alpha, gamma: gamma * F.elu(x, alpha),
        "HardSigmoid": lambda x, *, alpha, beta: F.hardsigmoid(x, alpha, beta),
        "ThresholdedRelu": lambda x, *, alpha: F.thresholded_relu(x, alpha),
        "Swish": lambda x, *, alpha: x * F.sigmoid(alpha * x),
        "Shrink": lambda x, *, bias, lambd: dpt.where(abs(x) > lambd, x - x.sign() * bias, 0),
        "Sum": lambda *terms: functools.reduce(dpt.add, terms),
        "Mean": lambda *terms: functools.reduce(dpt.add, terms) / len(terms),
        "Max": lambda *terms: functools.reduce(dpt.maximum, terms),
        "Min": lambda *terms: functools.reduce(dpt.minimum, terms),
    }
)


@converts("Cast")
def cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two are only for 8-bit floats, which dpt lacks."""
    return x if x.dtype == to else x.astype(to)


@converts("CastLike")
def cast_like(x: Tensor, like: Raw, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=like.dtype)


@converts("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers round toward zero."""
    if is_float(x.dtype):
        return x / y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0))).astype(x.dtype)


@converts("Mod")
def remainder(x: Tensor, y: Tensor, *, fmod: int) -> Tensor:
    if not fmod:
        return x % y
    return abs(x) % abs(y) * x.sign() if is_float(x.dtype) else x - divide(x, y) * y


@converts("Pow")
def power(x: Tensor, y: Raw) -> Tensor:
    if isinstance(y, np.ndarray) and y.shape == () and float(y) in (1, 2, 3):
        return x ** int(y)  # as products
    return cast(x ** as_tensor(y), to=x.dtype)


@converts("Round")
def round_to_even(x: Tensor) -> Tensor:
    return dpt.where(abs(x - x.floor()) == 0.5, 2 * dpt.round(x / 2), dpt.round(x))


@converts("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else dpt.maximum(x, min)
    return x if max is None else dpt.minimum(x, max)


@converts("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return F.gelu(x, option("approximate", approximate, {"none": False, "tanh": True}))
