"""Decides where each value of a shard's program lives. This is the only pass that overwrites."""

import bisect
import operator
import sys
from dataclasses import dataclass, field

from dpt.compiler.lifetimes import Arena, Lifetimes, Reducers, find_lifetimes
from dpt.ir.program import Operation, Program, Value
from dpt.tensor.device import ALIGNMENT


@dataclass
class BufferAssignment:
    """Constants and views need no place, and dynamic values get theirs as they are computed."""

    owners: dict[Value, Value] = field(default_factory=dict)
    """The value whose memory each one is a view of; itself if it has memory of its own."""
    state: dict[Value, str] = field(default_factory=dict)
    """Values that are the named state itself: loaded from it, or computed straight into it."""
    updates: set[Operation] = field(default_factory=set)
    """The operations that compute straight into state, or would if that were not shared."""
    bucketed: dict[Value, tuple[int, int]] = field(default_factory=dict)
    """Which of the worker's pieces it belongs to, and its offset in that piece's buckets."""
    totals: dict[Value, int] = field(default_factory=dict)
    """For the results of an all-reduce, the offsets of what they are the totals of."""
    scratch: dict[Value, int] = field(default_factory=dict)
    buckets: dict[Operation, slice] = field(default_factory=dict)
    bucket_bytes: int = 0
    scratch_bytes: int = 0
    common: dict[Value, int] = field(default_factory=dict)
    """Offsets in the scratch memory that a host's workers have in common."""
    streamed: dict[Operation, int] = field(default_factory=dict)
    """The buckets that are totalled into that memory at once, so that their own can be reused."""
    common_bytes: int = 0


def plan_memory(program: Program, reuse: bool) -> BufferAssignment:
    return finish_assignment(*begin_assignment(find_lifetimes(program, reuse)))


def begin_assignment(lifetimes: Lifetimes) -> tuple[BufferAssignment, Arena, Reducers]:
    """Place what keeps its place when a step is resized. Returns that, and what is left."""
    plan = BufferAssignment(lifetimes.owners, lifetimes.state, lifetimes.updates)
    *settled, rest = lifetimes.own
    for arena in settled:
        plan.scratch_bytes = _fill_arena(arena, plan.scratch, plan.scratch_bytes)
    for arena in lifetimes.common:
        plan.common_bytes = _fill_arena(arena, plan.common, plan.common_bytes)
    return plan, rest, lifetimes.reducers


def finish_assignment(begun: BufferAssignment, rest: Arena, reducers: Reducers) -> BufferAssignment:
    plan = BufferAssignment(begun.owners, begun.state, begun.updates, scratch=dict(begun.scratch))
    plan.common, plan.common_bytes = begun.common, begun.common_bytes
    plan.scratch_bytes = _fill_arena(rest, plan.scratch, begun.scratch_bytes)
    _fill_buckets(plan, *reducers)
    return plan


def _fill_arena(arena: Arena, offsets: dict[Value, int], start: int) -> int:
    """Fill in `offsets`, from `start` on. Returns the arena's end."""
    gaps, sizes, starts = _Gaps(start), list(map(padded_bytes, arena.values)), list[int]()
    for size, freed, replaced in zip(sizes, arena.freed, arena.replaced, strict=True):
        for ended in freed:
            gaps.give_back(starts[ended], sizes[ended])
        starts.append(gaps.take(size) if replaced is None else starts[replaced])
    offsets.update(zip(arena.values, starts, strict=True))
    return max(map(operator.add, starts, sizes), default=start)


def _fill_buckets(
    plan: BufferAssignment, openings: dict[Operation, int], streamed_from: float, reuse: bool
) -> None:
    gaps, reducers = _Gaps(), list(openings)
    sizes = {reducer: sum(map(padded_bytes, reducer.outputs)) for reducer in reducers}
    streamed = [x for x in reducers if sizes[x] >= streamed_from]
    opened = openings if streamed else dict.fromkeys(reducers, 0)
    round_of = {reducer: i for i, reducer in enumerate(reducers)}
    for reducer in streamed:
        plan.streamed[reducer] = plan.common_bytes
        plan.common_bytes += sizes[reducer]
    for reducer in sorted(reducers, key=opened.__getitem__):
        while reuse and streamed and round_of[streamed[0]] < opened[reducer]:
            totalled = streamed.pop(0)
            gaps.give_back(plan.buckets[totalled].start, sizes[totalled])
        start = offset = gaps.take(sizes[reducer])
        for position, total in enumerate(reducer.outputs):
            for piece, part in enumerate(reducer.inputs[position :: len(reducer.outputs)]):
                plan.bucketed[plan.owners[part]] = piece, offset
            plan.totals[total] = offset
            offset += padded_bytes(total)
        plan.buckets[reducer] = slice(start, offset)
        plan.bucket_bytes = max(plan.bucket_bytes, offset)


class _Gaps:
    """The free parts of scratch memory, by address. They stay few however much is in use."""

    def __init__(self, start: int = 0) -> None:
        self._spans = [(start, sys.maxsize**2)]

    def take(self, size: int) -> int:
        """The start of the first that is large enough."""
        for i, (start, stop) in enumerate(self._spans):
            if stop - start >= size:
                self._spans[i : i + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        raise AssertionError("the last has no end")

    def give_back(self, start: int, size: int) -> None:
        if not size:
            return
        spans, stop = self._spans, start + size
        i = bisect.bisect(spans, (start, stop))
        if spans[i][0] == stop:
            stop = spans.pop(i)[1]
        if i and spans[i - 1][1] == start:
            i -= 1
            start = spans.pop(i)[0]
        spans.insert(i, (start, stop))


def padded_bytes(value: Value) -> int:
    return -(-value.nbytes // ALIGNMENT) * ALIGNMENT
