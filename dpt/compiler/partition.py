"""Gives every value a placement, and inserts a collective wherever one has to change.

Placements flow forward from the feeds: each op follows one of its declared cuts if it can. They
also flow backward on demand: a Replicated value that is wanted in shards is computed in shards.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpt.compiler.specialize import prune
from dpt.ir.dims import Shape
from dpt.ir.op import Cut, Linear
from dpt.ir.placement import PARTIAL, REPLICATED, Partial, Placement, Sharded, deal
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, CONSTANT, FEED, IS_FIRST_SHARD, SHARD
from dpt.ops.casting import SETTLE
from dpt.ops.logic import WHERE
from dpt.ops.random import RANDOM
from dpt.ops.reductions import SUM
from dpt.ops.shapes import BROADCAST_TO
from dpt.tensor.dtypes import bool_

_DEEPEST_DEMAND = 100  # beyond this many ops back, slicing the whole value will do


class Layout(NamedTuple):
    """The placements with which an operation runs."""

    inputs: Sequence[Placement]
    output: Placement


def partition(program: Program, shards: int, dealt: Mapping[str, Sharded]) -> Program:
    """`dealt` names the feeds that arrive in shards. All shards can read the others whole."""
    splits = {sum(placement.split): placement for placement in dealt.values()}
    weights: Counter[int] = Counter()
    for feed in program.of(FEED):
        if shards > 1 and feed.attrs["rows"] and feed.output.shape and feed.output.nbytes:
            weights[feed.output.sizes[0]] += feed.output.nbytes
    batches = {rows: splits.get(rows) or deal(rows, shards) for rows in weights}
    best = _Partitioner(program, dealt, batches).run()

    # An array of some other length may be a second batch, or it may be a table of class weights.
    for rows, _ in weights.most_common()[0 if dealt else 1 :]:
        if rows not in splits and best.of(ALL_GATHER):
            others = {count: split for count, split in batches.items() if count != rows}
            trial = _Partitioner(program, dealt, others).run()
            if len(trial.of(ALL_GATHER)) < len(best.of(ALL_GATHER)):
                best, batches = trial, others
    return best


class _Partitioner:
    def __init__(
        self, program: Program, dealt: Mapping[str, Sharded], batches: Mapping[int, Sharded]
    ) -> None:
        self._program = program
        self._dealt = dealt
        self._batches = batches
        self._producers = program.producers()
        self._consumers = program.consumers()
        self._result = Program()
        self._versions: dict[tuple[Value, Placement], Value] = {}
        self._home: dict[Value, Placement] = {}
        """The placement in which each value is computed, unless another is asked for."""
        self._summed: dict[tuple[str, Shape], Sharded] = {}

    def run(self) -> Program:
        for operation in self._program:
            self._place(operation)
        return _reducing_early(prune(self._result))

    def _place(self, operation: Operation) -> None:
        if operation.op is SETTLE:
            whole = self._obtain(operation.inputs[0], REPLICATED, operation)
            self._versions[operation.output, REPLICATED] = whole
            self._home[operation.output] = REPLICATED
            return
        if operation.op is FEED and operation.attrs["name"] in self._dealt:
            layout = Layout((), self._dealt[operation.attrs["name"]])
        else:
            layout = self._as_partial(operation) or self._cheapest(operation)
        self._emit(operation, layout)
        for value in operation.outputs:
            self._home[value] = layout.output
            if layout.output == REPLICATED and value.shape:
                self._home[value] = self._preferred(operation)
        if operation.op is SUM and isinstance(layout.inputs[0], Sharded):
            self._summed[operation.source, operation.inputs[0].shape] = layout.inputs[0]

    def _preferred(self, operation: Operation) -> Placement:
        """Where to continue from a value that can be had whole or in shards at no cost."""
        op, value = operation.op, operation.output
        if op is RANDOM or (op is FEED and operation.attrs["rows"]):
            return self._batches.get(value.sizes[0], REPLICATED)
        if op is BROADCAST_TO:  # a sum's gradient has the sum's line, and lies as its input did
            return self._summed.get((operation.source, value.shape), REPLICATED)
        return REPLICATED

    def _emit(self, operation: Operation, layout: Layout, depth: int = 0) -> None:
        inputs = tuple(
            self._obtain(value, placement, operation, depth)
            for value, placement in zip(operation.inputs, layout.inputs, strict=True)
        )
        outputs = tuple(self._new_version(value, layout.output) for value in operation.outputs)
        self._result.operations.append(operation.replace(inputs=inputs, outputs=outputs))

    def _new_version(self, value: Value, placement: Placement) -> Value:
        name = value.name + "'" if value in self._home else value.name
        self._versions[value, placement] = value.replace(name=name, placement=placement)
        return self._versions[value, placement]

    # Choosing how an operation runs.

    def _as_partial(self, operation: Operation) -> Layout | None:
        """Put off the sum over shards, if the op is linear in the inputs that still need it."""
        op, inputs = operation.op, operation.inputs
        partial = [self._is_partial(value) for value in inputs]
        if not any(partial) or op.linear is None:
            return None
        if any(isinstance(self._home[value], Sharded) for value in inputs):
            return None
        if operation.output.nbytes > sum(x.nbytes for x in inputs if self._is_partial(x)):
            return None
        if op.linear is Linear.JOINTLY:
            fits = all(partial) or self._is_addend(operation.output)
            return Layout([PARTIAL] * len(inputs), PARTIAL) if fits else None
        if sum(partial) > 1 or (op.linear is Linear.IN_FIRST and not partial[0]):
            return None
        return Layout([PARTIAL if is_partial else REPLICATED for is_partial in partial], PARTIAL)

    def _is_partial(self, value: Value) -> bool:
        return self._home[value] == PARTIAL and (value, REPLICATED) not in self._versions

    def _is_addend(self, value: Value) -> bool:
        """Whether its only use is in another sum, where it may meet another Partial."""
        users = self._consumers[value]
        return len(users) == 1 and users[0].op.linear is Linear.JOINTLY and len(users[0].inputs) > 1

    def _cheapest(self, operation: Operation) -> Layout:
        """The layout that gathers least; among equals, a sharded one, and then one with no sum."""
        layouts = [
            layout
            for cut in self._cuts(operation)
            for value, axis in zip(operation.inputs, cut.inputs, strict=True)
            if isinstance(home := self._home[value], Sharded) and home.axis == axis
            if (layout := _follow(operation, cut, home))
        ]
        layouts.sort(key=lambda layout: layout.output == PARTIAL)
        layouts.append(Layout([REPLICATED] * len(operation.inputs), REPLICATED))
        return min(layouts, key=lambda layout: self._bytes_gathered(operation, layout))

    def _bytes_gathered(self, operation: Operation, layout: Layout) -> int:
        return sum(
            value.nbytes
            for value, placement in zip(operation.inputs, layout.inputs, strict=True)
            if isinstance(self._home[value], Sharded)
            and (value, placement) not in self._versions
            and (value, REPLICATED) not in self._versions
        )

    def _cuts(self, operation: Operation) -> Iterator[Cut]:
        if operation.op.cuts:
            yield from operation.op.cuts(operation.output, *operation.inputs, **operation.attrs)

    # Changing a value's placement.

    def _obtain(self, value: Value, wanted: Placement, user: Operation, depth: int = 0) -> Value:
        if (value, wanted) in self._versions:
            return self._versions[value, wanted]
        if wanted == REPLICATED:
            home = self._home[value]
            collective = ALL_REDUCE if home == PARTIAL else ALL_GATHER
            source, whole = self._versions[value, home], self._new_version(value, wanted)
            return self._result.add(collective, [source], whole, user.source, cause=_cause(user))
        if isinstance(wanted, Sharded) and self._recompute(value, wanted, depth):
            return self._versions[value, wanted]
        whole = self._obtain(value, REPLICATED, user)
        if isinstance(wanted, Sharded):
            return self._result.add(SHARD, [whole], self._new_version(value, wanted), user.source)
        first = self._result.add(IS_FIRST_SHARD, (), Value("is_first", (), bool_, PARTIAL))
        zero = Value("zero", (), value.dtype, REPLICATED)
        self._result.add(CONSTANT, (), zero, value=np.zeros((), value.dtype))
        once = self._new_version(value, wanted)
        return self._result.add(WHERE, [first, whole, zero], once, user.source)

    def _recompute(self, value: Value, wanted: Sharded, depth: int) -> bool:
        """Compute just the shards of a Replicated value. If unused, the whole is pruned."""
        producer = self._producers[value]
        if (value, REPLICATED) not in self._versions or depth > _DEEPEST_DEMAND:
            return False
        if producer.op is FEED and wanted.axis == 0 and producer.attrs["name"] not in self._dealt:
            self._emit(producer, Layout((), wanted))
            return True
        if not all((x, REPLICATED) in self._versions for x in producer.inputs):
            return False
        for cut in self._cuts(producer):
            if cut.output == wanted.axis and (layout := _follow(producer, cut, wanted)):
                self._emit(producer, layout, depth + 1)
                return True
        return False


def _follow(operation: Operation, cut: Cut, anchor: Sharded) -> Layout | None:
    """The layout that divides every cut axis in the proportions of `anchor`, if there is one."""
    total = sum(anchor.split)
    placements: list[Placement] = []
    values = (*operation.inputs, operation.output)
    for value, axis in zip(values, (*cut.inputs, cut.output), strict=True):
        if axis is None or isinstance(axis, Partial):
            placements.append(REPLICATED if axis is None else PARTIAL)
            continue
        size = value.sizes[axis]
        if not total or any(size * count % total for count in anchor.split):
            return None
        placements.append(Sharded(axis, tuple(size * count // total for count in anchor.split)))
    return Layout(placements[:-1], placements[-1])


def _reducing_early(program: Program) -> Program:
    """Move each all-reduce from where its total is first needed to where its parts are ready."""
    reducers = {operation.inputs[0]: operation for operation in program.of(ALL_REDUCE)}
    result = Program()
    for operation in program:
        if operation.op is not ALL_REDUCE:
            result.operations += [
                operation,
                *(reducers[x] for x in operation.outputs if x in reducers),
            ]
    return result


def _cause(user: Operation) -> str:
    named = {"settle": "the optimizer", "fetch": "a result", "require": "a check"}
    if user.type == "store":
        return f"the new value of {user.attrs['name']}"
    return named.get(user.type, user.type)
