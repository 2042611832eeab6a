"""Trains one of sharded.py's models for three steps. With a folder, it resumes and saves too."""

import contextlib
import resource
import sys

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

TABLE_ROWS, TABLE_WIDTH, CAP_BYTES = 4_000_000, 64, 900 * 10**6  # the table has 1,024 MB

name, way, *folder = sys.argv[1:]
rng, is_sharded = np.random.default_rng(0), way == "sharded"
with dpt.LazyGuard() if is_sharded else contextlib.nullcontext():
    if name == "table":
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        table = nn.Embedding(TABLE_ROWS, TABLE_WIDTH, sparse=True)
        model = nn.Sequential(table, nn.Linear(TABLE_WIDTH, 10))
        optimizer = dpt.optimizer.SGD(1.0, model.parameters())
        inputs = rng.integers(0, TABLE_ROWS, 1024)
    else:
        layers = [x for _ in range(16) for x in (nn.Linear(2000, 2000), nn.Tanh())]
        model = nn.Sequential(*layers, nn.Linear(2000, 10))
        optimizer = dpt.optimizer.Adam(1e-5, parameters=model.parameters())
        inputs = rng.random((64, 2000), np.float32)
labels = rng.integers(0, 10, len(inputs))


@dpt.data_parallel(build_strategy=dpt.static.BuildStrategy(shard_parameters=is_sharded))
def step(inputs, labels):
    loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if folder:
    checkpointer = dpt.Checkpointer(*folder, keep=1, model=model, optimizer=optimizer)
    checkpointer.restore()
losses = [float(step(inputs, labels)) for _ in range(3)]
if folder:
    checkpointer.save()
if dpt.distributed.get_rank() == 0:
    print(f"{losses[-1]:.6f}")
