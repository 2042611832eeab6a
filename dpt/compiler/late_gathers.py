"""Gathers sharded weights just ahead of each use, so that few are ever whole at once."""

from dpt.compiler.localize import is_replicated
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, WHOLE
from dpt.ops.slicing import CONCAT

_KEPT_BYTES = 4 * 2**20
"""A gathered value serves again, unless more than this has been gathered since its last use."""
_LONGEST_CHAIN = 8


def gather_late(program: Program) -> Program:
    """What follows cheaply from a weight, such as its transpose, is made anew along with it."""
    result = Program()
    put_off: dict[Value, Operation] = {}
    depths: dict[Value, int] = {}
    copies: dict[Value, Value] = {}
    last_used: dict[Value, int] = {}
    gathered_bytes = 0

    def at_hand(value: Value, user: Operation) -> Value:
        nonlocal gathered_bytes
        if value not in put_off:
            return value
        if value not in copies or gathered_bytes - last_used[value] > _KEPT_BYTES:
            maker, copies[value] = put_off[value], value.replace()
            if maker.op is WHOLE:
                attrs = {"cause": "a sharded weight"}
                maker = maker.replace(op=ALL_GATHER, attrs=attrs, source=user.source)
                gathered_bytes += value.nbytes
            emit(maker.replace(outputs=(copies[value],)))
        last_used[value] = gathered_bytes
        return copies[value]

    def emit(operation: Operation) -> None:
        inputs = {x: at_hand(x, operation) for x in dict.fromkeys(operation.inputs)}
        result.operations.append(
            operation.replace(inputs=tuple(inputs[x] for x in operation.inputs))
        )

    for operation in program:
        depth = max((depths.get(x, 0) for x in operation.inputs), default=0)
        from_weights = all(x in put_off or not x.shape for x in operation.inputs)
        follows = from_weights and 0 < depth < _LONGEST_CHAIN and _is_cheap(operation)
        if operation.op is WHOLE or follows:
            put_off[operation.output], depths[operation.output] = operation, depth + 1
        else:
            emit(operation)
    return result


def _is_cheap(operation: Operation) -> bool:
    op = operation.op
    return (op.view or op.elementwise or op is CONCAT) and is_replicated(operation)
