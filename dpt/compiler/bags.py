"""Joins a lookup to the pooling after it, so that no vector is ever written out for each token."""

from dpt.compiler.specialize import prune
from dpt.ir.dims import product
from dpt.ir.program import Operation, Program, Value
from dpt.ops.indexing import SCATTER_ADD, TAKE
from dpt.ops.sequences import BAG, POOL, REPEAT, UNBAG


def join_bags(program: Program) -> Program:
    producers = program.producers()

    def joined(operation: Operation) -> Operation:
        if operation.op not in (POOL, SCATTER_ADD):
            return operation
        source, other = producers[operation.inputs[0]], operation.inputs[1]
        if operation.op is POOL and source.op is TAKE and _is_column(source.inputs[1]):
            return operation.replace(op=BAG, inputs=(*source.inputs, other))
        if operation.op is SCATTER_ADD and source.op is REPEAT and _is_column(other):
            pooled, lengths = source.inputs
            return operation.replace(op=UNBAG, inputs=(pooled, other, lengths))
        return operation

    return prune(Program(map(joined, program)))


def _is_column(ids: Value) -> bool:
    return bool(ids.shape) and product(ids.shape[1:]) == 1
