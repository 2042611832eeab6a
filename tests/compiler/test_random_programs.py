"""Seeded random programs give the same results and gradients eagerly and on several workers."""

import random

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F


def axis_of(x, choose):
    return choose.randrange(x.ndim)


def partner(x, pool, choose):
    """Something in the pool that broadcasts against x."""
    fits = [
        y
        for y in pool
        if y.ndim <= x.ndim
        and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
    ]
    return choose.choice(fits)


def product(x, pool, choose):
    matrices = [m for y in pool if y.ndim == 2 for m in (y, y.T) if m.shape[0] == x.shape[-1]]
    return dpt.tanh(x @ choose.choice(matrices)) if matrices else x


MOVES = [
    lambda x, pool, c: x + partner(x, pool, c),
    lambda x, pool, c: x - partner(x, pool, c),
    lambda x, pool, c: x * partner(x, pool, c),
    lambda x, pool, c: x / (1 + partner(x, pool, c) ** 2),
    lambda x, pool, c: dpt.where(dpt.rand(x.shape, "float64") < 0.5, x, partner(x, pool, c)),
    lambda x, pool, c: F.sigmoid(x),
    lambda x, pool, c: x.sum(axis_of(x, c), keepdim=True),
    lambda x, pool, c: x.mean().reshape([1]),
    lambda x, pool, c: x.logsumexp(axis_of(x, c), keepdim=True),
    lambda x, pool, c: F.softmax(x, axis_of(x, c)),
    lambda x, pool, c: x.cumsum(axis_of(x, c)),
    lambda x, pool, c: x.transpose(c.sample(range(x.ndim), x.ndim)),
    lambda x, pool, c: x.reshape([-1]),
    lambda x, pool, c: x.reshape([-1, c.choice(x.shape)]),
    lambda x, pool, c: x[::-2],
    lambda x, pool, c: x[..., :2],
    lambda x, pool, c: x[[0, -1, 0]],
    lambda x, pool, c: dpt.concat([x, 2 * x], axis_of(x, c)),
    lambda x, pool, c: x.unsqueeze(1).expand([x.shape[0], 2, *x.shape[1:]]) if x.ndim < 3 else x,
    product,
    product,
]


def train(seed, decorate, call=None):
    """`call(function, *inputs)`, if given, makes the forward pass."""
    data = np.random.default_rng(seed)
    rows = int(data.choice([1, 2, 5, 7]))
    weights = [
        dpt.to_tensor(data.normal(size=shape), stop_gradient=False) for shape in [(4, 3), (4,)]
    ]
    optimizer = dpt.optimizer.Momentum(0.01, parameters=weights)

    def forward(a, b):
        choose = random.Random(seed)
        pool = [*weights, a * weights[1], dpt.tanh(b @ weights[0])]
        for _ in range(10):
            pool.append(choose.choice(MOVES)(choose.choice(pool[-4:]), pool, choose))
        return sum(x.mean() for x in pool[-3:]), pool[-1]

    def step(a, b):
        loss, last = call(forward, a, b) if call else forward(a, b)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss, last

    dpt.seed(seed)
    run = decorate(step)
    batches = [[dpt.to_tensor(x) for x in data.normal(size=(2, rows, 4))] for _ in range(2)]
    return [x.numpy() for batch in batches for x in (*run(*batch), *weights)]


@pytest.mark.parametrize("seed", range(40))
def test_workers_agree_with_eager_code(seed, monkeypatch):
    expected = train(seed, lambda step: step)
    for workers in (1, 3):
        monkeypatch.setenv("CPU_NUM", str(workers))
        for found, wanted in zip(train(seed, dpt.data_parallel), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12, strict=True)
