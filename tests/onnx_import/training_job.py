"""Trains each small model in a step and eagerly, on shards of 3 and 2 rows."""

import copy
import sys
from pathlib import Path

from numpy.testing import assert_allclose

import dpt
from tests.onnx_import.graphs import MODELS, load


def trainer(model):
    optimizer = dpt.optimizer.SGD(0.1, parameters=model.parameters())

    def step(*inputs):
        loss = model(*inputs).sin().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step


(folder := Path(sys.argv[1]) / str(dpt.distributed.get_rank())).mkdir()
for name, (make, draw) in MODELS.items():
    model = load(make(), folder)
    eager, step = trainer(twin := copy.deepcopy(model)), dpt.data_parallel(trainer(model))
    for _ in range(2):
        assert_allclose(step(*draw()), eager(*draw()), rtol=1e-4, atol=1e-6)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    assert "gather" not in step.explain(), step.explain()
    print(name, "agrees")
