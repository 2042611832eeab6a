"""The circular and hyperbolic functions beyond `sin`, `cos` and `tanh`, and their inverses."""

import math
from typing import Any

from dpt.ir.op import Draw, Typed
from dpt.ops.casting import as_double, as_float, convert, promote
from dpt.ops.families import elementwise
from dpt.ops.functions import cos, elementary, log1p, sin, sqrt
from dpt.ops.logic import isfinite, where
from dpt.ops.moments import root
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike, method

_WITHIN_ONE, _ABOVE_ONE = Draw((), -0.9, 0.9), Draw((), 1.2, 3)

sinh = elementary("sinh", "The hyperbolic sine of `x`", lambda g, y, x: g * x.cosh())
cosh = elementary("cosh", "The hyperbolic cosine of `x`", lambda g, y, x: g * x.sinh())
asin = elementary(
    "asin",
    "The angle from -pi/2 to pi/2 whose sine is `x`",
    lambda g, y, x: g / sqrt((1 - x) * (1 + x)),
    _WITHIN_ONE,
    "arcsin",
)
acos = elementary(
    "acos",
    "The angle from 0 to pi whose cosine is `x`",
    lambda g, y, x: -g / sqrt((1 - x) * (1 + x)),
    _WITHIN_ONE,
    "arccos",
)
asinh = elementary(
    "asinh", "The inverse hyperbolic sine of `x`", lambda g, y, x: g / y.cosh(), kernel="arcsinh"
)
acosh = elementary(
    "acosh",
    "The inverse hyperbolic cosine of `x`",
    lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)),
    _ABOVE_ONE,
    "arccosh",
)


def _onnx_atan2(graph: Any, z: Typed, x: Typed, y: Typed) -> Any:
    zero, one, pi = (z.dtype.type(n) for n in (0, 1, math.pi))

    def sign_of(v: Typed) -> Any:  # the reciprocal tells -0 from 0
        is_negative = graph("Less", graph("Add", v, graph("Div", one, v)), zero)
        return graph("Sub", one, graph("Mul", graph.cast(is_negative, z.dtype), one + one))

    rise, run = graph("Abs", x), graph("Abs", y)
    level = graph.cast(graph("Greater", rise, zero), z.dtype)  # for 0 / 0 and inf / inf
    angle = graph("Atan", graph("Where", graph("Equal", rise, run), level, graph("Div", rise, run)))
    angle = graph("Where", graph("Less", sign_of(y), zero), graph("Sub", pi, angle), angle)
    return graph("Mul", angle, sign_of(x))


def _per_squared_radius(part: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """0 at the origin, where the angle has no slope."""
    squared = as_double(x) ** 2 + as_double(y) ** 2
    return convert(as_double(part) / where(squared == 0, 1, squared), x.dtype)


ATAN2 = elementwise(
    "atan2",
    "arctan2",
    "atan2(x, y)",
    lambda g, z, x, y: g * _per_squared_radius(y, x, y),
    lambda g, z, x, y: -g * _per_squared_radius(x, x, y),
    onnx=_onnx_atan2,
)


@method()
def atan2(x: TensorLike, y: TensorLike) -> Tensor:
    """The angle from -pi to pi whose tangent is `x / y`, in the quadrant that their signs give."""
    return apply(ATAN2, *promote(x, y, at_least="f"))


@method()
def atan(x: TensorLike) -> Tensor:
    """The angle from -pi/2 to pi/2 whose tangent is `x`, element by element."""
    return atan2(x, 1)


@method()
def tan(x: TensorLike) -> Tensor:
    """The tangent of `x`, in radians, element by element."""
    return sin(x) / cos(x)


@method()
def atanh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic tangent of `x`, element by element."""
    x = as_float(x)
    return (log1p(x) - log1p(-x)) / 2


@method()
def hypot(x: TensorLike, y: TensorLike) -> Tensor:
    """`sqrt(x * x + y * y)`, without overflow in the squares. Its gradient at the origin is 0."""
    x, y = promote(x, y, at_least="f")
    largest = x.abs().maximum(y.abs()).detach()
    unit = where((largest > 0) & isfinite(largest), largest, 1)
    return root((x / unit) ** 2 + (y / unit) ** 2) * unit


@method()
def deg2rad(x: TensorLike) -> Tensor:
    """Angles in degrees, as radians."""
    return as_float(x) * (math.pi / 180)


@method()
def rad2deg(x: TensorLike) -> Tensor:
    """Angles in radians, as degrees."""
    return as_float(x) * (180 / math.pi)
