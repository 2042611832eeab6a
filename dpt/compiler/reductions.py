"""Merges loops that reduce the same elements along the same axes, so that one pass serves all."""

from dpt.compiler.fuse import extent_of, loop_of, members_of, reduction_of
from dpt.compiler.schedule import is_joint
from dpt.ir.dims import equal_shapes
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, FUSED

_MOST_OPS = 48


def merge_reductions(program: Program) -> Program:
    """A loop that only reduces moves up into one that reads or makes an operand of its."""
    operations: list[Operation] = []
    made_at: dict[Value, int] = {}
    met_at: dict[tuple[Value, object], int] = {}
    """For an operand and a kind of reduction, the last such loop since any collective or check."""
    for operation in program:
        position = len(operations)
        if is_joint(operation):
            met_at.clear()
        if operation.op is FUSED and (reduction := reduction_of(operation)):
            domain, placement = extent_of(reduction)
            kind = placement, reduction.attrs["axes"]
            operands = *operation.inputs, *operation.outputs
            keys = [(x, kind) for x in operands if equal_shapes(x.shape, domain)]
            host = max((met_at[key] for key in keys if key in met_at), default=None)
            if host is not None and _can_join(operation, operations, host, made_at):
                position = host
            met_at |= dict.fromkeys(keys, position)
        if position < len(operations):
            operations[position] = _merged(operations[position], operation)
        else:
            operations.append(operation)
        made_at |= dict.fromkeys(operation.outputs, position)
    return _without_unread_outputs(Program(operations))


def _can_join(
    loop: Operation, operations: list[Operation], position: int, made_at: dict[Value, int]
) -> bool:
    host = operations[position]
    terms = {member.output for member in members_of(host) if member.op.elementwise}

    def is_at_hand(value: Value) -> bool:
        """To read a total sooner might be to wait for its bucket."""
        is_earlier = made_at[value] < position and operations[made_at[value]].op is not ALL_REDUCE
        return is_earlier or value in terms or value in host.inputs

    fits = len(members_of(host)) + len(members_of(loop)) <= _MOST_OPS
    return fits and len(loop.outputs) == 1 and all(map(is_at_hand, loop.inputs))


def _merged(first: Operation, second: Operation) -> Operation:
    return loop_of(members_of(first) + members_of(second), [*first.outputs, *second.outputs])


def _without_unread_outputs(program: Program) -> Program:
    consumers = program.consumers()

    def trimmed(operation: Operation) -> Operation:
        if operation.op is not FUSED or all(consumers[x] for x in operation.outputs):
            return operation
        return loop_of(members_of(operation), [x for x in operation.outputs if consumers[x]])

    return Program(map(trimmed, program))
