"""Horizontal fusion: puts the independent loops that end a step side by side, for one launch."""

from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT, FETCH, FUSED, LOAD, STORE


def closing_operations(program: Program) -> list[Operation]:
    """What follows the last operation that is more than a loop. In training it is the update."""

    def is_free(operation: Operation) -> bool:
        is_loop = operation.op is FUSED and not operation.is_dynamic
        return is_loop or operation.is_view or operation.op in (LOAD, CONSTANT, STORE, FETCH)

    last = max((i for i, operation in enumerate(program) if not is_free(operation)), default=-1)
    return program.operations[last + 1 :]


def fuse_horizontally(program: Program) -> Program:
    """Each loop runs as late as it can, so all parameters' updates follow all their scalars."""
    closing = closing_operations(program)
    loops_after: dict[Value, int] = {}
    depths: dict[Operation, int] = {}
    for operation in reversed(closing):
        depth = max((loops_after.get(value, 0) for value in operation.outputs), default=0)
        depths[operation] = depth = depth + (operation.op is FUSED)
        loops_after |= {x: max(loops_after.get(x, 0), depth) for x in operation.inputs}
    opening = program.operations[: len(program.operations) - len(closing)]
    return Program([*opening, *sorted(closing, key=lambda operation: -depths[operation])])
