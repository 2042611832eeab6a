"""Comparisons, boolean algebra and selection."""

from collections.abc import Callable
from typing import Any

from dpt.ir.op import Typed
from dpt.ops.casting import convert, promote
from dpt.ops.families import ANY, TRUTH, elementwise
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.dtypes import bool_
from dpt.tensor.tensor import Tensor, TensorLike, method

Binary = Callable[[TensorLike, TensorLike], Tensor]


def _comparison(name: str, kernel: str, operator: str, special: str, onnx: Any) -> Binary:
    op = elementwise(name, kernel, f"x {operator} y", domain=[ANY, ANY], dtype=bool_, onnx=onnx)

    def compare(x: TensorLike, y: TensorLike) -> Tensor:
        return apply(op, *promote(x, y))

    def on_numbers(x: Tensor, y: object) -> Tensor:
        is_numeric = isinstance(y, int | float | list | tuple) or hasattr(y, "__array__")
        return compare(x, y) if is_numeric else NotImplemented

    setattr(Tensor, special, on_numbers)
    compare.__name__ = compare.__qualname__ = name
    compare.__doc__ = f"Whether `x {operator} y`, element by element. The shapes broadcast."
    return method()(compare)


def _connective(name: str, operator: str, onnx: str) -> Binary:
    op = elementwise(name, name, f"x {operator} y", domain=[TRUTH, TRUTH], onnx=onnx)

    def connect(x: TensorLike, y: TensorLike) -> Tensor:
        return apply(op, _truth(x), _truth(y))

    connect.__name__ = connect.__qualname__ = name
    connect.__doc__ = f"`x {operator} y` for masks. A number counts as true unless it is 0."
    return method()(connect)


equal = _comparison("equal", "equal", "==", "__eq__", "Equal")
not_equal = _comparison(
    "not_equal",
    "not_equal",
    "!=",
    "__ne__",
    lambda graph, z, x, y: graph("Not", graph("Equal", x, y)),
)
less_than = _comparison("less_than", "less", "<", "__lt__", "Less")
less_equal = _comparison("less_equal", "less_equal", "<=", "__le__", "LessOrEqual")
greater_than = _comparison("greater_than", "greater", ">", "__gt__", "Greater")
greater_equal = _comparison("greater_equal", "greater_equal", ">=", "__ge__", "GreaterOrEqual")

logical_and = _connective("logical_and", "&", "And")
logical_or = _connective("logical_or", "|", "Or")
logical_xor = _connective("logical_xor", "^", "Xor")


def _onnx_where(graph: Any, result: Typed, condition: Typed, x: Typed, y: Typed) -> Any:
    if result.dtype != bool_:
        return graph("Where", condition, x, y)
    # ONNX Runtime has no Where for booleans.
    return graph("Or", graph("And", condition, x), graph("And", graph("Not", condition), y))


WHERE = elementwise(
    "where",
    "where",
    "x ? y : z",
    None,
    lambda g, result, condition, x, y: condition.where(g, 0),
    lambda g, result, condition, x, y: condition.where(0, g),
    domain=[TRUTH, ANY, ANY],
    onnx=_onnx_where,
)


@method()
def where(condition: TensorLike, x: TensorLike = None, y: TensorLike = None) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere.

    With neither, it gives a tuple: `nonzero(condition, as_tuple=True)`.
    """
    if x is None and y is None:
        return _truth(condition).nonzero(as_tuple=True)
    if x is None or y is None:
        raise ValueError("where takes both x and y, or neither.")
    condition, (x, y) = _truth(condition), promote(x, y)
    if not (x._strength or y._strength) and condition._strength:
        x, y, _ = promote(x, y, condition)  # two bare numbers make a tensor of the default type
    return apply(WHERE, condition, x, y)


@method()
def masked_fill(x: TensorLike, mask: TensorLike, value: TensorLike) -> Tensor:
    """`x` with `value` where the boolean `mask` holds. The shapes broadcast, and the type stays.

    Example:
        >>> dpt.ones([2]).masked_fill(dpt.to_tensor([True, False]), -9).tolist()
        [-9.0, 1.0]
    """
    x = as_tensor(x)
    return where(mask, convert(as_tensor(value), x.dtype), x)


@method()
def logical_not(x: TensorLike) -> Tensor:
    """Whether each element is 0 or False: `~x` for a mask."""
    return logical_xor(x, True)


@method()
def isnan(x: TensorLike) -> Tensor:
    """Whether each element is NaN."""
    return not_equal(x, x)


@method()
def isinf(x: TensorLike) -> Tensor:
    """Whether each element is infinite, of either sign."""
    return equal(x, float("inf")) | equal(x, float("-inf"))


@method()
def isfinite(x: TensorLike) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return less_than(x, float("inf")) & greater_than(x, float("-inf"))


def _truth(x: TensorLike) -> Tensor:
    return convert(as_tensor(x), bool_)
