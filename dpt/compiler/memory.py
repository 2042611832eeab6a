"""Decides where each value of a shard's program lives. This is the only pass that overwrites."""

import bisect
import heapq
import sys
from dataclasses import dataclass, field

from dpt.compiler.fuse import reduction_of
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, CONSTANT, FEED, FETCH, FUSED, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.tensor.device import ALIGNMENT


@dataclass
class BufferAssignment:
    """Constants and views need no place, and dynamic values get theirs as they are computed."""

    owners: dict[Value, Value] = field(default_factory=dict)
    """The value whose memory each one is a view of; itself if it has memory of its own."""
    state: dict[Value, str] = field(default_factory=dict)
    """Values that are the named state itself: loaded from it, or computed straight into it."""
    bucketed: dict[Value, tuple[int, int]] = field(default_factory=dict)
    """Which of the worker's pieces it belongs to, and its offset in that piece's buckets."""
    totals: dict[Value, int] = field(default_factory=dict)
    """For the results of an all-reduce, the offsets of what they are the totals of."""
    scratch: dict[Value, int] = field(default_factory=dict)
    buckets: dict[Operation, slice] = field(default_factory=dict)
    bucket_bytes: int = 0
    scratch_bytes: int = 0


def plan_memory(program: Program, reuse: bool, defers_checks: bool = False) -> BufferAssignment:
    """With `defers_checks` only loops write state, since only they heed a failed check."""
    return _Planner(program, reuse, defers_checks).plan


class _Planner:
    def __init__(self, program: Program, reuse: bool, defers_checks: bool) -> None:
        self.plan = BufferAssignment()
        self._reuse, self._defers_checks = reuse, defers_checks
        self._owner = self.plan.owners
        self._last_use: dict[Value, int] = {}
        self._find_lifetimes(program)
        self._fill_buckets(program)
        self._place_state(program)
        self._place_scratch(program)

    def _find_lifetimes(self, program: Program) -> None:
        end = len(program.operations)
        for position, operation in enumerate(program):
            for value in operation.inputs:
                owner = self._owner[value]
                use = end if operation.op in (FETCH, STORE) else position
                self._last_use[owner] = max(self._last_use[owner], use)
            for value in operation.outputs:
                self._owner[value] = (
                    self._owner[operation.inputs[0]] if operation.is_view else value
                )
                self._last_use[value] = position

    def _fill_buckets(self, program: Program) -> None:
        plan = self.plan
        for operation in program.of(ALL_REDUCE):
            start = plan.bucket_bytes
            for position, total in enumerate(operation.outputs):
                for piece, part in enumerate(operation.inputs[position :: len(operation.outputs)]):
                    plan.bucketed[self._owner[part]] = piece, plan.bucket_bytes
                plan.totals[total] = plan.bucket_bytes
                plan.bucket_bytes += padded_bytes(total)
            plan.buckets[operation] = slice(start, plan.bucket_bytes)

    def _place_state(self, program: Program) -> None:
        """Write a new version over the old one if the step can no longer fail or need the old."""
        loaded = {load.attrs["name"]: load.output for load in program.of(LOAD)}
        self.plan.state = {value: name for name, value in loaded.items()}
        stored = {store.inputs[0]: store.attrs["name"] for store in program.of(STORE)}
        commit = max(
            (i for i, operation in enumerate(program) if operation.op in (ALL_REDUCE, REQUIRE)),
            default=-1,
        )
        for position, operation in enumerate(program):
            may_write = operation.op is FUSED if self._defers_checks else _computes(operation)
            if position <= commit or not may_write:
                continue
            for value in filter(stored.__contains__, operation.outputs):
                old = loaded.get(stored[value])
                if (
                    old is None
                    or self._last_use[old] < position
                    or self._can_replace(old, value, operation, position)
                ):
                    self.plan.state[value] = stored[value]

    def _place_scratch(self, program: Program) -> None:
        plan, gaps = self.plan, _Gaps()
        ending: list[
            tuple[int, int, Value]
        ] = []  # a heap of last use, a serial number and occupant
        replaced: set[Value] = set()
        scalars: list[Value] = []

        def occupy(value: Value, old: Value | None = None) -> None:
            size = padded_bytes(value)
            start = plan.scratch[value] = plan.scratch[old] if old else gaps.take(size)
            plan.scratch_bytes = max(plan.scratch_bytes, start + size)
            heapq.heappush(ending, (self._last_use[value], len(plan.scratch), value))

        for feed in program.of(FEED):  # all are written before the first operation
            if not feed.output.is_dynamic:
                occupy(feed.output)
        for position, operation in enumerate(program):
            if not _computes(operation):
                continue
            while self._reuse and ending and ending[0][0] < position:
                if (ended := heapq.heappop(ending)[2]) not in replaced:
                    gaps.give_back(plan.scratch[ended], padded_bytes(ended))
            spare = [x for x in operation.inputs if self._reuse and x in plan.scratch]
            for value in operation.outputs:
                if value in plan.state or value in plan.bucketed or value.is_dynamic:
                    continue
                if not value.shape:
                    scalars.append(value)
                    continue
                old = next(
                    (x for x in spare if self._can_replace(x, value, operation, position)), None
                )
                if old:
                    spare.remove(old)
                    replaced.add(old)
                occupy(value, old)
        # They are not worth reusing, and sharing would keep a GPU from running loops side by side.
        for value in scalars:
            plan.scratch[value] = plan.scratch_bytes
            plan.scratch_bytes += padded_bytes(value)

    def _can_replace(self, old: Value, new: Value, operation: Operation, position: int) -> bool:
        """A loop reads each element before writing it, so it may overwrite an input it ends."""
        if tables := operation.attrs.get("tables"):
            may_overwrite = old is operation.inputs[tables[operation.outputs.index(new)]]
        elif operation.op is FUSED:
            may_overwrite = not (new is operation.outputs[-1] and reduction_of(operation))
        else:
            may_overwrite = operation.op.updates and old is operation.inputs[0]
        return (
            may_overwrite
            and self._last_use[old] == position
            and (old.shape, old.dtype) == (new.shape, new.dtype)
            and [x for x in operation.inputs if self._owner[x] is old] == [old]
        )


class _Gaps:
    """The free parts of scratch memory, by address. They stay few however much is in use."""

    def __init__(self) -> None:
        self._spans = [(0, sys.maxsize**2)]

    def take(self, size: int) -> int:
        """The start of the first that is large enough."""
        i = next(i for i, (start, stop) in enumerate(self._spans) if stop - start >= size)
        start, stop = self._spans[i]
        self._spans[i : i + 1] = [(start + size, stop)] if start + size < stop else []
        return start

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


def _computes(operation: Operation) -> bool:
    """Whether it writes its outputs to memory that it is given."""
    return not operation.is_view and operation.op not in (FEED, LOAD, CONSTANT, ALL_REDUCE)


def padded_bytes(value: Value) -> int:
    return -(-value.nbytes // ALIGNMENT) * ALIGNMENT
