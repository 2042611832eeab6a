"""A worker that sums arrays through one library: "dpt", "mpi4py" or "gloo"."""

import json
import sys
import time

import numpy as np

library = sys.argv[1]
if library == "gloo":
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    wrap, all_reduce = torch.from_numpy, distributed.all_reduce
elif library == "mpi4py":
    import functools

    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    wrap, all_reduce = np.asarray, functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE)
else:
    import collectives

    comm = collectives.init()
    rank, size = comm.rank, comm.size
    wrap, all_reduce = np.asarray, comm.all_reduce


def median_seconds(nbytes, calls):
    array = np.full(nbytes // 4, rank + 1, np.float32)
    wrapped = wrap(array)
    all_reduce(wrapped)
    assert (array == size * (size + 1) / 2).all()
    array[:] = 0  # so that repeated sums stay finite
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        all_reduce(wrapped)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


if __name__ == "__main__":
    # Each rank waits on a pipe of its own: in MPI, it would spin during the other systems' turns.
    with open(f"{sys.argv[2]}/{rank}") as requests:
        for request in requests:
            seconds = median_seconds(*map(int, request.split()))
            if rank == 0:
                print(json.dumps(seconds), flush=True)
