"""A step whose calls are all native, in the middle of which the last rank does as `argv` says."""

import os
import sys
import time
import warnings

import numpy as np

import dpt
from dpt import distributed, nn
from dpt.nn import functional as F
from dpt.runtime.driver import current_workers

RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
WIDE = 70_000  # a rank's rows of the result take several turns of the stages
rng = np.random.default_rng(0)
X, LABELS = rng.random((7, 5)), rng.integers(0, 4, 7)


def trainer(decorate):
    dpt.seed(0)
    layer = nn.Linear(5, 4)
    optimizer = dpt.optimizer.Momentum(0.1, parameters=layer.parameters())

    def step(x, labels):
        logits = layer(x)
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.clear_grad()
        return logits, logits[:, :1] + dpt.arange(WIDE)

    return decorate(step)


def keep_up(rows=7):
    batch = X[:rows], LABELS[:rows]
    for found, expected in zip(step(*batch), oracle(*batch), strict=True):
        np.testing.assert_allclose(found, expected, 1e-12)


def after_the_opening(event, rank=SIZE - 1):
    if rank == RANK:
        binding.linked = [event, *linked]
    keep_up()
    binding.linked = linked


def lateness():
    for late in range(SIZE):
        start = time.thread_time()
        after_the_opening(lambda: time.sleep(0.3), late)
        assert time.thread_time() - start < 0.15, "it spun"
    keep_up(rows=1)
    try:
        step(X, np.where(np.arange(7) == 6, 9, LABELS))
    except ValueError as error:
        assert "9" in str(error)
        keep_up()
        print("kept up")


dpt.set_default_dtype("float64")
is_compiled = sys.argv[1] != "no compiler"
if not is_compiled and RANK == 1:
    os.environ["CC"] = "no-such-compiler"
    warnings.simplefilter("ignore")
if sys.argv[1] == "stall":
    os.environ["DPT_TIMEOUT"] = "2"
    trainer(dpt.jit.compile)(X, LABELS)
step, oracle = trainer(dpt.data_parallel), trainer(lambda step: step)
keep_up()
keep_up()
binding = list(current_workers().compiled.values())[-1][0].binding
linked = binding.linked
assert len(linked) == 1 or not is_compiled
if sys.argv[1] == "departure":
    after_the_opening(lambda: os._exit(0))
elif sys.argv[1] == "mismatch":
    after_the_opening(distributed.barrier)
elif sys.argv[1] == "stall":
    after_the_opening(lambda: time.sleep(600))
else:
    lateness()
