"""Finds when each value needs memory, and what it may overwrite. No size bears on that."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dpt.compiler.fuse import writes_as_it_reads
from dpt.compiler.schedule import is_joint
from dpt.ir.dims import equal_shapes
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, CONSTANT, FEED, FETCH, FUSED, LOAD, STORE
from dpt.ops.checks import REQUIRE


@dataclass(frozen=True)
class Sharing:
    """What a host's workers keep once between them."""

    state: Collection[str] = ()
    operations: Collection[Operation] | None = None
    """Those whose results are common. None if the program stores none of that state."""
    streamed_from: float = math.inf
    """The bytes of the smallest bucket whose total is common."""


@dataclass
class Arena:
    """Values that take turns in one stretch of memory, in the order in which they begin."""

    values: list[Value] = field(default_factory=list)
    freed: list[list[int]] = field(default_factory=list)
    """For each, the positions of those that have just ended."""
    replaced: list[int | None] = field(default_factory=list)
    """For each, the position of the one that it is written over, if any."""


class Reducers(NamedTuple):
    """A program's all-reduces, and when their buckets may share memory."""

    openings: dict[Operation, int]
    """For each, how many precede the first write to its bucket: as many on every worker."""
    streamed_from: float
    reuse: bool


@dataclass
class Lifetimes:
    """The first three are those of a `BufferAssignment`."""

    owners: dict[Value, Value]
    state: dict[Value, str]
    updates: set[Operation]
    reducers: Reducers
    own: list[Arena]
    common: list[Arena]


def find_lifetimes(
    program: Program,
    reuse: bool,
    defers_checks: bool = False,
    sharing: Sharing | None = None,
    is_apart: Callable[[Value], bool] = lambda _: False,
) -> Lifetimes:
    """With `defers_checks` only loops write state, since only they heed a failed check.

    A worker's own values that `is_apart` lie before the others, whose sizes thus cannot move them.
    """
    return _Finder(program, reuse, defers_checks, sharing or Sharing(), is_apart).lifetimes


class _Finder:
    def __init__(
        self,
        program: Program,
        reuse: bool,
        defers_checks: bool,
        sharing: Sharing,
        is_apart: Callable[[Value], bool],
    ) -> None:
        self._reuse, self._defers_checks = reuse, defers_checks
        self._sharing, self._common = sharing, sharing.operations or ()
        self._owner: dict[Value, Value] = {}
        self._last_use: dict[Value, int] = {}
        self._updates: set[Operation] = set()
        self._find_last_uses(program)
        self._place_state(program)
        self._bucketed = {self._owner[x] for each in program.of(ALL_REDUCE) for x in each.inputs}
        own = {x for x in program if x not in self._common}
        self.lifetimes = Lifetimes(
            self._owner,
            self._state,
            self._updates,
            Reducers(self._opening_rounds(program), sharing.streamed_from, reuse),
            self._arenas(program, own, is_apart),
            self._arenas(program, self._common, lambda _: False) if self._common else [],
        )

    def _find_last_uses(self, program: Program) -> None:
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

    def _opening_rounds(self, program: Program) -> dict[Operation, int]:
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
        self._state = {value: name for name, value in loaded.items()}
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
                    self._updates.add(operation)
                    is_shared = stored[value] in self._sharing.state
                    if position > shared_commit and is_shared == (operation in self._common):
                        self._state[value] = stored[value]

    def _arenas(
        self, program: Program, makers: Collection[Operation], is_apart: Callable[[Value], bool]
    ) -> list[Arena]:
        """For the results of `makers`: of scalars, of values that lie apart, and of the rest."""
        scalars, apart, rest = _Occupancy(), _Occupancy(), _Occupancy()
        for feed in program.of(FEED):  # all are written before the first operation
            if feed in makers and not (value := feed.output).is_dynamic:
                (apart if is_apart(value) else rest).add(value, self._last_use[value])
        for position, operation in enumerate(program):
            if operation not in makers or not computes(operation):
                continue
            spare = list(operation.inputs) if self._reuse else []
            for value in operation.outputs:
                if value in self._state or value in self._bucketed or value.is_dynamic:
                    continue
                # They are not worth reusing, and that would keep a GPU's loops from overlapping.
                if not value.shape:
                    scalars.add(value, self._last_use[value])
                    continue
                occupancy = apart if is_apart(value) else rest
                own = (x for x in spare if x in occupancy.positions)
                ended = (x for x in own if self._can_replace(x, value, operation, position))
                if old := next(ended, None):
                    spare.remove(old)
                occupancy.add(value, self._last_use[value], position if self._reuse else 0, old)
        return [scalars.arena, apart.arena, rest.arena]

    def _can_replace(self, old: Value, new: Value, operation: Operation, position: int) -> bool:
        """A loop reads each element before writing it, so it may overwrite an input it ends."""
        if self._last_use[old] != position or old.dtype != new.dtype:
            return False
        if tables := operation.attrs.get("tables"):
            may_overwrite = old is operation.inputs[tables[operation.outputs.index(new)]]
        elif operation.op is FUSED:
            may_overwrite = writes_as_it_reads(operation, new)
        else:
            may_overwrite = operation.op.updates and old is operation.inputs[0]
        reads = [x for x in operation.inputs if self._owner[x] is old]
        return may_overwrite and reads == [old] and equal_shapes(old.shape, new.shape)


class _Occupancy:
    """An arena that is being filled."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.positions: dict[Value, int] = {}
        self._ending: list[tuple[int, int]] = []  # a heap of last uses and positions
        self._replaced: set[int | None] = set()

    def add(self, value: Value, last_use: int, now: int = 0, old: Value | None = None) -> None:
        """Those that were last used before `now` make room."""
        freed = []
        while self._ending and self._ending[0][0] < now:
            if (ended := heapq.heappop(self._ending)[1]) not in self._replaced:
                freed.append(ended)
        self._replaced.add(replaced := self.positions[old] if old else None)
        position = self.positions[value] = len(self.positions)
        heapq.heappush(self._ending, (last_use, position))
        self.arena.values.append(value)
        self.arena.freed.append(freed)
        self.arena.replaced.append(replaced)


def computes(operation: Operation) -> bool:
    """Whether it writes its outputs to memory that it is given."""
    return not operation.is_view and operation.op not in (FEED, LOAD, CONSTANT, ALL_REDUCE)
