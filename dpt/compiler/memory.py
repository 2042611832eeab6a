"""Decides where each value of a shard's program lives. This is the only pass that overwrites."""

import bisect
import heapq
import itertools
import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from dpt.compiler.fuse import reduction_of
from dpt.compiler.schedule import is_joint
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


@dataclass(frozen=True)
class Sharing:
    """What a host's workers keep once between them."""

    state: Collection[str] = ()
    operations: Collection[Operation] | None = None
    """Those whose results are common. None if the program stores none of that state."""
    streamed_from: float = math.inf
    """The bytes of the smallest bucket whose total is common."""


def plan_memory(
    program: Program, reuse: bool, defers_checks: bool = False, sharing: Sharing | None = None
) -> BufferAssignment:
    """With `defers_checks` only loops write state, since only they heed a failed check."""
    return _Planner(program, reuse, defers_checks, sharing or Sharing()).plan


class _Planner:
    def __init__(
        self, program: Program, reuse: bool, defers_checks: bool, sharing: Sharing
    ) -> None:
        self.plan = BufferAssignment()
        self._reuse, self._defers_checks = reuse, defers_checks
        self._sharing, self._common = sharing, sharing.operations or ()
        self._owner = self.plan.owners
        self._last_use: dict[Value, int] = {}
        self._find_lifetimes(program)
        self._fill_buckets(program)
        self._place_state(program)
        plan, own = self.plan, [x for x in program if x not in self._common]
        plan.scratch_bytes = self._place_scratch(program, set(own), plan.scratch, 0)
        if common := self._common:
            plan.common_bytes = self._place_scratch(program, common, plan.common, plan.common_bytes)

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
        plan, gaps, reducers = self.plan, _Gaps(), program.of(ALL_REDUCE)
        sizes = {reducer: sum(map(padded_bytes, reducer.outputs)) for reducer in reducers}
        streamed = [x for x in reducers if sizes[x] >= self._sharing.streamed_from]
        opened = self._opening_rounds(program) if streamed else dict.fromkeys(reducers, 0)
        round_of = {reducer: i for i, reducer in enumerate(reducers)}
        for reducer in streamed:
            plan.streamed[reducer] = plan.common_bytes
            plan.common_bytes += sizes[reducer]
        for reducer in sorted(reducers, key=opened.__getitem__):
            while self._reuse and streamed and round_of[streamed[0]] < opened[reducer]:
                totalled = streamed.pop(0)
                gaps.give_back(plan.buckets[totalled].start, sizes[totalled])
            start = offset = gaps.take(sizes[reducer])
            for position, total in enumerate(reducer.outputs):
                for piece, part in enumerate(reducer.inputs[position :: len(reducer.outputs)]):
                    plan.bucketed[self._owner[part]] = piece, offset
                plan.totals[total] = offset
                offset += padded_bytes(total)
            plan.buckets[reducer] = slice(start, offset)
            plan.bucket_bytes = max(plan.bucket_bytes, offset)

    def _opening_rounds(self, program: Program) -> dict[Operation, int]:
        """How many all-reduces precede the first write to each bucket: as many on every worker."""
        rounds = itertools.accumulate(int(operation.op is ALL_REDUCE) for operation in program)
        made_in = {
            x: n for operation, n in zip(program, rounds, strict=True) for x in operation.outputs
        }
        return {
            reducer: min(made_in[self._owner[part]] for part in reducer.inputs)
            for reducer in program.of(ALL_REDUCE)
        }

    def _place_state(self, program: Program) -> None:
        """Write a new version over the old one if the step can no longer fail or need the old."""
        loaded = {load.attrs["name"]: load.output for load in program.of(LOAD)}
        self.plan.state = {value: name for name, value in loaded.items()}
        stored = {store.inputs[0]: store.attrs["name"] for store in program.of(STORE)}
        commit = max(
            (i for i, operation in enumerate(program) if operation.op in (ALL_REDUCE, REQUIRE)),
            default=-1,
        )
        shared_commit = commit
        if self._sharing.operations is not None:  # a divided update follows the all-gathers too
            shared_commit = max((i for i, x in enumerate(program) if is_joint(x)), default=-1)
        for position, operation in enumerate(program):
            may_write = operation.op is FUSED if self._defers_checks else computes(operation)
            if position <= commit or not may_write:
                continue
            for value in filter(stored.__contains__, operation.outputs):
                old = loaded.get(stored[value])
                if (
                    old is None
                    or self._last_use[old] < position
                    or self._can_replace(old, value, operation, position)
                ):
                    self.plan.updates.add(operation)
                    is_shared = stored[value] in self._sharing.state
                    if position > shared_commit and is_shared == (operation in self._common):
                        self.plan.state[value] = stored[value]

    def _place_scratch(
        self, program: Program, makers: Collection[Operation], offsets: dict[Value, int], end: int
    ) -> int:
        """Fill in `offsets`, from `end` on, for the results of `makers`. Returns the new end."""
        plan, gaps = self.plan, _Gaps()
        gaps.take(end)
        ending: list[
            tuple[int, int, Value]
        ] = []  # a heap of last use, a serial number and occupant
        replaced: set[Value] = set()
        scalars: list[Value] = []

        def occupy(value: Value, old: Value | None = None) -> None:
            nonlocal end
            size = padded_bytes(value)
            start = offsets[value] = offsets[old] if old else gaps.take(size)
            end = max(end, start + size)
            heapq.heappush(ending, (self._last_use[value], len(offsets), value))

        for feed in program.of(FEED):  # all are written before the first operation
            if feed in makers and not feed.output.is_dynamic:
                occupy(feed.output)
        for position, operation in enumerate(program):
            if operation not in makers or not computes(operation):
                continue
            while self._reuse and ending and ending[0][0] < position:
                if (ended := heapq.heappop(ending)[2]) not in replaced:
                    gaps.give_back(offsets[ended], padded_bytes(ended))
            spare = [x for x in operation.inputs if self._reuse and x in offsets]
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
            offsets[value] = end
            end += padded_bytes(value)
        return end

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


def computes(operation: Operation) -> bool:
    """Whether it writes its outputs to memory that it is given."""
    return not operation.is_view and operation.op not in (FEED, LOAD, CONSTANT, ALL_REDUCE)


def padded_bytes(value: Value) -> int:
    return -(-value.nbytes // ALIGNMENT) * ALIGNMENT
