"""Elementary functions of one float."""

import math
from collections.abc import Callable
from typing import Any

from dpt.ir.kinds import is_float
from dpt.ir.op import Draw, GradientRule
from dpt.ops.casting import as_float, as_precise, clone
from dpt.ops.families import ANY, POSITIVE, elementwise, flat
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method

_PRECISE = ("exp", "expm1", "log", "log1p")


def _function(
    name: str,
    gradient: GradientRule,
    domain: Draw = ANY,
    kernel: Callable[..., Any] | None = None,
    onnx: Callable[..., Any] | None = None,
) -> Callable[[TensorLike], Tensor]:
    """A function that NumPy and C both know as `name`, as does ONNX unless `onnx` is given."""
    op = elementwise(
        name, kernel or name, f"{name}(x)", gradient, domain=[domain], onnx=onnx or name.title()
    )

    def function(x: TensorLike) -> Tensor:
        return apply(op, as_float(as_precise(x) if name in _PRECISE else x))

    function.__name__ = function.__qualname__ = name
    return method()(function)


def _erf(xp: Any, x: Any) -> Any:
    return xp.erf(x) if hasattr(xp, "erf") else xp.vectorize(math.erf, otypes=[x.dtype])(x)


exp = _function("exp", lambda g, y, x: g * y)
expm1 = _function(
    "expm1",
    lambda g, y, x: g * exp(x),
    onnx=lambda graph, y, x: graph("Sub", graph("Exp", x), x.dtype.type(1)),
)
log = _function("log", lambda g, y, x: g / x, POSITIVE)
log1p = _function(
    "log1p",
    lambda g, y, x: g / (1 + x),
    POSITIVE,
    onnx=lambda graph, y, x: graph("Log", graph("Add", x, x.dtype.type(1))),
)
sqrt = _function("sqrt", lambda g, y, x: g * 0.5 / y, POSITIVE)
sin = _function("sin", lambda g, y, x: g * x.cos())
cos = _function("cos", lambda g, y, x: -g * x.sin())
tanh = _function("tanh", lambda g, y, x: g * (1 - y * y))
erf = _function("erf", lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-x * x), kernel=_erf)
floor = _function("floor", flat)
ceil = _function("ceil", flat)


@method()
def rsqrt(x: TensorLike) -> Tensor:
    return 1 / sqrt(x)


@method()
def round(x: TensorLike) -> Tensor:
    """To the nearest whole number. Halves go away from zero."""
    x = as_tensor(x)
    if not is_float(x.dtype):
        return clone(x)
    whole = floor(abs(x))  # floor(x + 0.5) would be wrong where that sum is rounded
    return x.sign() * (whole + (abs(x) - whole >= 0.5))
