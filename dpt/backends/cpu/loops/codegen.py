"""The C source of a fused loop."""

import sys
from typing import NamedTuple

from dpt.backends.cpu.kernels import NAME
from dpt.backends.expressions import c_type, element_of
from dpt.compiler.fuse import reduction_of
from dpt.ir.program import Operation
from dpt.ops.casting import COPY


class LoopSource(NamedTuple):
    body: str | None
    """None if the elements only pass through."""
    fold: str | None


def loop_source(loop: Operation) -> LoopSource:
    reduction = reduction_of(loop)
    if reduction is None or reduction.op.folds is None:
        return LoopSource(_body(loop), None)
    folded, expression = c_type(reduction.output.dtype), reduction.op.folds.expression
    return LoopSource(_body(loop), f"DEFINE_FOLD({NAME}, {folded}, {expression})\n")


def _body(loop: Operation) -> str | None:
    inputs, statements, outputs = element_of(loop)
    if len(outputs) == 1 and all(x.op is COPY for x in loop.attrs["body"] if x.op.elementwise):
        return None

    setup, loads, stores = [], [], []
    for k, value in enumerate(inputs):
        kind = c_type(value.dtype)
        if value.shape:
            setup.append(f"const {kind} *in{k} = (const {kind} *)operands[{k}];")
            loads.append(f"const {kind} v{k} = in{k}[i];")
        else:
            setup.append(f"const {kind} v{k} = *(const {kind} *)operands[{k}];")
    for k, (name, dtype) in enumerate(outputs, len(inputs)):  # the driver folds each tile
        setup.append(f"{c_type(dtype)} *out{k} = ({c_type(dtype)} *)operands[{k}];")
        stores.append(f"out{k}[i] = {name};")
    lines = [
        f"void {NAME}(int64_t count, char **operands) {{",
        *setup,
        "#pragma omp simd",
        "for (int64_t i = 0; i < count; i++) {",
        *loads,
        *statements,
        *stores,
        "}}\n",
    ]
    return sys.intern("\n".join(lines))  # many plans hold the same kernel
