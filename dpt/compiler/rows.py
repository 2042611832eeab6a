"""Lets a loop work on a table's rows where they lie, so that none is taken out and put back."""

from dpt.compiler.fuse import reduction_of
from dpt.compiler.specialize import prune
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FUSED
from dpt.ops.embedding import PUT_ROWS
from dpt.ops.indexing import TAKE


def update_rows_in_place(program: Program) -> Program:
    """Such a loop has the ids as an extra last input. Its `tables` say, for each output, which
    input is the table that it is a new version of.
    """
    producers, consumers = program.producers(), program.consumers()

    def over_rows(loop: Operation) -> Operation | None:
        users = [user for value in loop.outputs for user in consumers[value]]
        if len(users) != len(loop.outputs) or any(user.op is not PUT_ROWS for user in users):
            return None
        ids = users[0].inputs[1]
        taken: dict[tuple[Value, ...], int] = {
            producers[value].inputs: position
            for position, value in enumerate(loop.inputs)
            if producers[value].op is TAKE
        }
        tables = [taken.get((put.inputs[0], ids)) for put in users]
        fits = reduction_of(loop) is None and all(
            put.inputs[1:] == (ids, rows) and len(rows.shape) == len(put.output.shape) == 2
            for put, rows in zip(users, loop.outputs, strict=True)
        )
        if not fits or None in tables or len(set(tables)) < len(tables):
            return None
        inputs = [producers[x].inputs[0] if i in tables else x for i, x in enumerate(loop.inputs)]
        return loop.replace(
            inputs=(*inputs, ids),
            outputs=tuple(put.output for put in users),
            attrs={**loop.attrs, "tables": tuple(tables)},
        )

    result = Program()
    defined: set[Value] = set()
    for operation in program:
        if defined.isdisjoint(operation.outputs):
            result.operations.append((operation.op is FUSED and over_rows(operation)) or operation)
            defined.update(result.operations[-1].outputs)
    return prune(result)
