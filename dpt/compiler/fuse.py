"""Merges chains of elementwise ops, and a reduction that ends one, into single loops."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpt.ir.dims import Shape, equal_shapes
from dpt.ir.kinds import is_half
from dpt.ir.placement import Placement
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, FETCH, FUSED

MOST_AXES = 8
_MOST_OPS = 32


class _Extent(NamedTuple):
    shape: Shape
    placement: Placement | None

    def __eq__(self, other: Any) -> bool:
        return equal_shapes(self.shape, other[0]) and self.placement == other[1]

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.shape, self.placement))


@dataclass
class _Loop:
    position: int
    extent: object
    members: list[Operation]
    """Last first."""


def fuse(program: Program, fits: Callable[[Operation], bool]) -> Program:
    """An op sinks into the loop of its first reader, if that runs over the same elements."""
    consumers = program.consumers()
    loops: dict[Operation, _Loop] = {}
    runs_at: dict[Operation, int] = {}
    for position, operation in reversed(list(enumerate(program))):
        runs_at[operation] = position
        if not fits(operation):
            continue
        reader = min(consumers[operation.output], key=runs_at.__getitem__)
        loop, extent = loops.get(reader), extent_of(operation)
        joins = loop and operation.op.elementwise and len(loop.members) < _MOST_OPS
        if loop is None or not joins or loop.extent != extent:
            loop = _Loop(position, extent, [])
        loop.members.append(operation)
        loops[operation], runs_at[operation] = loop, loop.position

    result = Program()
    for position, operation in enumerate(program):
        if operation not in loops:
            result.operations.append(operation)
        elif position == (loop := loops[operation]).position:
            members = loop.members[::-1]
            escaping = [
                member.output
                for member in members
                if any(loops.get(user) is not loop for user in consumers[member.output])
            ]
            result.operations.append(loop_of(members, escaping))
    return result


def as_loop(operation: Operation, fits: Callable[[Operation], bool]) -> Operation:
    return loop_of([operation], [operation.output]) if fits(operation) else operation


def members_of(loop: Operation) -> list[Operation]:
    return [member for member in loop.attrs["body"] if member.op not in (FEED, FETCH)]


def reductions_of(loop: Operation) -> list[Operation]:
    """They have the same axes, and give the loop's last outputs unless it `is_staged`."""
    return [member for member in loop.attrs["body"] if member.op.folds]


def reduction_of(loop: Operation) -> Operation | None:
    return next(iter(reductions_of(loop)), None)


def is_staged(members: Iterable[Operation]) -> bool:
    """Whether an op reads the result of a reduction in its own loop, which takes another sweep."""
    work = [member for member in members if member.op is not FETCH]
    results = {member.output for member in work if member.op.folds}
    return any(not results.isdisjoint(member.inputs) for member in work)


def writes_as_it_reads(loop: Operation, output: Value) -> bool:
    """Whether each element of that output is written once the inputs' there are done with."""
    body = loop.attrs["body"]
    inner = body.of(FETCH)[loop.outputs.index(output)].inputs[0]
    return not (is_staged(body) or body.producers()[inner].op.folds)


def domain_of(loop: Operation) -> Shape:
    """The shape that a fused op runs over, in the whole batch."""
    reduction = reduction_of(loop)
    return (
        reduction.inputs[0].shape if reduction else loop.attrs["body"].of(FETCH)[0].inputs[0].shape
    )


def fits_a_loop(operation: Operation, halves: bool) -> bool:
    if not (operation.op.expression or operation.op.folds):
        return False
    values = (*operation.inputs, *operation.outputs)
    return all((halves or not is_half(x.dtype)) and len(x.shape) <= MOST_AXES for x in values)


def extent_of(operation: Operation) -> _Extent:
    """What an op runs over. Ops that agree in it do so in every shard."""
    value = operation.inputs[0] if operation.op.folds else operation.output
    return _Extent(value.shape, value.placement)


def loop_of(members: list[Operation], outputs: list[Value]) -> Operation:
    inner = {member.output for member in members}
    inputs = dict.fromkeys(x for member in members for x in member.inputs if x not in inner)
    body = Program()
    for value in inputs:
        body.add(FEED, (), value)
    body.operations += members
    for value in outputs:
        body.add(FETCH, [value])
    return Operation(FUSED, tuple(inputs), tuple(outputs), {"body": body}, members[-1].source)
