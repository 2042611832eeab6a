"""Turns a partitioned program into one worker's: an op for each of its shards, in their shapes."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.schedule import is_joint
from dpt.ir.body import Body, body_of
from dpt.ir.dims import with_dim
from dpt.ir.placement import REPLICATED, Sharded
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import (
    ALL_REDUCE,
    CONSTANT,
    FEED,
    IS_FIRST_SHARD,
    IS_OWN_SHARD,
    LOAD,
    SHARD,
    STORE,
)
from dpt.ops.arithmetic import ADD
from dpt.ops.indexing import SCATTER_ADD
from dpt.ops.slicing import SLICE


def localize(
    program: Program, assignment: ShardAssignment, as_loop: Callable[[Operation], Operation]
) -> Program:
    """Between collectives each shard runs to its end before the next, so they can share memory."""
    localizer = Localizer(assignment.own_shards)
    partial_sums = {value for operation in program.of(ALL_REDUCE) for value in operation.inputs}
    totals: dict[tuple[Value, int], Value] = {}
    result = Program()
    waiting: defaultdict[int, list[Operation]] = defaultdict(list)

    def add_to_piece(value: Value, shard: int) -> None:
        part, key = localizer.part(value, shard), (value, shard // assignment.micro_batches)
        if key in totals:
            addends, part = (totals[key], part), part.replace(name=f"{part.name}.sum")
            waiting[shard].append(as_loop(Operation(ADD, addends, (part,))))
        totals[key] = part

    def run_shards() -> None:
        result.operations += [operation for shard in waiting.values() for operation in shard]
        waiting.clear()

    for operation in program:
        if is_joint(operation):
            run_shards()
            joint = localizer.for_all(operation)
            if operation.op is ALL_REDUCE:
                parts = [
                    totals[x, piece] for piece in assignment.own_pieces for x in operation.inputs
                ]
                joint = joint.replace(inputs=tuple(parts))
            result.operations.append(joint)
        elif is_replicated(operation):
            result.operations.append(operation)
        else:
            for shard in assignment.own_shards:
                waiting[shard].append(localizer.for_shard(operation, shard))
                for value in filter(partial_sums.__contains__, operation.outputs):
                    add_to_piece(value, shard)
            if len(assignment.own_shards) == 1:
                run_shards()
    run_shards()
    return result


def is_replicated(operation: Operation) -> bool:
    return all(value.placement == REPLICATED for value in operation.outputs or operation.inputs)


def part_name(name: str, shard: int) -> str:
    return f"{name}#{shard}"


class Localizer:
    def __init__(self, shards: Sequence[int]) -> None:
        self._shards = shards
        self._parts: dict[tuple[Value, int], Value] = {}

    def part(self, value: Value, shard: int) -> Value:
        if value.placement == REPLICATED:
            return value
        if (value, shard) not in self._parts:
            shape = value.shape
            if isinstance(placement := value.placement, Sharded):
                shape = with_dim(shape, placement.axis, placement.split[shard])
            self._parts[value, shard] = value.replace(
                name=part_name(value.name, shard), shape=shape
            )
        return self._parts[value, shard]

    def for_all(self, operation: Operation) -> Operation:
        """A collective or a check, which takes the inputs of all of this worker's shards."""
        parts = [self.part(value, shard) for shard in self._shards for value in operation.inputs]
        outputs = (self.part(x, shard) for shard in self._shards for x in operation.outputs)
        return operation.replace(inputs=tuple(parts), outputs=tuple(dict.fromkeys(outputs)))

    def for_shard(self, operation: Operation, shard: int) -> Operation:
        op, attrs = operation.op, operation.attrs
        inputs = tuple(self.part(value, shard) for value in operation.inputs)
        outputs = tuple(self.part(value, shard) for value in operation.outputs)
        if op is SHARD or op is FEED:
            placement = operation.output.placement
            assert isinstance(placement, Sharded)
            window = {"start": placement.span(shard).start, "length": placement.split[shard]}
            if op is SHARD:
                op, attrs = SLICE, {"axis": placement.axis, "step": 1}
            attrs = {**attrs, **window}
        elif op is IS_FIRST_SHARD:
            op, attrs = CONSTANT, {"value": np.array(shard == 0)}
        elif op is IS_OWN_SHARD:
            op, attrs = CONSTANT, {"value": np.arange(outputs[0].sizes[0]) == shard}
        elif op in (LOAD, STORE):
            attrs = {"name": part_name(attrs["name"], shard)}
        elif body := body_of(operation):
            attrs = {**attrs, "body": self._body_for_shard(body, shard)}
        elif op is SCATTER_ADD:
            attrs = {"rows": outputs[0].shape[0]}
        elif "shape" in attrs:
            attrs = {**attrs, "shape": outputs[0].shape}
        return operation.replace(op=op, inputs=inputs, outputs=outputs, attrs=attrs)

    def _body_for_shard(self, body: Body, shard: int) -> Body:
        return Body(
            [self.part(value, shard) for value in body.inputs],
            [x if is_replicated(x) else self.for_shard(x, shard) for x in body.work],
            [self.part(value, shard) for value in body.outputs],
        )
