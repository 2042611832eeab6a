"""Inserts a copy wherever an operation needs its input laid out in a way that it may not be.

The decisions follow from the program's structure, never from sizes, so they hold in every shard.
"""

from collections.abc import Callable

from dpt.compiler.fuse import domain_of
from dpt.compiler.tiles import BY_TILES
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, FUSED, REDUCE_SCATTER, SHARD
from dpt.ops.casting import COPY
from dpt.ops.convolution import CONVOLUTIONS
from dpt.ops.indexing import SCATTER_ADD, TAKE
from dpt.ops.linalg import PRODUCTS
from dpt.ops.patches import FOLD, UNFOLD
from dpt.ops.pooling import POOLINGS
from dpt.ops.resampling import RESAMPLINGS
from dpt.ops.scan import SCAN
from dpt.ops.shapes import RESHAPE, TRANSPOSE


def insert_copies(program: Program) -> Program:
    """Make reshapes free, matrices and images fit for their kernels, and buckets safe to fill."""
    producers, consumers = program.producers(), program.consumers()

    def is_dense(value: Value) -> bool:
        return not producers[value].op.view or producers[value].op is RESHAPE

    def is_matrix(value: Value) -> bool:
        producer = producers[value]
        return is_matrix(producer.inputs[0]) if producer.op is TRANSPOSE else is_dense(value)

    def is_unturned(value: Value) -> bool:
        return producers[value].op is not TRANSPOSE

    def is_private(value: Value) -> bool:
        producer = producers[value]
        if len(consumers[value]) > 1:
            return False
        if producer.op is RESHAPE and producer.is_view:
            return is_private(producer.inputs[0])
        return not producer.is_view

    demands = {RESHAPE: is_dense, ALL_REDUCE: is_private, REDUCE_SCATTER: is_private}
    demands |= dict.fromkeys((*PRODUCTS, BY_TILES), is_matrix)
    demands |= dict.fromkeys((*CONVOLUTIONS, *POOLINGS, *RESAMPLINGS, UNFOLD, FOLD, SCAN), is_dense)
    demands |= dict.fromkeys((TAKE, SCATTER_ADD), is_unturned)
    return _copying(
        program,
        lambda user, value: (
            user.op in demands and not value.is_dynamic and not demands[user.op](value)
        ),
        lambda value, copy, source: Operation(COPY, (value,), (copy,), source=source),
    )


def insert_summing_copies(program: Program, as_loop: Callable[[Operation], Operation]) -> Program:
    """If an all-reduce's sum is taken as it is read, only a loop over its shape can read it."""
    reduced = {value for operation in program.of(ALL_REDUCE) for value in operation.outputs}

    rows_of_reduced = [
        operation
        for operation in program.of(SHARD)
        if operation.inputs[0] in reduced and getattr(operation.output.placement, "axis", 0) == 0
    ]
    reduced.update(operation.output for operation in rows_of_reduced)

    def reads_through(user: Operation, value: Value) -> bool:
        if user in rows_of_reduced:  # still dense, and a worker that needs no more sums no more
            return True
        return user.op is FUSED and value.shape in ((), domain_of(user))

    return _copying(
        program,
        lambda user, value: value in reduced and not reads_through(user, value),
        lambda value, copy, source: as_loop(Operation(COPY, (value,), (copy,), source=source)),
    )


def _copying(
    program: Program,
    needs_copy: Callable[[Operation, Value], bool],
    copier: Callable[[Value, Value, str], Operation],
) -> Program:
    result = Program()
    for operation in program:
        copies = {
            value: value.replace(name=f"{value.name}.copy")
            for value in operation.inputs
            if needs_copy(operation, value)
        }
        result.operations += [copier(*pair, operation.source) for pair in copies.items()]
        inputs = tuple(copies.get(value, value) for value in operation.inputs)
        result.operations.append(operation.replace(inputs=inputs) if copies else operation)
    return result
