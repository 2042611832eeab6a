"""Lets a loop work on a table's rows where they lie, so that none is taken out and put back."""

from dataclasses import dataclass

from dpt.compiler.fuse import reduction_of
from dpt.compiler.specialize import prune
from dpt.ir.placement import REPLICATED
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FUSED
from dpt.ops.embedding import DISTINCT, PUT_ROWS, RANK
from dpt.ops.indexing import SCATTER_ADD, TAKE
from dpt.ops.sequences import UNBAG

_MOST_MERGED_ROWS = 2**32


@dataclass(frozen=True)
class Merging:
    """Marks a loop over rows whose last input has the tokens' ids, with their repeats."""

    position: int
    """Of the input that has a gradient for each token. The loop sees their sum for each id."""
    is_bag: bool
    """That input has one for each sample instead, and the last but one has the samples' lengths."""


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
    return _merge_in_updates(prune(result))


def _merge_in_updates(program: Program) -> Program:
    """A merged gradient that only its update reads is never written out, nor are its ids."""
    producers, consumers = program.producers(), program.consumers()

    def merging(loop: Operation) -> Operation:
        distinct = producers[loop.inputs[-1]] if loop.attrs.get("tables") else None
        if distinct is None or distinct.op is not DISTINCT:
            return loop
        by_row = [i for i, x in enumerate(loop.inputs[:-1]) if x.is_dynamic]
        if len(by_row) != 1:
            return loop
        merge = producers[loop.inputs[by_row[0]]]
        if merge.op not in (SCATTER_ADD, UNBAG):
            return loop
        gradients, ranks, *lengths = merge.inputs
        ids, rank, (rows, width) = distinct.inputs[0], producers[ranks], loop.outputs[0].sizes
        fits = (
            rank.op is RANK
            and rank.inputs == (ids, distinct.output)
            and set(consumers[distinct.output]) == {rank, loop}
            and (consumers[ranks], consumers[merge.output]) == ([merge], [loop])
            and merge.output.shape == (*distinct.output.shape, width)
            and gradients.dtype.char in "fd"
            and all(x.dtype == "int64" for x in (ids, *lengths))
            and all(x.placement == REPLICATED for x in (*merge.inputs, *loop.outputs))
            and 0 < rows < _MOST_MERGED_ROWS
            and width > 0
        )
        if not fits:
            return loop
        inputs = [gradients if x is merge.output else x for x in loop.inputs[:-1]]
        attrs = {**loop.attrs, "merging": Merging(by_row[0], bool(lengths))}
        return loop.replace(inputs=(*inputs, *lengths, ids), attrs=attrs)

    return prune(Program(map(merging, program)))
