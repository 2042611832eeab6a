"""Writes the C source of a fused loop. Only ops' expressions and types enter it: never a size, a
number or a name from the user's program.
"""

import sys
from typing import NamedTuple

from dpt.compiler.fuse import reduction_of
from dpt.ir.op import DType
from dpt.ir.program import Operation, Value
from dpt.ir.structural import FEED, FETCH
from dpt.ops.casting import COPY

NAME = "KERNEL"
"""Stands for the function's name, so that equal kernels have equal source."""


class LoopSource(NamedTuple):
    body: str | None
    """None if the elements only pass through."""
    fold: str | None


def loop_source(loop: Operation) -> LoopSource:
    reduction = reduction_of(loop)
    if reduction is None or reduction.op.folds is None:
        return LoopSource(_body(loop, None), None)
    c_type, expression = _c_type(reduction.output.dtype), reduction.op.folds.expression
    return LoopSource(_body(loop, reduction), f"DEFINE_FOLD({NAME}, {c_type}, {expression})\n")


def _body(loop: Operation, reduction: Operation | None) -> str | None:
    body = loop.attrs["body"]
    inputs = [feed.output for feed in body.of(FEED)]
    outputs = [fetch.inputs[0] for fetch in body.of(FETCH)]
    if reduction:
        outputs[-1] = reduction.inputs[0]  # the driver folds each tile of it
    members = [member for member in body if member.op.elementwise]
    if len(outputs) == 1 and all(member.op is COPY for member in members):
        return None

    names: dict[Value, str] = {}
    setup, statements = [], []
    for k, value in enumerate(inputs):
        names[value], c_type = f"v{k}", _c_type(value.dtype)
        if value.shape:
            setup.append(f"const {c_type} *in{k} = (const {c_type} *)operands[{k}];")
            statements.append(f"const {c_type} v{k} = in{k}[i];")
        else:
            setup.append(f"const {c_type} v{k} = *(const {c_type} *)operands[{k}];")
    for member in members:
        name = names[member.output] = f"v{len(names)}"
        operands = " ".join(
            f"{_c_type(value.dtype)} {letter} = {names[value]};"
            for letter, value in zip("xyz", member.inputs, strict=False)
        )
        expression = member.op.expression
        if member.output.dtype.kind == "b":
            expression = f"({expression}) != 0"
        c_type = _c_type(member.output.dtype)
        statements.append(f"{c_type} {name}; {{ {operands} {name} = {expression}; }}")
    for k, value in enumerate(outputs, len(inputs)):
        c_type = _c_type(value.dtype)
        setup.append(f"{c_type} *out{k} = ({c_type} *)operands[{k}];")
        statements.append(f"out{k}[i] = {names[value]};")
    lines = [
        f"void {NAME}(int64_t count, char **operands) {{",
        *setup,
        "#pragma omp simd",
        "for (int64_t i = 0; i < count; i++) {",
        *statements,
        "}}\n",
    ]
    return sys.intern("\n".join(lines))  # many plans hold the same kernel


def _c_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t"
