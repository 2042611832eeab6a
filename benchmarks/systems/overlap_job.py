"""A worker that times all-reduces, and steps with and without overlap, for overlap.py."""

import functools
import json
import math
import statistics
import sys
import time

import numpy as np

import collectives
import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.static import BuildStrategy

width, depth, rows, rounds, *sizes = map(int, sys.argv[1:])
comm = collectives.init()


def training_step(bucket_size_mb):
    dpt.seed(0)
    model = nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(width, width), nn.Tanh())))
    optimizer = dpt.optimizer.Momentum(0.01, parameters=model.parameters())
    batch = np.random.default_rng(0).standard_normal((2, rows * comm.size, width), np.float32)

    @dpt.data_parallel(build_strategy=BuildStrategy(bucket_size_mb=bucket_size_mb))
    def step(inputs, targets):
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return functools.partial(step, *batch)


def take_turns(tasks):
    """Each task's seconds in each round, after a round to warm up."""
    times = {name: [] for name in tasks}
    for _ in range(rounds + 1):
        for name, task in tasks.items():
            comm.barrier()
            start = time.perf_counter()
            task()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[1:] for name, seconds in times.items()}


if __name__ == "__main__":
    steps = take_turns({"serial": training_step(math.inf), "overlapped": training_step(None)})
    arrays = {size: np.zeros(size // 4, np.float32) for size in sizes}
    sums = take_turns({size: functools.partial(comm.all_reduce, x) for size, x in arrays.items()})
    if comm.rank == 0:
        print(json.dumps({**steps, "sums": list(map(statistics.median, sums.values()))}))
