"""Has a loop repeat an earlier loop's cheap ops, where that saves writing or reading their result.

A batch norm and its activation then keep one array for the gradient, and not up to four. A repeat
rounds as the original does. No decision depends on a size, so a new batch size needs no build.
"""

import re

from dpt.compiler.fuse import domain_of, extent_of, loop_of, members_of
from dpt.ir.body import leading_to
from dpt.ir.dims import Shape, equal_shapes
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import COLLECTIVES, FUSED, LOAD
from dpt.ops.activations import SIGMOID
from dpt.ops.shapes import BROADCAST_TO, RESHAPE

_MOST_REPEATED, _MOST_OPS = 12, 48
_CALL = re.compile(r"\w\(")


def rematerialize(program: Program) -> Program:
    rewriter = _Rewriter(program)
    return Program(x for operation in program for x in rewriter.rewritten(operation))


class _Rewriter:
    """Takes the loops in order. Each hands the ops behind a result on to its readers."""

    def __init__(self, program: Program) -> None:
        self._producers, self._consumers = program.producers(), program.consumers()
        self._members = {loop: members_of(loop) for loop in program.of(FUSED)}
        self._originals = {loop: len(members) for loop, members in self._members.items()}
        self._order = {x: i for i, x in enumerate(x for xs in self._members.values() for x in xs)}

    def rewritten(self, operation: Operation) -> list[Operation]:
        if operation.op is not FUSED:
            return [operation]
        members = self._members[operation]
        stored = [x for x in operation.outputs if not self._hand_on(x, members)]
        if len(stored) == len(operation.outputs) and len(members) == self._originals[operation]:
            return [operation]
        return [loop_of(leading_to(stored, members), stored)] if stored else []

    def _hand_on(self, value: Value, members: list[Operation]) -> bool:
        """Returns whether all of its readers now compute it for themselves."""
        recipe = leading_to([value], members)
        if len(recipe) > _MOST_REPEATED or not value.shape or not all(map(_is_cheap, recipe)):
            return False
        sources = _inputs_of(recipe)
        costs = {x: self._added_streams(x, recipe, sources) for x in self._consumers[value]}
        is_spared = all(
            streams is not None
            and all(map(self._can_outlast, streams))
            and sum(x.dtype.itemsize for x in streams) <= value.dtype.itemsize
            for streams in costs.values()
        )
        for reader in (x for x, streams in costs.items() if is_spared or streams == set()):
            joined = {*recipe, *self._members[reader]}
            self._members[reader] = sorted(joined, key=self._order.__getitem__)
        return is_spared

    def _added_streams(
        self, reader: Operation, recipe: list[Operation], sources: set[Value]
    ) -> set[Value] | None:
        """The arrays that it would have to pass over besides its own. None if it cannot."""
        members = self._members.get(reader)
        if not members or extent_of(members[-1]) != extent_of(recipe[-1]):
            return None
        if len({*members, *recipe}) > _MOST_OPS:
            return None
        domain = domain_of(reader)
        return {x for x in sources - _inputs_of(members) if self._is_stream(x, domain)}

    def _is_stream(self, value: Value, domain: Shape) -> bool:
        """Whether it has an element of its own for each of the loop's."""
        is_full = equal_shapes(value.shape, domain)
        return is_full and self._behind_views(value).op is not BROADCAST_TO

    def _behind_views(self, value: Value) -> Operation:
        producer = self._producers[value]
        is_seen_through = producer.op.view and producer.op is not BROADCAST_TO
        return self._behind_views(producer.inputs[0]) if is_seen_through else producer

    def _can_outlast(self, value: Value) -> bool:
        """Not a view, which is slow to read or holds more memory, nor state, which is updated in
        place, nor a total that each reader adds up.
        """
        producer = self._producers[value]
        if producer.op is RESHAPE:
            return self._can_outlast(producer.inputs[0])
        return not (producer.op.view or producer.op in (LOAD, *COLLECTIVES))


def _inputs_of(members: list[Operation]) -> set[Value]:
    return {x for member in members for x in member.inputs} - {x.output for x in members}


def _is_cheap(member: Operation) -> bool:
    """Whether it takes less time than a trip to memory. Few calls of a function do."""
    if member.op is SIGMOID:
        return member.output.dtype == "float32"
    return member.op.elementwise and not _CALL.search(member.op.expression or "")
