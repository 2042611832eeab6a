"""Places the body of a scan, so that each shard runs all the steps with no word from the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from dpt.ir.body import Body, leading_to
from dpt.ir.dims import is_bound
from dpt.ir.placement import PARTIAL, REPLICATED, Placement, Sharded
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, COLLECTIVES, FETCH, SHARD
from dpt.ops.scan import time_axes


class BodyPartitioner(Protocol):
    def place(self, operation: Operation) -> None: ...
    def home_of(self, value: Value) -> Placement: ...
    def placed(self, value: Value, placement: Placement) -> Value: ...
    def take(self) -> list[Operation]: ...


NewPartitioner = Callable[[Program, Mapping[str, Placement]], BodyPartitioner]
"""(body, the placement of each feed by its name) -> a partitioner."""


def partition_body(
    scan: Operation, homes: Sequence[Placement], new_partitioner: NewPartitioner
) -> Body | None:
    """The body with placements, or None if it would need a collective, as a batch norm does.

    Its inputs start as they lie outside, and are moved until they lie as the body wants them.
    """
    body, carries = scan.attrs["body"], scan.attrs["carries"]
    axes = time_axes(carries, scan.attrs["input_axes"], len(scan.inputs))
    placements = list(map(_at_one_step, homes, axes))
    if not any(isinstance(placement, Sharded) for placement in placements):
        return None
    moved: set[int] = set()
    while True:
        partitioner = new_partitioner(body, {str(i): x for i, x in enumerate(placements)})
        for operation in body:
            if operation.op is not FETCH:
                partitioner.place(operation)
        homes = list(map(partitioner.home_of, body.outputs))
        inputs = list(map(partitioner.placed, body.inputs, placements))
        outputs = list(
            map(partitioner.placed, body.outputs, placements[:carries] + homes[carries:])
        )
        placed = Body(inputs, leading_to(outputs, partitioner.take()), outputs)
        # Each input moves at most once, so this ends. Those of a later kind may owe their need
        # to one of an earlier kind, so they wait for it.
        for wishes in (
            _carried(placed, homes[:carries]),
            _used_in_shards(placed, carries),
            _gathered(placed),
            _accumulated(placed, carries),
        ):
            if moves := {i: placement for i, placement in wishes if i not in moved}:
                break
        else:
            has_open_sum = any(y.placement == PARTIAL for y in outputs) and scan.is_dynamic
            return None if placed.of(*COLLECTIVES) or has_open_sum else placed
        moved.update(moves)
        placements = [moves.get(i, placement) for i, placement in enumerate(placements)]


def outer_placements(
    values: Sequence[Value], carries: int, axes: tuple[int, ...]
) -> list[Placement]:
    """Of a scan's inputs or outputs, from those of its body."""
    placements = []
    for value, axis in zip(values, time_axes(carries, axes, len(values)), strict=True):
        placement = value.placement
        assert placement is not None
        if isinstance(placement, Sharded) and axis is not None and placement.axis >= axis:
            placement = Sharded(placement.axis + 1, placement.split)
        placements.append(placement)
    return placements


def _at_one_step(home: Placement, time: int | None) -> Placement:
    if not isinstance(home, Sharded) or home.axis == time or not is_bound(home.split):
        return REPLICATED
    return home if time is None or home.axis < time else Sharded(home.axis - 1, home.split)


_Wishes = Iterable[tuple[int, Placement]]


def _carried(body: Body, homes: Sequence[Placement]) -> _Wishes:
    """A carry lies as a step leaves it, though it may start whole, as zeros do."""
    for position, (x, home) in enumerate(zip(body.inputs, homes, strict=False)):
        if isinstance(home, Sharded) and home != x.placement:
            yield position, home


def _used_in_shards(body: Body, carries: int) -> _Wishes:
    consumers = body.consumers()
    for position, x in enumerate(body.inputs[carries:], carries):
        if len(users := consumers[x]) == 1 and users[0].op is SHARD:
            assert users[0].output.placement is not None
            yield position, users[0].output.placement


def _gathered(body: Body) -> _Wishes:
    """Such as a table that only happens to have as many rows as the batch."""
    gathered = {gather.inputs[0] for gather in body.of(ALL_GATHER)}
    return ((position, REPLICATED) for position, x in enumerate(body.inputs) if x in gathered)


def _accumulated(body: Body, carries: int) -> _Wishes:
    """A running total of sums over the batch, such as a loss, can wait for its all-reduce."""
    for position, y in enumerate(body.outputs[:carries]):
        is_summed = any(x.op is ALL_REDUCE for x in leading_to([y], body.work))
        if is_summed and y.placement == REPLICATED and y.dtype.itemsize >= 4:
            yield position, PARTIAL
