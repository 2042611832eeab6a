"""Decides which elementwise values are stored, and which each loop that needs them works out again.

A value is worked out again if that reads no more bytes than the value has. So what batch norm and
softmax make in float32 of a 16-bit input is never written, nor kept for the gradient. Only types
and shapes enter into this, and no size, so a new batch size gets the same loops.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from dpt.compiler.fuse import extent_of
from dpt.compiler.specialize import prune
from dpt.ir.program import Operation, Program, Value
from dpt.ops.casting import CAST
from dpt.ops.shapes import BROADCAST_TO

_MOST_OPS = 64


@dataclass(frozen=True, eq=False)
class Loop:
    """Operations that run as one. Some may be in other loops too."""

    members: tuple[Operation, ...]
    """Each follows those that it reads."""
    outputs: tuple[Value, ...]
    """What no other loop works out, and must so be stored if anything else reads it."""

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        inner = {member.output for member in self.members}
        return tuple(dict.fromkeys(x for op in self.members for x in op.inputs if x not in inner))


def inline(program: Program, fits: Callable[[Operation], bool]) -> list[Operation | Loop]:
    """The program, with a loop for each value that is stored."""
    program = _without_broadcasts(program, fits)
    producers, consumers = program.producers(), program.consumers()
    runs = dict(_runs(program, fits))
    inlined: dict[Value, tuple[Operation, ...]] = {}
    result: list[Operation | Loop] = []

    def is_read_once(operation: Operation) -> bool:
        """And soon. A wider copy that several read counts for the value, which is less to store."""
        reader, *others = consumers[operation.output]
        if others or runs[reader] != runs[operation]:
            return False
        if reader.op is CAST and reader.output.dtype.itemsize > operation.output.dtype.itemsize:
            return is_read_once(reader)
        return True

    def is_inlined(operation: Operation, loop: Loop) -> bool:
        value, readers = operation.output, consumers[operation.output]
        if operation.op.folds or len(loop.members) >= _MOST_OPS:
            return False
        if not all(fits(x) and extent_of(x) == extent_of(operation) for x in readers):
            return False
        if is_read_once(operation):
            return True
        read = [
            x for x in loop.inputs if x.shape == value.shape and not _is_stretched(x, producers)
        ]
        return sum(x.dtype.itemsize for x in read) <= value.dtype.itemsize

    for operation in program:
        if not fits(operation):
            result.append(operation)
            continue
        earlier = dict.fromkeys(member for x in operation.inputs for member in inlined.get(x, ()))
        loop = Loop((*earlier, operation), operation.outputs)
        if is_inlined(operation, loop):
            inlined[operation.output] = loop.members
        else:
            result.append(loop)
    return result


def is_light(operation: Operation) -> bool:
    """Whether it does no work, so that loops may change places with it."""
    return operation.op.view or not (operation.inputs or operation.op.effect)


def _runs(program: Program, fits: Callable[[Operation], bool]) -> Iterator[tuple[Operation, int]]:
    """Numbers the stretches of loops that no product, collective or the like interrupts."""
    number = 0
    for operation in program:
        number += not (fits(operation) or is_light(operation))
        yield operation, number


def _is_stretched(value: Value, producers: Mapping[Value, Operation]) -> bool:
    origin = producers[value]
    if origin.op is BROADCAST_TO:
        return True
    return origin.op.view and _is_stretched(origin.inputs[0], producers)


def _without_broadcasts(program: Program, fits: Callable[[Operation], bool]) -> Program:
    """A loop stretches its inputs itself, as long as one of them has its whole shape."""
    sources: dict[Value, Value] = {}
    result = Program()
    for operation in program:
        if operation.op is BROADCAST_TO and operation.is_view:
            sources[operation.output] = sources.get(x := operation.inputs[0], x)
        elif operation.op.elementwise and fits(operation):
            extents = [(x.shape, x.placement) for x in operation.inputs if x not in sources]
            if len(extents) < len(operation.inputs) and extent_of(operation) in extents:
                inputs = tuple(sources.get(x, x) for x in operation.inputs)
                operation = operation.replace(inputs=inputs)
        result.operations.append(operation)
    return prune(result)
