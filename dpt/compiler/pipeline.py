"""The passes, in order."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from dpt.compiler.bags import join_bags
from dpt.compiler.copies import insert_copies, insert_summing_copies
from dpt.compiler.division import Division
from dpt.compiler.fuse import as_loop, fuse
from dpt.compiler.localize import localize
from dpt.compiler.micro_batches import check_micro_batches
from dpt.compiler.partition import partition
from dpt.compiler.rows import update_rows_in_place
from dpt.compiler.schedule import schedule
from dpt.compiler.specialize import fold_constants
from dpt.ir.placement import Sharded
from dpt.ir.program import Program


@dataclass(frozen=True)
class Target:
    division: Division
    bucket_bytes: float
    has_loops: bool
    """Fused loops can be built."""
    sums_on_read: bool
    """Loops read all the pieces' buckets and add them up, so an all-reduce moves nothing."""


def passes(
    program: Program,
    dealt: Mapping[str, Sharded],
    target: Target,
    sharded_state: Collection[str] = (),
) -> Iterator[tuple[str, Program]]:
    """The program after each pass. The last is the worker's own, ready for `plan_memory`."""
    division = target.division
    yield "simplify", (program := join_bags(fold_constants(program)))
    yield "partition", (program := partition(program, division, dealt, sharded_state))
    if division.micro_batches > 1:
        check_micro_batches(program)
    yield "copy", (program := insert_copies(program))
    yield "schedule", (program := schedule(program, target.bucket_bytes))
    if target.has_loops:
        yield "fuse", (program := update_rows_in_place(fuse(program)))
    if target.sums_on_read:
        yield "sum on read", (program := insert_summing_copies(program, as_loop))
    yield "localize", localize(program, division, as_loop if target.has_loops else lambda op: op)
