"""The passes, in order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dpt.compiler.copies import insert_copies, insert_summing_copies
from dpt.compiler.fuse import as_loop, fuse
from dpt.compiler.localize import localize
from dpt.compiler.partition import partition
from dpt.compiler.schedule import schedule
from dpt.compiler.specialize import fold_constants
from dpt.ir.placement import Sharded
from dpt.ir.program import Program


@dataclass(frozen=True)
class Target:
    shard: int
    shards: int
    bucket_bytes: int
    has_loops: bool
    """Fused loops can be built."""
    sums_on_read: bool
    """Loops read all workers' buckets and add them up, so an all-reduce moves nothing."""


def passes(
    program: Program, dealt: Mapping[str, Sharded], target: Target
) -> Iterator[tuple[str, Program]]:
    """The program after each pass. The last is the shard's own, ready for `plan_memory`."""
    yield "fold", (program := fold_constants(program))
    yield "partition", (program := partition(program, target.shards, dealt))
    yield "copy", (program := insert_copies(program))
    yield "schedule", (program := schedule(program, target.bucket_bytes))
    if target.has_loops:
        yield "fuse", (program := fuse(program))
    if target.sums_on_read:
        yield "sum on read", (program := insert_summing_copies(program, as_loop))
    yield "localize", localize(program, target.shard)
