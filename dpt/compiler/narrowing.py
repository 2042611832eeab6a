"""Lets gradients travel in 16 bits."""

from dpt.ir.dims import product
from dpt.ir.op import DType, Linear
from dpt.ir.placement import PARTIAL
from dpt.ir.program import Program, Value
from dpt.ir.roles import Role
from dpt.ir.structural import ALL_REDUCE
from dpt.ops.casting import CAST


def narrow_gradients(program: Program, dtype: DType) -> Program:
    result, gradients = Program(), _gradients(program)
    for operation in program:
        if operation.op is not ALL_REDUCE or operation.inputs[0] not in gradients:
            result.operations.append(operation)
            continue
        part, total, source = operation.inputs[0], operation.output, operation.source
        sent, received = (x.replace(name=f"{x.name}.{dtype}", dtype=dtype) for x in (part, total))
        result.add(CAST, [part], sent, source, dtype=dtype)
        result.operations.append(operation.replace(inputs=(sent,), outputs=(received,)))
        result.add(CAST, [received], total, source, dtype=total.dtype)
    return result


def _gradients(program: Program) -> set[Value]:
    """Those marked as such, their terms, and what is scaled from them before the sum is taken."""
    consumers = program.consumers()
    found = {x for operation in program for x in operation.outputs if x.role is Role.GRADIENT}
    for operation in reversed(program.operations):
        adds_up = operation.op in (ALL_REDUCE, CAST) or operation.op.linear is Linear.JOINTLY
        if adds_up and operation.output in found:
            terms = (x for x in operation.inputs if len(consumers[x]) == 1)
            found.update(x for x in terms if _size(x) == _size(operation.output))
    for operation in program:
        if operation.op.linear and operation.output.placement == PARTIAL:
            parts = [x for x in operation.inputs if x.placement == PARTIAL]
            if parts and all(x in found and _size(x) == _size(operation.output) for x in parts):
                found.add(operation.output)
    return found


def _size(value: Value) -> object:
    return product(value.shape)
