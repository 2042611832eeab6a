"""Arithmetic with broadcasting."""

from typing import Any

import numpy as np

from dpt.ir.kinds import is_float, is_half
from dpt.ir.op import Draw, Linear, Op, Typed
from dpt.ops.casting import as_precise, clone, convert, promote, widened
from dpt.ops.families import ANY, POSITIVE, elementwise, flat
from dpt.ops.logic import where
from dpt.tensor.dispatch import apply, unobserved
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Strength, Tensor, TensorLike, method

_READY = (Tensor, int, float)

ADD = elementwise(
    "add",
    "add",
    "x + y",
    lambda g, z, x, y: g,
    lambda g, z, x, y: g,
    linear=Linear.JOINTLY,
    onnx="Add",
)
SUBTRACT = elementwise(
    "subtract",
    "subtract",
    "x - y",
    lambda g, z, x, y: g,
    lambda g, z, x, y: -g,
    linear=Linear.JOINTLY,
    onnx="Sub",
)
MULTIPLY = elementwise(
    "multiply",
    "multiply",
    "x * y",
    lambda g, z, x, y: g * y,
    lambda g, z, x, y: g * x,
    linear=Linear.IN_EACH,
    onnx="Mul",
)
DIVIDE = elementwise(
    "divide",
    "divide",
    "x / y",
    lambda g, z, x, y: g / y,
    lambda g, z, x, y: -g * z / y,
    domain=[ANY, POSITIVE],
    linear=Linear.IN_FIRST,
    onnx="Div",
)
POW = elementwise(
    "pow",
    "power",
    "pow(x, y)",
    lambda g, z, x, y: g * where(y == 0, 0, y * x ** (y - 1)),
    lambda g, z, x, y: g * z * where(x == 0, 1, x).log(),
    domain=[POSITIVE, ANY],
    onnx="Pow",
)
# The comparisons let a NaN on either side through. A tie's gradient goes to y, as in Paddle.
MAXIMUM = elementwise(
    "maximum",
    "maximum",
    "(x > y) | (x != x) ? x : y",
    lambda g, z, x, y: where(x > y, g, 0),
    lambda g, z, x, y: where(x > y, 0, g),
    onnx="Max",
)
MINIMUM = elementwise(
    "minimum",
    "minimum",
    "(x < y) | (x != x) ? x : y",
    lambda g, z, x, y: where(x < y, g, 0),
    lambda g, z, x, y: where(x < y, 0, g),
    onnx="Min",
)
NEGATIVE = elementwise(
    "negative", "negative", "-x", lambda g, y, x: -g, linear=Linear.JOINTLY, onnx="Neg"
)
ABS = elementwise("abs", "abs", "x <= 0 ? 0 - x : x", lambda g, y, x: g * x.sign(), onnx="Abs")
# As a function its form is computed in float32, where ONNX Runtime's Sign keeps a NaN.
SIGN = elementwise(
    "sign", "sign", "x > 0 ? 1 : x < 0 ? -1 : x", flat, onnx=lambda graph, y, x: graph("Sign", x)
)


def _onnx_is_opposed(graph: Any, rest: Any, y: Typed) -> Any:
    """Whether a remainder has the other sign than its divisor."""
    zero = y.dtype.type(0)
    below = graph("And", graph("Less", rest, zero), graph("Greater", y, zero))
    return graph("Or", below, graph("And", graph("Greater", rest, zero), graph("Less", y, zero)))


def _onnx_divisor(graph: Any, y: Typed) -> tuple[Any, Any]:
    """Where an integer is 0 or -1, which can trap as a divisor; and the integer with 1 there."""
    is_unsafe = graph("Or", *(graph("Equal", y, y.dtype.type(n)) for n in (0, -1)))
    return is_unsafe, graph("Where", is_unsafe, y.dtype.type(1), y)


def _onnx_remainder(graph: Any, z: Typed, x: Typed, y: Typed) -> Any:
    if not is_float(z.dtype):
        return graph("Mod", x, _onnx_divisor(graph, y)[1])
    rest = graph("Mod", x, y, fmod=1)  # which has the sign of x, not that of y
    return graph("Where", _onnx_is_opposed(graph, rest, y), graph("Add", rest, y), rest)


def _onnx_floor_divide(graph: Any, z: Typed, x: Typed, y: Typed) -> Any:
    if is_float(z.dtype):
        is_special, special = graph("Equal", y, y.dtype.type(0)), graph("Div", x, y)
        rest = graph("Mod", x, y, fmod=1)
        toward_zero = graph("Round", graph("Div", graph("Sub", x, rest), y))
    else:
        (is_special, divisor), special = _onnx_divisor(graph, y), graph("Mul", x, y)
        toward_zero = graph("Div", x, divisor)
        rest = graph("Sub", x, graph("Mul", toward_zero, divisor))
    down = graph("Sub", toward_zero, graph.cast(_onnx_is_opposed(graph, rest, y), z.dtype))
    return graph("Where", is_special, special, down)


def _onnx_integer_pow(graph: Any, z: Typed, x: Typed, y: Typed) -> Any:
    """By squaring, since ONNX Runtime's Pow takes integers through float64."""
    zero, one, two = (graph.name_of(z.dtype.type(n)) for n in range(3))
    graph.require_zero(graph("ReduceSum", graph.cast(graph("Less", y, zero), "int64"), keepdims=0))
    power, factor, bits = one, x, y
    for _ in range(8 * z.dtype.itemsize - 1):
        is_odd = graph("Equal", graph("Mod", bits, two), one)
        power = graph("Mul", power, graph("Where", is_odd, factor, one))
        factor, bits = graph("Mul", factor, factor), graph("Div", bits, two)
    return power


# These have no C form: C rounds integers the other way, and dividing them by zero kills it.
FLOOR_DIVIDE = elementwise(
    "floor_divide", "floor_divide", None, domain=[ANY, POSITIVE], onnx=_onnx_floor_divide
)
REMAINDER = elementwise(
    "remainder",
    "remainder",
    None,
    lambda g, z, x, y: g,
    lambda g, z, x, y: -g * (x // y),
    domain=[ANY, POSITIVE],
    onnx=_onnx_remainder,
)
INTEGER_POW = elementwise(
    "integer_pow", "power", None, domain=[Draw((), 0, 4, int)] * 2, onnx=_onnx_integer_pow
)


def _combine(op: Op, x: TensorLike, y: TensorLike, at_least: str) -> Tensor:
    # Most of a trace is this. Another kind of operand may be converted by the user's code.
    if mode.recorder and isinstance(x, _READY) and isinstance(y, _READY):
        return unobserved(_promote_and_apply, op, x, y, at_least)
    return _promote_and_apply(op, x, y, at_least)


def _promote_and_apply(op: Op, x: TensorLike, y: TensorLike, at_least: str) -> Tensor:
    left, right = promote(x, y, at_least=at_least)
    if left.dtype.kind == "b":  # only a product stays boolean
        return left & right
    if is_half(left.dtype) and (_is_number(x) or _is_number(y)):
        # The number may lie outside half precision even though the result does not.
        wide = promote(x, widened(right)) if _is_number(x) else promote(widened(left), y)
        return convert(apply(op, *wide), left.dtype)
    return apply(op, left, right)


def _is_number(x: TensorLike) -> bool:
    return x._strength == Strength.NUMBER if isinstance(x, Tensor) else np.isscalar(x)


@method("__add__", reflected="__radd__")
def add(x: TensorLike, y: TensorLike) -> Tensor:
    """`x + y`. As in all arithmetic, shapes broadcast as in NumPy, and either may be a number.

    Example:
        >>> dpt.add(dpt.to_tensor([[1], [2]]), dpt.to_tensor([10, 20])).tolist()
        [[11, 21], [12, 22]]
    """
    return _combine(ADD, x, y, at_least="i")


@method("__sub__", reflected="__rsub__")
def subtract(x: TensorLike, y: TensorLike) -> Tensor:
    """`x - y`, element by element."""
    return _combine(SUBTRACT, x, y, at_least="i")


@method("__mul__", reflected="__rmul__")
def multiply(x: TensorLike, y: TensorLike) -> Tensor:
    """`x * y`, element by element."""
    return _combine(MULTIPLY, x, y, at_least="b")


@method("__truediv__", reflected="__rtruediv__")
def divide(x: TensorLike, y: TensorLike) -> Tensor:
    """`x / y`, element by element. Integers give floats."""
    return _combine(DIVIDE, x, y, at_least="f")


@method("__floordiv__", reflected="__rfloordiv__")
def floor_divide(x: TensorLike, y: TensorLike) -> Tensor:
    """`x // y`: the quotient, rounded down as in Python."""
    return apply(FLOOR_DIVIDE, *promote(x, y, at_least="i"))


@method("__mod__", "mod", "floor_mod", reflected="__rmod__")
def remainder(x: TensorLike, y: TensorLike) -> Tensor:
    """`x % y`, which has the sign of `y` as in Python."""
    return apply(REMAINDER, *promote(x, y, at_least="i"))


@method("__pow__", reflected="__rpow__")
def pow(x: TensorLike, y: TensorLike) -> Tensor:
    """`x ** y`, element by element."""
    base, exponent = promote(x if _is_number(x) else as_precise(x), y, at_least="i")
    if isinstance(y, int | float) and y in (1, 2, 3):  # these are far cheaper than a power
        return clone(base) if y == 1 else base * base if y == 2 else base * base * base
    if isinstance(y, int | float) and y in (0.5, -0.5, -1) and base.dtype.char in "fd":
        return base.sqrt() if y == 0.5 else 1 / (base if y == -1 else base.sqrt())
    return apply(POW if is_float(base.dtype) else INTEGER_POW, base, exponent)


@method()
def maximum(x: TensorLike, y: TensorLike) -> Tensor:
    """The larger of `x` and `y` at each element, or NaN. A tie's gradient goes to `y`."""
    return apply(MAXIMUM, *promote(x, y))


@method()
def minimum(x: TensorLike, y: TensorLike) -> Tensor:
    """The smaller of `x` and `y` at each element, or NaN. A tie's gradient goes to `y`."""
    return apply(MINIMUM, *promote(x, y))


@method("__neg__")
def neg(x: TensorLike) -> Tensor:
    """`-x`, element by element."""
    return apply(NEGATIVE, *promote(x, at_least="i"))


@method("__abs__")
def abs(x: TensorLike) -> Tensor:
    """The absolute value of each element."""
    return apply(ABS, *promote(x, at_least="i"))


@method()
def sign(x: TensorLike) -> Tensor:
    """-1, 0 or 1, by the sign of each element."""
    return apply(SIGN, *promote(x, at_least="i"))


@method()
def square(x: TensorLike) -> Tensor:
    """`x * x`, element by element."""
    return pow(x, 2)


@method()
def reciprocal(x: TensorLike) -> Tensor:
    """`1 / x`, element by element."""
    return divide(1, x)


@method()
def scale(x: TensorLike, scale: TensorLike = 1.0, bias: TensorLike = 0.0) -> Tensor:
    """`x * scale + bias`. Integers stay integers unless `scale` or `bias` has a fraction."""
    (x,) = promote(x, at_least="i")
    if not is_float(x.dtype):
        scale, bias = (
            int(n) if isinstance(n, float) and n.is_integer() else n for n in (scale, bias)
        )
    return multiply(x, scale) + bias


@method()
def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x`, limited to the range from `min` to `max`. Either may be left out, or be a tensor.

    The gradient passes only where `x` is strictly between the bounds.

    Example:
        >>> dpt.clip(dpt.to_tensor([-2.0, 0.5, 3.0]), 0, 1).tolist()
        [0.0, 0.5, 1.0]
    """
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"clip needs min <= max, but got min={min} and max={max}.")
    raised = clone(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)
