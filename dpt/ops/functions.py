"""Elementary functions of one float."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dpt.ir.kinds import is_float
from dpt.ir.op import Draw, GradientRule, Typed
from dpt.ops.casting import as_float, as_precise, clone
from dpt.ops.families import ANY, POSITIVE, elementwise, flat
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method

_PRECISE = ("exp", "expm1", "log", "log1p", "log2", "log10")


def elementary(
    name: str,
    meaning: str,
    gradient: GradientRule,
    domain: Draw = ANY,
    kernel: str | Callable[..., Any] | None = None,
    onnx: Callable[..., Any] | None = None,
) -> Callable[[TensorLike], Tensor]:
    """A function that C knows as `name`, as do NumPy and ONNX unless their forms are given."""
    op = elementwise(
        name, kernel or name, f"{name}(x)", gradient, domain=[domain], onnx=onnx or name.title()
    )

    def function(x: TensorLike) -> Tensor:
        return apply(op, as_float(as_precise(x) if name in _PRECISE else x))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, element by element."
    return method()(function)


def _erf(xp: Any, x: Any) -> Any:
    return xp.erf(x) if hasattr(xp, "erf") else xp.vectorize(math.erf, otypes=[x.dtype])(x)


# ONNX has neither of these two. Near 0, each corrects for the rounding of 1 + x, as Kahan does.


def _onnx_expm1(graph: Any, y: Typed, x: Typed) -> Any:
    one, power = x.dtype.type(1), graph("Exp", x)
    rough = graph("Sub", power, one)
    near = graph("Mul", rough, graph("Div", x, graph("Log", power)))
    near = graph("Where", graph("Equal", power, one), x, near)
    return graph("Where", graph("Less", graph("Abs", x), one), near, rough)


def _onnx_log1p(graph: Any, y: Typed, x: Typed) -> Any:
    one = x.dtype.type(1)
    rough = graph("Log", total := graph("Add", x, one))
    near = graph("Mul", rough, graph("Div", x, graph("Sub", total, one)))
    near = graph("Where", graph("Equal", total, one), x, near)
    return graph("Where", graph("Less", x, one), near, rough)


def _logarithm(base: int) -> Callable[[TensorLike], Tensor]:
    def form(graph: Any, y: Typed, x: Typed) -> Any:  # in float64, so that powers come out whole
        natural = graph("Log", graph.cast(x, "float64"))
        return graph.cast(graph("Div", natural, np.float64(math.log(base))), y.dtype)

    return elementary(
        f"log{base}",
        f"The logarithm of `x` to base {base}",
        lambda g, y, x: g / (x * math.log(base)),
        POSITIVE,
        onnx=form,
    )


log2, log10 = _logarithm(2), _logarithm(10)
exp = elementary("exp", "The exponential of `x`", lambda g, y, x: g * y)
expm1 = elementary(
    "expm1", "`exp(x) - 1`, accurate near 0", lambda g, y, x: g * exp(x), onnx=_onnx_expm1
)
log = elementary("log", "The natural logarithm of `x`", lambda g, y, x: g / x, POSITIVE)
log1p = elementary(
    "log1p",
    "`log(1 + x)`, accurate near 0",
    lambda g, y, x: g / (1 + x),
    POSITIVE,
    onnx=_onnx_log1p,
)
sqrt = elementary("sqrt", "The square root of `x`", lambda g, y, x: g * 0.5 / y, POSITIVE)
sin = elementary("sin", "The sine of `x`, in radians", lambda g, y, x: g * x.cos())
cos = elementary("cos", "The cosine of `x`, in radians", lambda g, y, x: -g * x.sin())
tanh = elementary("tanh", "The hyperbolic tangent of `x`", lambda g, y, x: g * (1 - y * y))
erf = elementary(
    "erf",
    "Gauss's error function of `x`",
    lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-x * x),
    kernel=_erf,
)
floor = elementary("floor", "`x` rounded down", flat)
ceil = elementary("ceil", "`x` rounded up", flat)


@method()
def rsqrt(x: TensorLike) -> Tensor:
    """`1 / sqrt(x)`, element by element."""
    return 1 / sqrt(x)


@method()
def round(x: TensorLike) -> Tensor:
    """Each element rounded to the nearest whole number. Halves go away from zero."""
    x = as_tensor(x)
    if not is_float(x.dtype):
        return clone(x)
    whole = floor(abs(x))  # floor(x + 0.5) would be wrong where that sum is rounded
    return x.sign() * (whole + (abs(x) - whole >= 0.5))
