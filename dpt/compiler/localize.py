"""Turns a partitioned program into that of one shard, whose values have the shard's own shapes."""

import numpy as np

from dpt.ir.dims import with_dim
from dpt.ir.placement import Sharded
from dpt.ir.program import Program, Value
from dpt.ir.structural import CONSTANT, IS_FIRST_SHARD, SHARD
from dpt.ops.slicing import SLICE


def localize(program: Program, shard: int) -> Program:
    result = Program()
    local: dict[Value, Value] = {}
    for operation in program:
        local |= {value: _part_of(value, shard) for value in operation.outputs}
        op, attrs = operation.op, operation.attrs
        if op is SHARD:
            placement = operation.output.placement
            assert isinstance(placement, Sharded)
            start, length = placement.span(shard).start, placement.split[shard]
            op, attrs = SLICE, {"axis": placement.axis, "start": start, "length": length, "step": 1}
        elif op is IS_FIRST_SHARD:
            op, attrs = CONSTANT, {"value": np.array(shard == 0)}
        elif "shape" in attrs:
            attrs = {**attrs, "shape": local[operation.output].shape}
        inputs = tuple(local[value] for value in operation.inputs)
        outputs = tuple(local[value] for value in operation.outputs)
        result.operations.append(
            operation.replace(op=op, inputs=inputs, outputs=outputs, attrs=attrs)
        )
    return result


def _part_of(value: Value, shard: int) -> Value:
    if not isinstance(placement := value.placement, Sharded):
        return value
    return value.replace(shape=with_dim(value.shape, placement.axis, placement.split[shard]))
