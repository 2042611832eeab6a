"""The passes, in order."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from dpt.compiler.addends import add_in_products
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.attention_dropout import join_attention_dropout
from dpt.compiler.bags import join_bags
from dpt.compiler.casts import round_products, simplify_casts
from dpt.compiler.channels import keep_channels_last
from dpt.compiler.copies import insert_copies, insert_summing_copies
from dpt.compiler.early_pooling import pool_early
from dpt.compiler.expand import expand
from dpt.compiler.filters import use_stored_filters
from dpt.compiler.fuse import as_loop, fits_a_loop, fuse
from dpt.compiler.horizontal_fusion import fuse_horizontally
from dpt.compiler.inlining import inline
from dpt.compiler.late_gathers import gather_late
from dpt.compiler.localize import localize
from dpt.compiler.logits import LARGE_TILE_ROWS, tile_logits
from dpt.compiler.merging import merge_loops
from dpt.compiler.micro_batches import check_micro_batches
from dpt.compiler.narrowing import narrow_gradients
from dpt.compiler.partition import partition
from dpt.compiler.products import join_products, turn_products
from dpt.compiler.recomputation import repeat_blocks
from dpt.compiler.reductions import merge_reductions
from dpt.compiler.rematerialization import rematerialize
from dpt.compiler.rows import update_rows_in_place
from dpt.compiler.schedule import schedule
from dpt.compiler.sharded_weights import shard_weights
from dpt.compiler.slices import join_slices
from dpt.compiler.specialize import fold_constants
from dpt.compiler.tiles import unroll_tiles
from dpt.compiler.widening import widen_halves
from dpt.ir.body import descend
from dpt.ir.op import DType
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program


@dataclass(frozen=True)
class Loops:
    """What a backend's fused loops can do beyond the common ground."""

    takes_halves: bool = False
    widens_halves: bool = False
    """Their reductions, and most of the backend's other kernels, take single precision instead."""
    updates_rows: bool = False
    """They can work on some rows of a table, where those lie."""
    launch_together: bool = False
    """Independent ones that stand side by side cost one launch."""
    adds_products: bool = False
    """The backend can add a matrix product to a total, where that lies."""
    adds_to_products: bool = False
    """The backend's matrix products can add a row or a matrix as they store."""
    saves_passes: bool = False
    """One can take several reductions, and repeats cheap ops sooner than it reads their results."""
    spares_memory: bool = False
    """In place of that, one repeats any op to read less, and may sweep a row several times, as
    suits a GPU. The backend's products can write 16 bits."""
    takes_stored_filters: bool = False
    """The backend's convolutions read and write filters that have their channels first."""


@dataclass(frozen=True)
class Target:
    """All that the passes know of the workers, the backend and the user's choices."""

    assignment: ShardAssignment
    bucket_bytes: float
    loops: Loops | None
    sums_on_read: bool
    """Loops read all the pieces' buckets and add them up, so an all-reduce moves nothing."""
    gradient_dtype: DType | None = None
    rewrite: Callable[[Program], Program] = expand
    """Writes out the composite ops for which the backend has no kernel."""
    sharded_weights: Collection[str] = ()
    """The state that is kept in shards, and gathered wherever it is used whole."""
    is_bitwise: bool = False


def passes(
    program: Program,
    presplit: Mapping[str, Sharded],
    target: Target,
    sharded_state: Collection[str] = (),
) -> Iterator[tuple[str, Program]]:
    """The program after each pass. The last is the worker's own, ready for the memory plan."""
    assignment, loops = target.assignment, target.loops
    fits = functools.partial(fits_a_loop, halves=loops.takes_halves) if loops else lambda _: False
    alone = functools.partial(as_loop, fits=fits)
    spares_memory = bool(loops and loops.spares_memory)
    fusing = functools.partial(_fuse_sparingly if spares_memory else fuse, fits=fits)
    casting = functools.partial(_arrange_casts, loops=loops or Loops())
    if loops:  # without them, drawing a mask twice would cost too much
        program = descend(join_attention_dropout, program)
    yield "expand", (program := descend(target.rewrite, descend(join_slices, program)))
    program = turn_products(join_bags(descend(fold_constants, program)))
    yield "simplify", (program := join_products(program))
    yield "images", (program := pool_early(descend(keep_channels_last, program)))
    yield "logits", (program := tile_logits(program, LARGE_TILE_ROWS if spares_memory else None))
    yield "partition", (program := partition(program, assignment, presplit, sharded_state))
    if assignment.micro_batches > 1:
        check_micro_batches(program)
    if loops and loops.takes_halves:
        yield "casts", (program := descend(casting, program))
    if target.gradient_dtype is not None:
        yield "narrow", (program := narrow_gradients(program, target.gradient_dtype))
    yield "recompute", (program := repeat_blocks(program))
    if weights := target.sharded_weights:
        yield "shard", (program := shard_weights(program, assignment, weights, target.is_bitwise))
    yield "copy", (program := descend(insert_copies, program))
    if loops and loops.takes_stored_filters:
        yield "filters", (program := descend(use_stored_filters, program))
    yield "schedule", (program := schedule(program, target.bucket_bytes))
    if weights:
        yield "gather", (program := gather_late(program))
    if loops:
        program = descend(fusing, program)
        if loops.saves_passes:
            program = descend(rematerialize, descend(merge_reductions, program))
        yield "fuse", (program := update_rows_in_place(program) if loops.updates_rows else program)
    if loops and loops.adds_to_products:
        yield "addends", (program := descend(add_in_products, program))
    if target.sums_on_read:
        yield "sum on read", (program := insert_summing_copies(program, alone))
    program = unroll_tiles(
        localize(program, assignment, alone),
        lambda tiles: fusing(insert_copies(casting(tiles))),
        bool(loops and loops.adds_products),
    )
    yield "localize", fuse_horizontally(program) if loops and loops.launch_together else program


def _arrange_casts(program: Program, loops: Loops) -> Program:
    program = simplify_casts(program) if loops.takes_halves else program
    return widen_halves(program) if loops.widens_halves else program


def _fuse_sparingly(program: Program, fits: Callable[[Operation], bool]) -> Program:
    return merge_loops(inline(round_products(program), fits))
