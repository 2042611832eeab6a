"""The program that every rank runs on GPU arrays, on the stand-in and on real hardware alike."""

import itertools

import cupy
import numpy as np
from ml_dtypes import bfloat16

import collectives
from collectives import CollectiveError
from collectives.nccl.group import NcclGroup
from tests.collectives import cases
from tests.collectives.cases import check_moves, check_reductions, combined, inputs, raises, same

ON_EVERY_BACKEND, ON_NCCL = {}, {}
NUMBERS = [*cases.NUMBERS, bfloat16]
HOST_CASES = ["objects", "uneven_all_gather", "a_list_of_arrays", "mismatched_calls"]


def case_in(table):
    return lambda function: table.setdefault(function.__name__, function)


@case_in(ON_EVERY_BACKEND)
def every_dtype_and_op(comm):
    for dtype, op in itertools.product(NUMBERS, cases.OPS):
        check_reductions(comm, inputs(comm, dtype=dtype), op, cupy.array)
    for dtype in [*NUMBERS, "c8"]:
        check_moves(comm, inputs(comm, dtype=dtype), cupy.array)


@case_in(ON_EVERY_BACKEND)
def bfloat16_on_the_host(comm):
    """Here rather than with the host's cases, whose many jobs would each import ml_dtypes."""
    for op in cases.OPS:
        check_reductions(comm, inputs(comm, dtype=bfloat16), op)
    check_moves(comm, inputs(comm, dtype=bfloat16))
    # 256 + 1 rounds back to 256, so rounding after each addition would lose every 1.
    array = np.array([256 if comm.rank == 0 else 1], bfloat16)
    comm.all_reduce(array)
    same(array, np.array([255.0 + comm.size]).astype(bfloat16))


@case_in(ON_EVERY_BACKEND)
def empty_to_large(comm):
    for shape in [(), (0,), (0, 3), (3, 0), (1,), (cases.STAGE + 1,)]:
        check_reductions(comm, inputs(comm, shape), "max", cupy.array)
        check_moves(comm, inputs(comm, shape), cupy.array)


@case_in(ON_EVERY_BACKEND)
def layouts_that_differ_between_ranks(comm):
    layouts = [
        lambda array: cupy.array(array, order="F"),
        lambda array: cupy.array(np.repeat(array, 2, axis=1))[:, ::2],
        lambda array: cupy.array(array[::-1])[::-1],
        lambda array: cupy.array(np.concatenate([array, array]))[len(array) :],
    ]
    for shift in range(len(layouts)):
        copy = layouts[(comm.rank + shift) % len(layouts)]
        check_reductions(comm, inputs(comm), "sum", copy)
        check_moves(comm, inputs(comm), copy)


@case_in(ON_EVERY_BACKEND)
def nan_wins_from_any_rank(comm):
    for dtype, op in itertools.product(["f2", "f4", bfloat16], cases.OPS):
        arrays = inputs(comm, (9,), dtype)
        for rank, array in enumerate(arrays):
            array[rank] = np.nan
        check_reductions(comm, arrays, op, cupy.array)


@case_in(ON_EVERY_BACKEND)
def uneven_all_gather(comm):
    for counts in [(3, 0, 1), (0, 0, 5), (0, 2, 0)]:
        arrays = [inputs(comm, (counts[rank], 3))[rank] for rank in range(comm.size)]
        same(comm.all_gather(cupy.array(arrays[comm.rank])), np.concatenate(arrays))


@case_in(ON_EVERY_BACKEND)
def a_list_from_both_sides(comm):
    cases.check_list(comm, [cupy.array, np.copy])


@case_in(ON_EVERY_BACKEND)
def the_current_stream_orders_the_work(comm):
    arrays = inputs(comm)
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.array(arrays[comm.rank]) * 2
        comm.all_reduce(array)
        same(array + 1, 2 * combined(arrays) + 1)


@case_in(ON_EVERY_BACKEND)
def refusals(comm):
    array = cupy.zeros(4, "f4")
    raises(ValueError, lambda: comm.all_reduce(cupy.broadcast_to(array, (2, 4))), "read-only")
    if comm.size > 1:
        odd = np.zeros(4, "f4") if comm.rank else array
        raises(CollectiveError, lambda: comm.all_reduce(odd), "float32[4] on a GPU, sum")
        raises(CollectiveError, lambda: comm.all_gather(odd), "on a GPU")
        raises(CollectiveError, lambda: comm.broadcast(array[comm.rank :]), "[4]", "[3]")
    check_reductions(comm, inputs(comm), "sum", cupy.array)


@case_in(ON_NCCL)
def a_rank_may_meet_others_before_it_reads_its_result(comm):
    array = cupy.ones(3)
    comm.all_reduce(array)
    if comm.rank == 0:
        same(array, np.full(3, float(comm.size)))
    comm.barrier()


@case_in(ON_NCCL)
def an_engines_graph_replays(comm):
    main, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    lengths = [(5, 0, 2)[rank] for rank in range(comm.size)]
    with main:
        feed, total = cupy.empty(6, bfloat16), cupy.empty(6, bfloat16)
        uneven, even = cupy.empty(sum(lengths), "u1"), cupy.empty(2 * comm.size, "u1")
        mine, own_part = cupy.empty(lengths[comm.rank], "u1"), even[2 * comm.rank :][:2]
        main.begin_capture()
        total[...] = feed
        side.wait_event(main.record())
        comm.queue_all_reduce(total, side)
        comm.queue_all_gather(mine, uneven, lengths, side)
        comm.queue_all_gather(own_part, even, [2] * comm.size, side)
        main.wait_event(side.record())
        graph = main.end_capture()
        for step in range(3):
            values = np.arange(comm.size, dtype="u1") + step
            for array in (feed, mine, own_part):
                array.fill(values[comm.rank])
            graph.launch()
            comm.watch(main.record(), f"step {step}")
            same(total, np.full(6, values.sum(), bfloat16))
            same(uneven, values.repeat(lengths))
            same(even, values.repeat(2))


if __name__ == "__main__":
    host = collectives.init()
    nccl = NcclGroup(host)
    assert not nccl.shares_memory
    for_nccl = ON_EVERY_BACKEND | ON_NCCL | {f"host {n}": cases.CASES[n] for n in HOST_CASES}
    faults = cases.faults_in(host, ON_EVERY_BACKEND) | cases.faults_in(nccl, for_nccl)
    cases.write_report(nccl, faults)
