"""Partitions a whole program: decides which of its feeds are batches, and places every op."""

from collections.abc import Collection, Mapping

from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.partitioner import Partitioner
from dpt.compiler.specialize import prune
from dpt.ir.dims import SizeDict
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, FEED


def partition(
    program: Program,
    assignment: ShardAssignment,
    presplit: Mapping[str, Sharded],
    sharded_state: Collection[str] = (),
) -> Program:
    """`presplit` names the feeds that arrive in shards. All shards can read the others whole."""
    presplit = {name: assignment.refine(placement) for name, placement in presplit.items()}

    def attempt(batches: Mapping[int, Sharded]) -> Program:
        partitioner = Partitioner(program, assignment, presplit, batches, sharded_state)
        for operation in program:
            partitioner.place(operation)
        return _reducing_early(prune(Program(partitioner.take())))

    batches = batches_of(program, assignment, presplit)
    best = attempt(batches)
    # An array of some other length may be a second batch, or it may be a table of class weights.
    # One that is never split is no batch however large, as with an LSTM's [layers, batch, width].
    split = [_rows_of(x) for x in best.of(FEED) if isinstance(x.output.placement, Sharded)]
    largest = sorted(batches, key=lambda rows: rows not in split)[:1]
    certain = [sum(placement.counts) for placement in presplit.values()] or largest
    for rows in [rows for rows in batches if rows not in certain]:
        if best.of(ALL_GATHER):
            others = SizeDict((count, split) for count, split in batches.items() if count != rows)
            trial = attempt(others)
            if len(trial.of(ALL_GATHER)) < len(best.of(ALL_GATHER)):
                best, batches = trial, others
    return best


def batches_of(
    program: Program, assignment: ShardAssignment, presplit: Mapping[str, Sharded]
) -> SizeDict[int, Sharded]:
    """How to split each number of rows that the feeds have. The one with most data comes first."""
    weights: SizeDict[int, int] = SizeDict()
    for feed in program.of(FEED):
        if (
            assignment.shards > 1
            and feed.attrs["rows"]
            and feed.output.shape
            and feed.output.nbytes
        ):
            weights[_rows_of(feed)] = weights.get(_rows_of(feed), 0) + feed.output.nbytes
    given = SizeDict((sum(placement.counts), placement) for placement in presplit.values())
    by_weight = sorted(weights, key=weights.__getitem__, reverse=True)
    return SizeDict((rows, given.get(rows) or assignment.split(rows)) for rows in by_weight if rows)


def _rows_of(feed: Operation) -> int:
    return feed.attrs.get("samples", feed.output.shape[0])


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
