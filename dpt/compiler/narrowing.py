"""Lets gradients travel in 16 bits."""

from dpt.ir.op import DType
from dpt.ir.program import Program
from dpt.ir.structural import ALL_REDUCE
from dpt.ops.casting import CAST

OPTIMIZER = "the optimizer"
"""The cause of an all-reduce whose total is a gradient."""


def narrow_gradients(program: Program, dtype: DType) -> Program:
    result = Program()
    for operation in program:
        if operation.op is not ALL_REDUCE or operation.attrs["cause"] != OPTIMIZER:
            result.operations.append(operation)
            continue
        part, total, source = operation.inputs[0], operation.output, operation.source
        sent, received = (x.replace(name=f"{x.name}.{dtype}", dtype=dtype) for x in (part, total))
        result.add(CAST, [part], sent, source, dtype=dtype)
        result.operations.append(operation.replace(inputs=(sent,), outputs=(received,)))
        result.add(CAST, [received], total, source, dtype=total.dtype)
    return result
