"""What every rank of a job on several hosts runs. Each case prints a line once it has passed."""

import functools
import hashlib
import itertools
import math
import os

import numpy as np
import pytest

import collectives
import dpt
from dpt import nn
from dpt.ir.structural import ALL_REDUCE
from dpt.nn import functional as F
from dpt.ops.linalg import MATMUL
from dpt.static import BuildStrategy
from tests import plans

WIDTH = 512  # a weight matrix has 1 MiB
STEPS = 2
IDS = np.arange(12)
TARGETS = np.random.default_rng(0).random((12, WIDTH), "f4")


def trainer(decorate, between=nn.Tanh):
    """Nothing needs a total before the backward pass, so the ids' check rides with gradients."""
    dpt.seed(0)
    hidden = [x for _ in range(3) for x in (between(), nn.Linear(WIDTH, WIDTH))]
    model = nn.Sequential(nn.Embedding(12, WIDTH), *hidden)
    optimizer = dpt.optimizer.SGD(1.0, parameters=model.parameters())

    def step(ids, targets):
        loss = F.mse_loss(model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return decorate(step), lambda: np.concatenate([p.numpy().ravel() for p in model.parameters()])


@functools.cache
def trained(decorate):
    step, weights = trainer(decorate)
    for _ in range(STEPS):
        step(IDS, TARGETS)
    return weights()


def digest(array):
    return hashlib.sha256(array).hexdigest()


def in_buckets_of(size):
    return dpt.data_parallel(build_strategy=BuildStrategy(bucket_size_mb=size))


def overlap_changes_no_bit(comm):
    overlapped = trained(dpt.data_parallel)
    np.testing.assert_allclose(overlapped, trained(lambda step: step), atol=1e-6)
    digests = comm.all_gather_object(digest(overlapped))
    assert set(digests) == {digest(trained(in_buckets_of(math.inf)))}


def every_bucket_starts_before_any_is_awaited(comm):
    events, start = [], comm.start_all_reduce

    def noting(bucket):
        events.append("start")
        wait = start(bucket)
        return lambda: (events.append("wait"), wait())

    for decorate, buckets in [(dpt.data_parallel, 4), (in_buckets_of(math.inf), 1)]:
        step, _ = trainer(decorate)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(comm, "start_all_reduce", noting)
            step(IDS, TARGETS)
        assert events == ["start"] * buckets + ["wait"] * buckets
        order = [operation.type for operation in plans.plan_of(step).program]
        assert ("matmul" in order[order.index("all_reduce") :]) == (buckets > 1)
        events.clear()


def gradients_travel_between_the_sums_of_batch_norms(comm):
    def normed(decorate):
        step, weights = trainer(decorate, lambda: nn.BatchNorm1D(WIDTH))
        step(IDS, TARGETS)
        return step, weights()

    step, weights = normed(dpt.data_parallel)
    np.testing.assert_allclose(weights, normed(lambda step: step)[1], atol=1e-5)
    order = plans.plan_of(step).program.of(ALL_REDUCE, MATMUL)
    sizes = [sum(x.nbytes for x in each.outputs) if each.op is ALL_REDUCE else 0 for each in order]
    after_full = [after for size, after in itertools.pairwise(sizes) if size >= 2**20]
    assert after_full[:2] == [0, 0], sizes


def a_failed_check_changes_nothing(comm):
    step, weights = trainer(dpt.data_parallel)
    before = weights()
    with pytest.raises(ValueError, match="99"):
        step(np.array([*IDS[:-1], 99]), TARGETS)
    np.testing.assert_array_equal(weights(), before)
    for _ in range(STEPS):
        step(IDS, TARGETS)
    np.testing.assert_array_equal(weights(), trained(dpt.data_parallel))


def bitwise_hash():
    os.environ["DPT_BITWISE_SHARDS"] = "4"
    return digest(trained.__wrapped__(dpt.data_parallel))


CASES = [
    overlap_changes_no_bit,
    every_bucket_starts_before_any_is_awaited,
    gradients_travel_between_the_sums_of_batch_norms,
    a_failed_check_changes_nothing,
]

if __name__ == "__main__":
    communicator = collectives.init()
    for case in CASES if communicator.size > 1 else ():
        case(communicator)
        print(f"passed {case.__name__}", flush=True)
    print("hash", bitwise_hash(), flush=True)
