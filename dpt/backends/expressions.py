"""The ops of a fused loop, as statements that are both C and CUDA.

Only ops' expressions and types enter them: never a size, a number or a name of the user's.
"""

from collections.abc import Mapping
from typing import NamedTuple

from dpt.compiler.fuse import reductions_of
from dpt.ir.kinds import DType, is_float, is_half
from dpt.ir.program import Operation, Value
from dpt.ir.structural import FEED, FETCH
from dpt.ops.casting import CAST


class Element(NamedTuple):
    """The statements that a loop runs for one element. Input k is called vk."""

    inputs: list[Value]
    statements: list[str]
    outputs: list[tuple[str, DType]]
    """The variable that holds each. For a reduction, that is the term to be folded."""


def element_of(loop: Operation, has_half_types: bool = True) -> Element:
    body = loop.attrs["body"]
    inputs = [feed.output for feed in body.of(FEED)]
    outputs = [fetch.inputs[0] for fetch in body.of(FETCH)]
    terms = {reduction.output: reduction.inputs[0] for reduction in reductions_of(loop)}
    outputs = [terms.get(value, value) for value in outputs]

    names = {value: f"v{k}" for k, value in enumerate(inputs)}
    statements = []
    for member in filter(lambda member: member.op.elementwise, body):
        names[member.output] = f"v{len(names)}"
        statements.append(statement_of(member, names, has_half_types))
    return Element(inputs, statements, [(names[value], value.dtype) for value in outputs])


def statement_of(member: Operation, names: Mapping[Value, str], has_half_types: bool = True) -> str:
    """It declares the variable for an elementwise op's result, and computes that.

    Where there are no types for half precision, the variable is a float that has been rounded.
    """
    operands = " ".join(
        f"{operand_type(value.dtype)} {letter} = {names[value]};"
        for letter, value in zip("xyz", member.inputs, strict=False)
    )
    name, expression = names[member.output], member.op.expression
    declared = c_type(dtype := member.output.dtype)
    if member.op is CAST and member.inputs[0].dtype.kind == "b" and is_float(dtype):
        expression = "x ? 1.f : 0.f"  # GCC does not vectorise a comparison's conversion to a float
    if dtype.kind == "b":
        expression = f"({expression}) != 0"
    elif is_half(dtype) and not has_half_types:
        declared, expression = "float", f"round_{dtype.name}({expression})"
    return f"{declared} {name}; {{ {operands} {name} = {expression}; }}"


def c_type(dtype: DType) -> str:
    named = {"float32": "float", "float64": "double", "bool": "uint8_t"}
    return named.get(dtype.name, f"{dtype.name}_t")


def operand_type(dtype: DType) -> str:
    """Half precision is computed in single, and rounded after each op."""
    return "float" if is_half(dtype) else c_type(dtype)
