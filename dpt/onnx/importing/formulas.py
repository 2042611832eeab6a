"""Arithmetic on sizes that are still free. A comparison gives a formula that is 0 or 1."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, Symbol, derive, product
from dpt.onnx.importing.graph import Node
from dpt.onnx.importing.limits import MOST_KNOWN, MOST_SIZE_TERMS
from dpt.onnx.importing.values import Sizes, Value, sizes


def is_natural(dim: Dim) -> bool:
    """Whether it is sure not to be negative."""
    if not isinstance(dim, Symbol):
        return dim >= 0
    signs = map(is_natural, dim.operands)
    return dim.name != "-" and (any(signs) if dim.name == "max" else all(signs))


def least(a: Dim, b: Dim) -> Dim:
    return a if a == b else derive("min", a, b)


def most(a: Dim, b: Dim) -> Dim:
    return a if a == b or (b == 0 and is_natural(a)) else derive("max", a, b)


def less(a: Dim, b: Dim) -> Dim:
    if a == b or (isinstance(b, int) and b <= 0 and is_natural(a)):
        return 0
    if isinstance(a, int) and a < 0 and is_natural(b):
        return 1
    return least(most(b - a, 0), 1)


def choose(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, Symbol) and a != b:
        return condition * a + (1 - condition) * b
    return a if condition else b


def _quotient(a: Dim, b: Dim) -> Dim:
    """Rounded toward zero."""
    if not is_natural(b):
        return _quotient(choose(less(b, 0), 0 - a, a), most(most(b, 0 - b), 0))
    return a // b if is_natural(a) else most(a, 0) // b - most(0 - a, 0) // b


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": lambda a, b: 0 if 0 in (a, b) else a * b,
    "Div": _quotient,
    "Mod": lambda a, b: a - a // b * b,
    "Neg": lambda a: 0 - a,
    "Abs": lambda a: a if is_natural(a) else most(a, 0 - a),
    "Min": lambda *dims: functools.reduce(least, dims),
    "Max": lambda *dims: functools.reduce(most, dims),
    "Where": choose,
}
_LOGIC: dict[str, Callable[..., Dim]] = {
    "Less": less,
    "Greater": lambda a, b: less(b, a),
    "LessOrEqual": lambda a, b: 1 - less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - less(a, b),
    "Equal": lambda a, b: 0 if 1 in (less(a, b), less(b, a)) else 1 - less(a, b) - less(b, a),
    "Not": lambda a: 1 - a,
    "And": least,
    "Or": most,
}
_MOVING = {
    *("Identity", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Flatten"),
    *("Transpose", "Expand", "Tile", "Concat"),
}


def evaluate(
    node: Node, inputs: Sequence[Value], on_arrays: Callable[[Sequence[Value]], list[Value]]
) -> list[Value] | None:
    """The results for inputs that are arrays and Sizes, or None if they need tensors."""
    if any(x is not None and x.dtype.kind not in "biu" for x in inputs):
        return None
    if node.op in _MOVING:
        count = len(inputs) if node.op == "Concat" else 1
        if any(isinstance(x, Sizes) for x in inputs[count:]):
            return None
        return _moved(inputs[:count], lambda places: on_arrays([*places, *inputs[count:]]))
    first, rule = inputs[0], (_ARITHMETIC | _LOGIC).get(node.op)
    if node.op in ("Cast", "CastLike"):
        dtype = node.attrs["to"] if node.op == "Cast" else inputs[1].dtype
        return [sizes(_dims(first), dtype)] if dtype in (first.dtype, "int32", "int64") else None
    if node.op == "ReduceProd" and len(first.shape) == 1 and not node.attrs.get(_NO_AXES):
        total = _bounded(product(_dims(first)))
        return [sizes([total] if node.attrs["keepdims"] else total, first.dtype)]
    if rule is None or node.attrs.get("fmod"):
        return None
    if np.prod(np.broadcast_shapes(*(x.shape for x in inputs))) > MOST_KNOWN:
        return None
    dims = np.frompyfunc(lambda *row: _bounded(rule(*row)), len(inputs), 1)(*map(_dims, inputs))
    return [sizes(dims, "bool" if node.op in _LOGIC else inputs[-1].dtype)]


_NO_AXES = "noop_with_empty_axes"


def _dims(value: Value) -> np.ndarray:
    return value.dims if isinstance(value, Sizes) else value.astype(np.int64).astype(object)


def _moved(data: Sequence[Value], move: Callable[[Any], list[Value]]) -> list[Value] | None:
    """An operator that only moves elements is run on their positions."""
    pool = np.concatenate([_dims(x).ravel() for x in data])
    ends = np.cumsum([_dims(x).size for x in data])
    places = np.split(np.arange(len(pool)), ends[:-1])
    moved = move([part.reshape(x.shape) for part, x in zip(places, data, strict=True)])
    if all(isinstance(x, np.ndarray) for x in moved):
        return [sizes(pool[x], data[0].dtype) for x in moved]
    return None


def _bounded(dim: Dim) -> Dim:
    """Each node can double a formula's length."""
    terms = [dim]
    for term in terms:
        terms += term.operands if isinstance(term, Symbol) else ()
        if len(terms) > MOST_SIZE_TERMS:
            raise ValueError(f"a size's formula has more than {MOST_SIZE_TERMS:,} terms")
    return dim
