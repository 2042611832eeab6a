"""Activation functions."""

import math
from typing import Any

from numpy.typing import DTypeLike

from dpt.ir.op import Op, Typed
from dpt.ops.arithmetic import clip
from dpt.ops.casting import as_float, as_precise, coerce, convert, detach, widened
from dpt.ops.families import elementwise
from dpt.ops.functions import erf, exp, expm1, log, log1p, tanh
from dpt.ops.logic import where
from dpt.ops.reductions import largest_of, sum
from dpt.ops.shortcuts import with_gradients
from dpt.tensor.dispatch import apply
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike, method


def _onnx_sigmoid(graph: Any, y: Typed, x: Typed) -> Any:
    """ONNX Runtime's Sigmoid has no correct digit below about -17."""
    return graph("Reciprocal", graph("Add", graph("Exp", graph("Neg", x)), x.dtype.type(1)))


# Primitives, because their gradients need only the result, so the input need not be kept.
RELU = elementwise(
    "relu",
    lambda xp, x: xp.maximum(x, 0),
    "x < 0 ? 0 : x",
    lambda g, y, x: where(y > 0, g, 0),
    onnx="Relu",
)
SIGMOID = elementwise(
    "sigmoid",
    lambda xp, x: 1 / (1 + xp.exp(-x)),
    "1 / (1 + exp(-x))",
    lambda g, y, x: g * y * (1 - y),
    onnx=_onnx_sigmoid,
)


def relu(x: TensorLike) -> Tensor:
    """The rectified linear unit: `max(x, 0)`.

    Example:
        >>> F.relu(dpt.to_tensor([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    return apply(RELU, as_float(x))


@method()
def sigmoid(x: TensorLike) -> Tensor:
    """The logistic function: `1 / (1 + exp(-x))`."""
    return apply(SIGMOID, as_float(x))


def relu6(x: TensorLike) -> Tensor:
    """ReLU with a ceiling: `min(max(x, 0), 6)`."""
    return hardtanh(x, 0.0, 6.0)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_float(x)
    return where(x < 0, x * negative_slope, x)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """The exponential linear unit: `x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x = as_float(x)
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def selu(
    x: TensorLike, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Tensor:
    """The scaled exponential linear unit: `scale * elu(x, alpha)`."""
    return scale * elu(x, alpha)


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """The Gaussian error linear unit: `x` times the standard normal distribution function of `x`.

    Args:
        x: Of any shape.
        approximate: Whether to use the approximation by `tanh`, as GPT-2 does.

    Example:
        >>> F.gelu(dpt.to_tensor([-1.0, 1.0])).numpy().round(3)
        array([-0.159,  0.841], dtype=float32)
    """
    x = as_float(x)
    if approximate:
        wide = widened(x)
        near = clip(wide, -10.0, 10.0)  # beyond which the gate is 0 or 1, and the cube may overflow
        gate = tanh(math.sqrt(2 / math.pi) * (near + 0.044715 * near**3))
        return convert(0.5 * wide * (1 + gate), x.dtype)
    with no_grad():
        result = x * _normal_cdf(x)
    return with_gradients(_GELU, result, x)


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _gelu_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """From `x` alone, so that one array is kept for it and not three."""
    return g * (_normal_cdf(x) + x * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)


_GELU = Op("gelu", gradients=[_gelu_gradient])


def silu(x: TensorLike) -> Tensor:
    """The sigmoid linear unit, also called swish: `x * sigmoid(x)`."""
    x = as_float(x)
    return x * sigmoid(x)


def softplus(x: TensorLike, beta: float = 1, threshold: float = 20) -> Tensor:
    """A smooth ReLU: `log(1 + exp(beta * x)) / beta`, and `x` once `beta * x > threshold`."""
    x = as_float(x)
    is_linear = x * beta > threshold
    return where(is_linear, x, log1p(exp(where(is_linear, 0, x * beta))) / beta)


def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, accurate for large negative `x` too."""
    x = as_float(x)
    negative = x < 0
    return where(negative, x, 0) - log1p(exp(where(negative, x, -x)))


def mish(x: TensorLike) -> Tensor:
    """The Mish activation: `x * tanh(softplus(x))`."""
    return as_float(x) * tanh(softplus(x))


def softsign(x: TensorLike) -> Tensor:
    """`x / (1 + abs(x))`, which lies between -1 and 1."""
    x = as_float(x)
    return x / (1 + x.abs())


def hardtanh(x: TensorLike, min: float = -1.0, max: float = 1.0) -> Tensor:
    """`x`, limited to the range from `min` to `max`."""
    return clip(as_float(x), min, max)


def hardsigmoid(x: TensorLike, slope: float = 0.1666667, offset: float = 0.5) -> Tensor:
    """A piecewise linear sigmoid: `slope * x + offset`, limited to the range from 0 to 1."""
    return clip(as_float(x) * slope + offset, 0.0, 1.0)


def hardswish(x: TensorLike) -> Tensor:
    """A piecewise form of `silu`: `x * relu6(x + 3) / 6`."""
    x = as_float(x)
    return x * (relu6(x + 3) / 6)


def softmax(x: TensorLike, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """Probabilities from scores: `exp(x)`, scaled so that it sums to 1 along `axis`.

    Args:
        x: Scores, of any shape. The result has the same.
        axis: The axis of the classes.
        dtype: A type to convert `x` to first.

    Example:
        >>> F.softmax(dpt.to_tensor([[0.0, 1.0], [5.0, 5.0]])).numpy().round(2)
        array([[0.27, 0.73],
               [0.5 , 0.5 ]], dtype=float32)
    """
    x = as_float(as_precise(x) if dtype is None else coerce(x, dtype))
    weights = exp(_shifted(x, axis))
    return convert(weights / sum(weights, axis, keepdim=True), x.dtype)


def log_softmax(x: TensorLike, axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """`log(softmax(x))`, accurate for tiny probabilities too. Its arguments are `softmax`'s."""
    x = as_float(as_precise(x) if dtype is None else coerce(x, dtype))
    scores = _shifted(x, axis)
    return convert(scores - log(sum(exp(scores), axis, keepdim=True)), x.dtype)


def _shifted(x: Tensor, axis: int) -> Tensor:
    """Scores with the same softmax, whose exponentials cannot overflow."""
    x = widened(x)
    return x - largest_of(detach(x), axis)
