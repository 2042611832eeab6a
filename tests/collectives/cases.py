"""The program that every rank runs: all cases in one job, as starting a job is what costs time.

Each rank can make every rank's input, so it computes the expected result alone, with NumPy.
"""

import functools
import hashlib
import itertools
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np

import collectives
from collectives import CollectiveError
from collectives.mpi import group as mpi
from collectives.shm.control_block import STAGE_BYTES

OPS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
NUMBERS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
OTHERS = ["c8", "U3", "M8[s]", ">i4", [("a", "i1"), ("b", "f8")]]
STAGE = STAGE_BYTES // 4
SHAPES = [(), (0,), (0, 3), (3, 0), (1,), (7, 3), (5001,), (STAGE,), (STAGE + 1,), (STAGE + 5, 3)]

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def inputs(comm, shape=(7, 3), dtype="f4"):
    """Small whole numbers, which sum and multiply exactly in any order. Unsigned ones wrap."""
    return [_draw(rank, shape).astype(dtype) for rank in range(comm.size)]


@functools.cache
def _draw(rank, shape):
    return np.array(np.random.default_rng(rank).integers(-3, 4, shape, "i1"))


def combined(arrays, op="sum"):
    return np.asarray(functools.reduce(OPS[op], arrays))


def same(found, expected):
    found = found if isinstance(found, np.ndarray) else found.get()
    assert found.dtype == expected.dtype
    if found.dtype.name == "bfloat16":  # whose NaN NumPy's comparison does not know
        found, expected = found.astype("f4"), expected.astype("f4")
    if not np.array_equal(found, expected):  # which is far quicker
        np.testing.assert_array_equal(found, expected, strict=True)


def raises(kind, call, *words):
    try:
        call()
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_reductions(comm, arrays, op, copy=np.copy):
    expected, mine = combined(arrays, op), arrays[comm.rank]
    array = copy(mine)
    comm.all_reduce(array, op)
    same(array, expected)
    array, root = copy(mine), comm.size - 1
    comm.reduce(array, op, root)
    same(array, expected if comm.rank == root else mine)
    array = copy(mine)
    rows = np.array_split(np.atleast_1d(expected), comm.size)[comm.rank]
    result = comm.reduce_scatter(array, op)
    assert type(result) is type(array)
    same(result, rows)
    same(array, mine)


def check_moves(comm, arrays, copy=np.copy):
    for root in range(comm.size):
        array = copy(arrays[comm.rank])
        comm.broadcast(array, root)
        same(array, arrays[root])
    joined = np.concatenate([np.atleast_1d(array) for array in arrays], dtype=arrays[0].dtype)
    result = comm.all_gather(copy(arrays[comm.rank]))
    assert type(result) is type(array)
    same(result, joined)


def check_list(comm, copies):
    """Array n of the list is made by `copies[n]`, going round."""
    kinds = [((7, 3), "f4"), ((), "i8"), ((0, 2), "f4"), ((2, 5), "f2"), ((4, 2), "f4")] * 8
    everyones = [inputs(comm, *kind) for kind in kinds]
    pairs = zip(everyones, itertools.cycle(copies))
    listed = [copy(arrays[comm.rank]).T for arrays, copy in pairs]
    comm.all_reduce([*listed, listed[0]])
    for array, arrays in zip(listed, everyones, strict=True):
        same(array.T, combined(arrays))


@case
def every_dtype_and_op(comm):
    for dtype, op in itertools.product(NUMBERS, OPS):
        check_reductions(comm, inputs(comm, dtype=dtype), op)
    for dtype in NUMBERS + OTHERS:
        check_moves(comm, inputs(comm, dtype=dtype))


@case
def empty_to_larger_than_the_stage(comm):
    for shape in SHAPES:
        check_reductions(comm, inputs(comm, shape), "sum")
        check_reductions(comm, inputs(comm, shape), "max")
        check_moves(comm, inputs(comm, shape))


@case
def layouts_that_differ_between_ranks(comm):
    layouts = [
        lambda array: np.array(array, order="F"),
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        np.copy,
    ]
    for shift in range(len(layouts)):
        copy = layouts[(comm.rank + shift) % len(layouts)]
        check_reductions(comm, inputs(comm), "sum", copy)
        check_moves(comm, inputs(comm), copy)


@case
def a_list_of_arrays(comm):
    check_list(comm, [np.copy])
    comm.all_reduce([])
    array = np.ones(3)
    raises(ValueError, lambda: comm.all_reduce([array, np.broadcast_to(1, 3)]), "read-only")
    same(array, np.ones(3))


@case
def a_view_leaves_its_neighbours_alone(comm):
    arrays = inputs(comm)
    expected = arrays[comm.rank].copy()
    expected[:, 1] = combined(arrays)[:, 1]
    comm.all_reduce(arrays[comm.rank][:, 1])
    same(arrays[comm.rank], expected)


@case
def nan_wins_from_any_rank(comm):
    for dtype, op in itertools.product(["f2", "f4", "f8"], OPS):
        arrays = inputs(comm, (9,), dtype)
        for rank, array in enumerate(arrays):
            array[rank] = np.nan
        check_reductions(comm, arrays, op)


@case
def all_ranks_get_the_same_bits(comm):
    for length, op in itertools.product([5, 5001, 2 * STAGE + 3], OPS):
        generators = map(np.random.default_rng, range(comm.size))
        arrays = [generator.uniform(1, 2, length).astype("f4") for generator in generators]
        array = arrays[comm.rank].copy()
        array[0] = -0.0 if comm.rank % 2 else 0.0
        comm.all_reduce(array, op)
        assert len(set(comm.all_gather_object(hashlib.sha256(array).digest()))) == 1
        exact = combined([x.astype("f8") for x in arrays], op)
        # One rounding, of half an epsilon at most, for each operation.
        np.testing.assert_allclose(array[1:], exact[1:], rtol=comm.size * 2.0**-24)


@case
def uneven_all_gather(comm):
    for counts in [(3, 0, 1, 2), (0, 0, 0, 5), (1, STAGE + 1, 0, STAGE // 2)]:
        arrays = [inputs(comm, (counts[rank], 3))[rank] for rank in range(comm.size)]
        same(comm.all_gather(arrays[comm.rank]), np.concatenate(arrays))


@case
def more_elements_than_mpi_can_count(comm):
    limit, mpi._MOST_ELEMENTS = mpi._MOST_ELEMENTS, 8
    try:
        check_reductions(comm, inputs(comm), "sum")
        check_moves(comm, inputs(comm))
    finally:
        mpi._MOST_ELEMENTS = limit


@case
def objects(comm):
    values = [{"rank": rank, "text": "é" * rank * STAGE_BYTES} for rank in range(comm.size)]
    assert comm.all_gather_object(values[comm.rank]) == values
    for root in range(comm.size):
        assert comm.broadcast_object(values[comm.rank], root) == values[root]
    assert comm.broadcast_object(None if comm.rank == 0 else lambda: "never pickled") is None
    assert comm.broadcast_object(np.zeros(3)).flags.writeable


@case
def barrier_waits_for_the_last(comm):
    if comm.rank == comm.size - 1:
        time.sleep(0.15)
    Path(f"arrived-{comm.rank}").touch()
    comm.barrier()
    assert len(list(Path().glob("arrived-*"))) == comm.size


@case
def calls_in_quick_succession(comm):
    for step in range(200):
        array = np.full(3, step + comm.rank)
        comm.all_reduce(array)
        same(array, np.full(3, step * comm.size + sum(range(comm.size))))
        assert comm.broadcast_object((step, comm.rank), step % comm.size)[1] == step % comm.size


@case
def mismatched_calls(comm):
    def mismatch(usual, odd, *words):
        raises(CollectiveError, odd if comm.rank == comm.size - 1 else usual, *words)
        check_reductions(comm, inputs(comm), "sum")

    def reduction(shape=4, dtype="f4", op="sum"):
        return lambda: comm.all_reduce(np.zeros(shape, dtype), op)

    def gather(shape, dtype="f4"):
        return lambda: comm.all_gather(np.zeros(shape, dtype))

    if comm.size == 1:
        return
    array, last = np.zeros(4, "f4"), f"rank {comm.size - 1}: "
    mismatch(reduction(), reduction(5), "rank 0: all_reduce(float32[4], sum)", "float32[5]")
    mismatch(reduction(), reduction(0), last + "all_reduce(float32[0], sum)")
    mismatch(reduction(3 * STAGE), reduction(), "float32[4]")
    mismatch(reduction(), reduction(dtype="i4"), "float32[4]", "int32[4]")
    mismatch(lambda: comm.all_reduce([array] * 30), lambda: comm.all_reduce([array] * 31))
    mismatch(reduction(), lambda: comm.all_reduce([]), last + "all_reduce(sum)")
    mismatch(reduction(), reduction(op="max"), "sum", "max")
    mismatch(reduction(), lambda: comm.broadcast(array), "all_reduce", last + "broadcast")
    mismatch(comm.barrier, lambda: comm.all_gather_object(1), "barrier", "all_gather_object")
    mismatch(lambda: comm.broadcast(array), lambda: comm.broadcast(array, 1), "root=0", "root=1")
    mismatch(gather((2, 3)), gather((2, 4)), "[*, 3]", "[*, 4]")
    wordy = [("field" * 40, "f4")]
    mismatch(gather((2, 3), wordy), gather((2, 4), wordy), "all_gather")


@case
def bad_arguments(comm):
    array, frozen = np.zeros(3), np.broadcast_to(1.0, 3)
    raises(TypeError, lambda: comm.all_reduce(1.0), "NumPy array", "float")
    raises(TypeError, lambda: comm.all_reduce([array, 1.0]), "NumPy array", "float")
    raises(TypeError, lambda: comm.broadcast([array]), "NumPy array", "list")
    raises(TypeError, lambda: comm.all_gather(np.array([None])), "_object")
    raises(TypeError, lambda: comm.all_reduce(array.astype("c8")), "complex64")
    raises(TypeError, lambda: comm.broadcast(array, 0.5), "float")
    raises(ValueError, lambda: comm.all_reduce(array, "mean"), "'mean'", "'sum'")
    raises(ValueError, lambda: comm.all_reduce(frozen), "read-only")
    raises(ValueError, lambda: comm.reduce(array, root=comm.size), f"root={comm.size}")
    raises(ValueError, lambda: comm.broadcast_object(1, -1), "root=-1")
    raises(ValueError, lambda: collectives.init("pigeon"), "'pigeon'", "'shm'")
    same(comm.all_gather(frozen), np.ones(3 * comm.size))


@case
def shared_memory(comm):
    assert comm.shares_memory == (comm.backend == "shm" and comm.size > 1)
    raises(MemoryError, lambda: comm.allocate_shared(2**50), "Rank 0 could not get", "is free")
    memory = comm.allocate_shared(comm.size + 1)
    memory[comm.rank] = comm.rank + 1
    comm.barrier()
    assert memory.tolist() == [
        (rank + 1) * (rank in comm.host_ranks) for rank in range(len(memory))
    ]
    assert len(comm.host_ranks) == comm.most_on_a_host or comm.local_size < comm.size


@case
def a_subprocess_is_not_a_worker(comm):
    if comm.rank == comm.size - 1:
        code = "import collectives; comm = collectives.init(); comm.barrier(); print(comm.size)"
        assert subprocess.check_output([sys.executable, "-c", code], timeout=30) == b"1\n"
    assert collectives.init(comm.backend) is comm


@case
def cupy_stays_unloaded(comm):
    assert "cupy" not in sys.modules


def faults_in(comm, cases):
    faults = {}
    for name, function in cases.items():
        try:
            function(comm)
        except Exception:
            faults[f"{name} on {comm.backend}"] = traceback.format_exc()
    return faults


def write_report(comm, faults):
    report = {"place": [comm.backend, comm.rank, comm.size, comm.local_rank], "faults": faults}
    Path(f"report-{comm.rank}.json").write_text(json.dumps(report))


def check_reports(folder, backend, size, local_ranks=None):
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("report-*"))]
    places = enumerate(local_ranks or range(size))
    assert [r["place"] for r in reports] == [[backend, rank, size, local] for rank, local in places]
    faults = [
        f"{name}, on rank {rank}:\n{fault}"
        for rank, report in enumerate(reports)
        for name, fault in report["faults"].items()
    ]
    assert not faults, "\n".join(faults)


if __name__ == "__main__":
    communicator = collectives.init(*sys.argv[1:])
    write_report(communicator, faults_in(communicator, CASES))
