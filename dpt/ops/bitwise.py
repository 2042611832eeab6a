"""The bits of integers. On booleans these are the logical ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dpt.ir.op import Draw, Typed
from dpt.ops.casting import promote
from dpt.ops.families import elementwise
from dpt.ops.logic import logical_and, logical_not, logical_or, logical_xor
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike, method


def _onnx_and(graph: Any, z: Typed, x: Any, y: Any) -> Any:
    """Bit by bit, since opset 17 has no such op. What is left at the end is the sign, 0 or -1."""
    two, total = graph.name_of(z.dtype.type(2)), z.dtype.type(0)
    for position in range(8 * z.dtype.itemsize - 1):
        bits = [graph("Mod", v, two) for v in (x, y)]
        x, y = (graph("Div", graph("Sub", v, b), two) for v, b in zip((x, y), bits, strict=True))
        total = graph("Add", total, graph("Mul", graph("Mul", *bits), z.dtype.type(2**position)))
    sign = z.dtype.type(np.iinfo(z.dtype).min)
    return graph("Add", total, graph("Mul", graph("Mul", x, y), sign))


BITWISE_AND = elementwise(
    "bitwise_and", "bitwise_and", None, domain=[Draw((), -9, 9, int)] * 2, onnx=_onnx_and
)


def _operands(*given: TensorLike) -> list[Tensor]:
    operands = promote(*given)
    if operands[0].dtype.kind not in "biu":
        raise TypeError(f"Bitwise ops take booleans or integers, not {operands[0].dtype}.")
    return operands


def _bitwise(
    x: TensorLike, y: TensorLike, on_masks: Callable[..., Tensor], on_bits: Callable[..., Tensor]
) -> Tensor:
    """`on_bits` takes the operands and their common bits."""
    x, y = _operands(x, y)
    return on_masks(x, y) if x.dtype.kind == "b" else on_bits(x, y, apply(BITWISE_AND, x, y))


@method("__and__", reflected="__rand__")
def bitwise_and(x: TensorLike, y: TensorLike) -> Tensor:
    """`x & y`, for integers or booleans."""
    return _bitwise(x, y, logical_and, lambda x, y, both: both)


@method("__or__", reflected="__ror__")
def bitwise_or(x: TensorLike, y: TensorLike) -> Tensor:
    """`x | y`, for integers or booleans."""
    return _bitwise(x, y, logical_or, lambda x, y, both: x + (y - both))


@method("__xor__", reflected="__rxor__")
def bitwise_xor(x: TensorLike, y: TensorLike) -> Tensor:
    """`x ^ y`, for integers or booleans."""
    return _bitwise(x, y, logical_xor, lambda x, y, both: (x - both) + (y - both))


@method("__invert__")
def bitwise_not(x: TensorLike) -> Tensor:
    """`~x`, for integers or booleans."""
    (x,) = _operands(x)
    return logical_not(x) if x.dtype.kind == "b" else int(~x.dtype.type(0)) - x
