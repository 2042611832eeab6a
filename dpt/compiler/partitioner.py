"""Gives every value a placement, and inserts a collective wherever one has to change.

Placements flow forward from the feeds: each op follows one of its declared cuts if it can. They
also flow backward on demand: a Replicated value that is wanted in shards is computed in shards.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.ragged import Splits
from dpt.compiler.scans import outer_placements, partition_body
from dpt.ir.body import with_body
from dpt.ir.dims import Shape, SizeDict
from dpt.ir.op import Cut, Linear
from dpt.ir.placement import PARTIAL, REPLICATED, Partial, Placement, Sharded
from dpt.ir.program import Operation, Program, Value
from dpt.ir.roles import Role
from dpt.ir.structural import (
    ALL_GATHER,
    ALL_REDUCE,
    CONSTANT,
    FEED,
    FETCH,
    IS_FIRST_SHARD,
    IS_OWN_SHARD,
    LOAD,
    SHARD,
    STORE,
)
from dpt.ops.casting import SETTLE
from dpt.ops.found_sizes import COUNT
from dpt.ops.logic import WHERE
from dpt.ops.random import RANDOM
from dpt.ops.reductions import SUM
from dpt.ops.scan import SCAN, narrowed
from dpt.ops.shapes import BROADCAST_TO, RESHAPE
from dpt.ops.terms import TERMS
from dpt.tensor.dtypes import bool_

_DEEPEST_DEMAND = 100  # beyond this many ops back, slicing the whole value will do


class Sharding(NamedTuple):
    """The placements with which an operation runs."""

    inputs: Sequence[Placement]
    outputs: Sequence[Placement]


class Partitioner:
    """Places one operation at a time. It looks ahead in `program`, which may be empty."""

    def __init__(
        self,
        program: Program,
        assignment: ShardAssignment,
        presplit: Mapping[str, Placement],
        batches: Mapping[int, Sharded],
        sharded_state: Collection[str] = (),
    ) -> None:
        self._assignment, self._presplit, self._batches = assignment, presplit, batches
        self._sharded_state = sharded_state if assignment.shards > 1 else ()
        self._consumers = program.consumers()
        self._producers: dict[Value, Operation] = {}
        self._result = Program()
        self._splits = Splits()
        self._versions: dict[tuple[Value, Placement], Value] = {}
        self._home: dict[Value, Placement] = {}
        """The placement in which each value is computed, unless another is asked for."""
        self._state: dict[str, Placement] = {}
        self._summed: defaultdict[int, SizeDict[Shape, Sharded]] = defaultdict(SizeDict)
        """How the input of each sum lay, by the sum's sequence number and that input's shape."""

    def take(self) -> list[Operation]:
        """The operations emitted since the last call."""
        emitted, self._result = self._result, Program()
        return emitted.operations

    def home_of(self, value: Value) -> Placement:
        return self._home[value]

    def placed(self, value: Value, placement: Placement) -> Value:
        user = Operation(FETCH, (value,), (), source=self._producers[value].source)
        return self._obtain(value, placement, user)

    def whole(self, value: Value) -> Value:
        return self.placed(value, REPLICATED)

    def place(self, operation: Operation) -> None:
        op, name = operation.op, operation.attrs.get("name", "")
        samples = self._batches.get(operation.attrs.get("samples", 0))
        if op is FEED and samples and operation.attrs["rows"]:
            operation = operation.replace(attrs={**operation.attrs, "split": samples})
        self._producers |= dict.fromkeys(operation.outputs, operation)
        if op is SETTLE:
            whole = self._obtain(operation.inputs[0], REPLICATED, operation)
            self._versions[operation.output, REPLICATED] = whole
            self._home[operation.output] = REPLICATED
            return
        if op is SCAN:
            self._place_scan(operation)
            return
        is_count = op is COUNT and operation.outputs[0].is_dynamic
        if is_count and isinstance(rows := self._home[operation.inputs[0]], Sharded):
            self._count_by_shard(operation, rows)
            return
        if op is FEED and name in self._presplit:
            sharding = Sharding((), [self._presplit[name]])
        elif op is LOAD and name in self._sharded_state and operation.output.shape:
            sharding = Sharding(
                (), [self._state.setdefault(name, self._share_of(operation.output))]
            )
        elif op is TERMS and operation.attrs["count"] == self._assignment.shards > 1:
            sharding = Sharding([PARTIAL], [self._share_of(operation.output)])
            operation = operation.replace(op=RESHAPE, attrs={"shape": operation.output.shape})
        elif op is STORE and name in self._sharded_state and operation.inputs[0].shape:
            sharding = Sharding([self._state.get(name) or self._share_of(operation.inputs[0])], ())
        elif op is STORE:
            sharding = Sharding([REPLICATED], ())
        else:
            sharding = self._as_partial(operation) or self._cheapest(operation)
        self._emit(operation, sharding)
        for value, placement in zip(operation.outputs, sharding.outputs, strict=True):
            is_free = placement == REPLICATED and value.shape
            self._home[value] = self._preferred(operation, value) if is_free else placement
        if operation.op is SUM and isinstance(sharding.inputs[0], Sharded):
            self._summed[operation.sequence_number][operation.inputs[0].shape] = sharding.inputs[0]

    def _place_scan(self, scan: Operation) -> None:
        """What comes out Replicated gets a scan of its own, since an op runs whole or in shards."""
        body = partition_body(
            scan,
            [self._home[value] for value in scan.inputs],
            lambda body, feeds: Partitioner(body, self._assignment, feeds, self._batches),
        )
        pairs = zip(scan.outputs, body.outputs if body else (), strict=False)
        in_shards = {value for value, inner in pairs if inner.placement != REPLICATED}
        homes: dict[Value, Placement] = dict.fromkeys(scan.outputs, REPLICATED)
        if (whole := narrowed(scan, homes.keys() - in_shards)).outputs:
            inputs, outputs = [REPLICATED] * len(whole.inputs), [REPLICATED] * len(whole.outputs)
            self._emit(whole, Sharding(inputs, outputs))
        if body and in_shards:
            scan = narrowed(with_body(scan, body), in_shards)
            attrs, inner = scan.attrs, scan.attrs["body"]
            taken = outer_placements(inner.inputs, attrs["carries"], attrs["input_axes"])
            given = outer_placements(inner.outputs, attrs["carries"], attrs["output_axes"])
            # Each shard also ends with its own copy of a Replicated carry, which nothing reads.
            own = tuple(y if y in in_shards else y.replace() for y in scan.outputs)
            given = [PARTIAL if placement == REPLICATED else placement for placement in given]
            self._emit(scan.replace(outputs=own), Sharding(taken, given))
            homes.update(zip(own, given, strict=True))
        self._home |= homes

    def _count_by_shard(self, count: Operation, rows: Sharded) -> None:
        """Tell all workers each shard's count, so that what it selects can stay where it is."""
        add, source, (total,) = self._result.add, count.source, count.attrs["dims"]
        counts, shards = self._obtain(count.inputs[0], rows, count), (len(rows.split),)
        own = add(SUM, [counts], Value("own", (1,), counts.dtype, PARTIAL), source, axes=(0,))
        is_own = add(IS_OWN_SHARD, (), Value("is_own", shards, bool_, PARTIAL))
        each = Value("counts", shards, counts.dtype, PARTIAL)
        add(WHERE, [is_own, own, self._zero(counts)], each, source)
        whole = add(ALL_REDUCE, [each], each.replace(placement=REPLICATED), source, cause="a size")
        dims = (total, *self._splits.add_tokens(total, rows).split)
        outputs = tuple(Value(str(dim), (0, dim), bool_, REPLICATED) for dim in dims)
        self._result.operations.append(
            count.replace(inputs=(whole,), outputs=outputs, attrs={"dims": dims})
        )

    def _zero(self, like: Value) -> Value:
        zero = Value("zero", (), like.dtype, REPLICATED)
        return self._result.add(CONSTANT, (), zero, value=np.zeros((), like.dtype))

    def _preferred(self, operation: Operation, value: Value) -> Placement:
        """Where to continue from a value that can be had whole or in shards at no cost."""
        op = operation.op
        if op is FEED and "split" in operation.attrs:
            samples = operation.attrs["split"]
            tokens = self._splits.add_tokens(operation.attrs["tokens"], samples)
            return tokens if operation.attrs["part"] == "tokens" else samples
        if op is RANDOM and value.is_dynamic:
            return REPLICATED  # until something that is sharded asks for it
        if op is RANDOM or (op is FEED and operation.attrs["rows"]):
            return self._batches.get(value.sizes[0], REPLICATED)
        if op is BROADCAST_TO:  # a sum's gradient lies as its input did
            return self._summed[operation.sequence_number].get(value.shape, REPLICATED)
        return REPLICATED

    def _share_of(self, state: Value) -> Sharded:
        """By rows, unless it is used a few rows at a time, which any shard might have."""
        by_columns = any(user.op.updates for user in self._consumers[state])
        axis = len(state.shape) - 1 if by_columns else 0
        return self._assignment.split(state.sizes[axis], axis)

    def _emit(self, operation: Operation, sharding: Sharding, depth: int = 0) -> None:
        inputs = tuple(
            self._obtain(value, placement, operation, depth)
            for value, placement in zip(operation.inputs, sharding.inputs, strict=True)
        )
        outputs = tuple(map(self._new_version, operation.outputs, sharding.outputs))
        self._result.operations.append(operation.replace(inputs=inputs, outputs=outputs))

    def _new_version(self, value: Value, placement: Placement) -> Value:
        name = value.name + "'" if value in self._home else value.name
        self._versions[value, placement] = value.replace(name=name, placement=placement)
        return self._versions[value, placement]

    # Choosing how an operation runs.

    def _as_partial(self, operation: Operation) -> Sharding | None:
        """Put off the sum over shards, if the op is linear in the inputs that still need it."""
        op, inputs = operation.op, operation.inputs
        partial = [self._is_partial(value) for value in inputs]
        if not any(partial) or op.linear is None or operation.output.is_dynamic:
            return None
        if any(isinstance(self._home[value], Sharded) for value in inputs):
            return None
        if operation.output.nbytes > sum(x.nbytes for x in inputs if self._is_partial(x)):
            return None
        if op.linear is Linear.JOINTLY:
            fits = all(partial) or self._is_addend(operation.output)
            return Sharding([PARTIAL] * len(inputs), [PARTIAL]) if fits else None
        if sum(partial) > 1 or (op.linear is Linear.IN_FIRST and not partial[0]):
            return None
        return Sharding(
            [PARTIAL if is_partial else REPLICATED for is_partial in partial], [PARTIAL]
        )

    def _is_partial(self, value: Value) -> bool:
        return self._home[value] == PARTIAL and (value, REPLICATED) not in self._versions

    def _is_addend(self, value: Value) -> bool:
        """Whether its only use is in another sum, where it may meet another Partial."""
        users = self._consumers[value]
        if len(users) != 1:
            return False
        op = users[0].op
        return op is TERMS or (op.linear is Linear.JOINTLY and len(users[0].inputs) > 1)

    def _cheapest(self, operation: Operation) -> Sharding:
        """The one that gathers least; among equals, a sharded one, and then one with no sum."""
        shardings = [
            sharding
            for cut in self._cuts(operation)
            for home in self._anchors(operation, cut)
            if (sharding := self._follow(operation, cut, home))
            # Cutting up a whole table to update a few rows would mean gathering it afterwards.
            if not operation.op.updates or self._home[operation.inputs[0]] == sharding.outputs[0]
        ]
        shardings.sort(key=lambda sharding: PARTIAL in sharding.outputs)
        shardings.append(
            Sharding([REPLICATED] * len(operation.inputs), [REPLICATED] * len(operation.outputs))
        )
        return min(shardings, key=lambda sharding: self._bytes_gathered(operation, sharding))

    def _anchors(self, operation: Operation, cut: Cut) -> Collection[Sharded]:
        """How the inputs that are cut that way already lie, once each."""
        return dict.fromkeys(
            home
            for value, axis in zip(operation.inputs, cut.inputs, strict=True)
            if isinstance(home := self._home[value], Sharded) and home.axis == axis
        )

    def _bytes_gathered(self, operation: Operation, sharding: Sharding) -> int:
        return sum(
            value.nbytes
            for value, placement in zip(operation.inputs, sharding.inputs, strict=True)
            if isinstance(self._home[value], Sharded)
            and (value, placement) not in self._versions
            and (value, REPLICATED) not in self._versions
        )

    def _cuts(self, operation: Operation) -> Iterator[Cut]:
        if operation.op.cuts:
            result = operation.outputs if operation.op.several else operation.output
            yield from operation.op.cuts(result, *operation.inputs, **operation.attrs)

    def _follow(self, operation: Operation, cut: Cut, anchor: Sharded) -> Sharding | None:
        """The sharding that divides every cut axis as `anchor` implies, if there is one."""
        if cut.by_sample and not operation.is_dynamic:
            return None  # a ragged constant, whose samples were never split
        placements: list[Placement] = []
        values = (*operation.inputs, *operation.outputs)
        for value, axis in zip(values, (*cut.inputs, *cut.outputs), strict=True):
            if axis == PARTIAL and value.is_dynamic:
                return None  # it would not fit a bucket
            if axis is None or isinstance(axis, Partial):
                placements.append(REPLICATED if axis is None else PARTIAL)
            elif split := self._splits.derive(anchor.split, value.shape[axis], cut.by_sample):
                placements.append(Sharded(axis, split))
            else:
                return None
        return Sharding(placements[: len(cut.inputs)], placements[len(cut.inputs) :])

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
        zero, once = self._zero(value), self._new_version(value, wanted)
        return self._result.add(WHERE, [first, whole, zero], once, user.source)

    def _recompute(self, value: Value, wanted: Sharded, depth: int) -> bool:
        """Compute just the shards of a Replicated value. If unused, the whole is pruned."""
        producer = self._producers[value]
        if (value, REPLICATED) not in self._versions or depth > _DEEPEST_DEMAND:
            return False
        if (
            producer.op is FEED
            and wanted.axis == 0
            and producer.attrs["name"] not in self._presplit
        ):
            self._emit(producer, Sharding((), [wanted]))
            return True
        if not all((x, REPLICATED) in self._versions for x in producer.inputs):
            return False
        for cut in self._cuts(producer):
            if cut.outputs == (wanted.axis,) and (sharding := self._follow(producer, cut, wanted)):
                self._emit(producer, sharding, depth + 1)
                return True
        return False


def _cause(user: Operation) -> str:
    """For `explain` alone."""
    named = {"settle": "the optimizer", "fetch": "a result", "require": "a check"}
    named |= dict.fromkeys(["distinct", "rank", "unbag"], "a sparse gradient")
    if user.type == "store":
        return f"the new value of {user.attrs['name']}"
    if user.type == "settle" and user.inputs[0].role is not Role.GRADIENT:
        return "a size" if user.output.dtype.kind in "iu" else "a batch's statistics"
    return named.get(user.type, user.type)
