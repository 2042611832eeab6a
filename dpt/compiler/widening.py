"""Gives 16-bit operands to kernels that take only single precision, by way of loops.

That is what the array kernels do with them, so the results are the same.
"""

from typing import Any

from dpt.ir.kinds import BFLOAT16_CHAR, is_half
from dpt.ir.program import Block, Operation, Program, Value
from dpt.ops.casting import CAST
from dpt.ops.convolution import CONVOLUTIONS
from dpt.ops.indexing import SCATTER_ADD
from dpt.ops.linalg import MATMUL, MIXED_MATMUL, PRODUCTS
from dpt.ops.pooling import POOLINGS
from dpt.ops.resampling import RESAMPLINGS
from dpt.tensor import dtypes

_IN_SINGLE = frozenset((*PRODUCTS, *CONVOLUTIONS, *POOLINGS, *RESAMPLINGS, SCATTER_ADD))


def widen_halves(program: Program) -> Program:
    result = Program()
    widened: dict[tuple[Value, Block | None], Value] = {}

    def cast(x: Value, y: Value, beside: Operation) -> Value:
        attrs = {"dtype": y.dtype}
        result.operations.append(beside.replace(op=CAST, inputs=(x,), outputs=(y,), attrs=attrs))
        return y

    def operand(x: Value, reader: Operation) -> Value:
        if (key := (x, reader.block)) not in widened:
            widened[key] = cast(x, _in_single(x), reader)
        return widened[key]

    for operation in program:
        is_taken = operation.op in _IN_SINGLE or operation.op.folds
        if not (is_taken and any(is_half(x.dtype) for x in operation.inputs)):
            result.operations.append(operation)
            continue
        keeps = operation.op in PRODUCTS and operation.inputs[0].dtype.char == BFLOAT16_CHAR
        inputs = [
            operand(x, operation) if is_half(x.dtype) and not keeps else x for x in operation.inputs
        ]
        outputs = [_in_single(y) if is_half(y.dtype) else y for y in operation.outputs]
        changes: dict[str, Any] = {"inputs": tuple(inputs), "outputs": tuple(outputs)}
        if keeps and operation.op is MATMUL:  # its kernel widens bfloat16 as it reads
            changes |= {"op": MIXED_MATMUL, "attrs": {"sources": tuple(x.dtype for x in inputs)}}
        result.operations.append(operation.replace(**changes))
        for wide, y in zip(outputs, operation.outputs, strict=True):
            if wide is not y:
                cast(wide, y, operation)
    return result


def _in_single(value: Value) -> Value:
    return value.replace(name=f"{value.name}.single", dtype=dtypes.float32, role=None)
