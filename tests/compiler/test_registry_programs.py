"""Seeded random programs that between them use every sample of every op in the registry."""

import math
import random

import numpy as np
import pytest

import dpt
from dpt.ir.op import REGISTRY
from dpt.nn import functional as F
from dpt.static import ExecutionStrategy
from dpt.tensor.dispatch import apply_all

ROWS = 5  # as in the samples, so that they come out sharded
PROGRAMS = 24


def calls_of(number):
    calls = [(op, s) for _, op in sorted(REGISTRY.items()) if not op.effect for s in op.samples]
    random.Random(0).shuffle(calls)
    return calls[number::PROGRAMS]


def shaped_like(draw, x, rng):
    """A function of x that fits the draw: sharded as x is if the sizes allow, else Partial."""
    size = math.prod(draw.shape)
    x = x.astype("float64")
    if size % ROWS == 0 and x.size % ROWS == 0:
        mixed = x.reshape([ROWS, -1]) @ rng.normal(size=(x.size // ROWS, size // ROWS))
    else:
        mixed = x.mean() * rng.normal(size=size)
    unit = F.sigmoid(dpt.tanh(mixed) + rng.normal(size=mixed.shape)).reshape(draw.shape)
    if draw.kind is float:
        return draw.low + (draw.high - draw.low) * unit
    whole = draw.low + (unit * min(draw.high - draw.low, 1000)).astype("int64")
    return whole.astype(draw.kind)


def run(number, decorate):
    data = np.random.default_rng(number)
    weight = dpt.to_tensor(data.normal(size=(4, 3)), stop_gradient=False)

    def step(x):
        rng = np.random.default_rng(number)
        pool, empty = [x @ weight], []  # the mean of an empty result would spread NaN
        for op, sample in calls_of(number):
            inputs = [shaped_like(d, pool[rng.integers(len(pool))], rng) for d in sample.inputs]
            for result in apply_all(op, *inputs, **sample.attrs):
                (pool if result.size else empty).append(result)
        loss = sum(dpt.tanh(x.astype("float64")).mean() for x in pool)
        return *pool, *empty, dpt.grad(loss, weight)[0]

    return [x.numpy() for x in decorate(step)(data.normal(size=(ROWS, 4)))]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(PROGRAMS))
def test_one_worker_and_many_agree(number, monkeypatch):
    expected = run(number, lambda step: step)
    monkeypatch.setenv("CPU_NUM", "3")
    uneven = run(number, dpt.data_parallel)
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "7")  # two of which are empty
    reference = ExecutionStrategy(use_compiled_plan=False)
    for results in (uneven, run(number, dpt.data_parallel(exec_strategy=reference))):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12, strict=True)
