"""Trains with a step that is traced at every call, and with one that each rank retraces alone."""

import itertools
import warnings

import numpy as np

import dpt
from dpt import nn
from dpt.distributed import get_rank

X = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)


def train(decorate, is_guarded):
    dpt.seed(1)
    model = nn.Linear(4, 2)
    optimizer = dpt.optimizer.Adam(0.1, parameters=model.parameters())
    scales, settings = itertools.cycle([1, 2, 2]), {"scale": 1}

    @decorate
    def step(x):
        scale = settings["scale"] if is_guarded and settings["note"] >= 0 else next(scales)
        loss = (model(x) ** 2).mean() * scale
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    losses = []
    for call in range(9):
        settings.update(scale=1 + call // 5, note=call // (get_rank() + 2))
        losses.append(step(X).item())
    return losses


warnings.filterwarnings("ignore", ".*traced at every call")
for is_guarded in False, True:
    expected = train(lambda step: step, is_guarded)
    np.testing.assert_allclose(train(dpt.data_parallel, is_guarded), expected, 1e-4)
print("passed")
