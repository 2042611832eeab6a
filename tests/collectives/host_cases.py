"""What every rank of a job on several hosts runs, beyond the cases of every backend."""

import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import collectives
from collectives import CollectiveError
from collectives.mpi.hierarchy import WINDOW_BYTES
from tests.collectives import cases
from tests.collectives.cases import check_reductions, combined, inputs, raises, same

WINDOW = WINDOW_BYTES // 4


def await_file(name):
    deadline = time.monotonic() + 60
    while not Path(name).exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.005)


def empty_to_larger_than_the_window(comm):
    for shape, op in [(0, "sum"), ((), "prod"), ((7, 3), "min"), (1, "max")]:
        check_reductions(comm, inputs(comm, shape), op)
    array = np.arange(WINDOW + 3, dtype="i4") + comm.rank
    comm.all_reduce(array)
    same(array, np.arange(WINDOW + 3, dtype="i4") * comm.size + sum(range(comm.size)))
    for dtype in ["?", "f2", ml_dtypes.bfloat16, "i8"]:
        check_reductions(comm, inputs(comm, 70_001, dtype), "sum")


def hosts_are_added_in_order(comm):
    """Each host's ranks first. Random floats round differently in any other order."""
    hosts = sorted({tuple(comm._channel.local_ranks(rank)) for rank in range(comm.size)})
    for length in (1000, 200_001):
        arrays = [np.random.default_rng(rank).random(length, "f4") for rank in range(comm.size)]
        expected = combined([combined([arrays[rank] for rank in host]) for host in hosts])
        comm.all_reduce(arrays[comm.rank])
        same(arrays[comm.rank], expected)


def a_bucket_travels_while_nobody_waits(comm):
    """Rank 0 stays out of the communicator until the last rank has the sum."""
    arrays = inputs(comm, WINDOW // 4)
    expected = combined(arrays)
    wait = comm.start_all_reduce(arrays[comm.rank])
    if comm.rank == 0:
        await_file("summed")
    wait()
    if comm.rank == comm.size - 1:
        Path("summed").touch()
    same(arrays[comm.rank], expected)


def starting_does_not_wait_for_peers(comm):
    if comm.rank:
        await_file("started")
    waits = [comm.start_all_reduce(np.ones(3)) for _ in range(2)]
    Path("started").touch()
    for wait in waits:
        wait()


def later_collectives_follow_the_buckets(comm):
    everyones = [inputs(comm, length) for length in (300_000, 1, 5000)]
    buckets = [arrays[comm.rank].copy() for arrays in everyones]
    waits = list(map(comm.start_all_reduce, buckets))
    assert comm.all_gather_object(comm.rank) == list(range(comm.size))
    for wait, bucket, arrays in zip(waits, buckets, everyones, strict=True):
        same(bucket, combined(arrays))
        wait()


def a_mismatch_stops_the_buckets_behind_it(comm):
    for odd in (comm.barrier, lambda: comm.start_all_reduce(np.ones(5))()):
        buckets = [np.ones(4), np.ones(4)]
        if comm.rank == comm.size - 1:
            raises(CollectiveError, odd, "rank 0: all_reduce(float64[4], sum)")
        else:
            first, _ = map(comm.start_all_reduce, buckets)
            raises(CollectiveError, first, "must make the same call")
        same(np.array(buckets), np.ones((2, 4)))
        comm.start_all_reduce(buckets[0])()
        same(buckets[0], np.full(4, float(comm.size)))


def the_link_carries_one_copy(comm, counter=Path("/sys/class/net/eth0/statistics/tx_bytes")):
    array = np.ones(2 * WINDOW, "f4")
    comm.barrier()
    before = int(counter.read_text())
    comm.barrier()
    comm.all_reduce(array)
    comm.barrier()
    assert array.nbytes <= int(counter.read_text()) - before < 1.2 * array.nbytes


CASES = [
    cases.nan_wins_from_any_rank,
    cases.all_ranks_get_the_same_bits,
    empty_to_larger_than_the_window,
    hosts_are_added_in_order,
    a_bucket_travels_while_nobody_waits,
    starting_does_not_wait_for_peers,
    later_collectives_follow_the_buckets,
    a_mismatch_stops_the_buckets_behind_it,
]

if __name__ == "__main__":
    communicator = collectives.init()
    chosen = CASES + [the_link_carries_one_copy] * ("--link" in sys.argv)
    faults = cases.faults_in(communicator, {case.__name__: case for case in chosen})
    cases.write_report(communicator, faults)
