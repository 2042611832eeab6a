"""Makes the recorded models, and compares results with theirs."""

import json

import numpy as np

import dpt
from tests.models import cases

RECORDED = json.loads(cases.RECORDED.read_text())


def folder_of(name, folder, **options):
    recorded = RECORDED[name]
    return cases.write(folder, recorded["config"] | options, cases.weights_of(recorded["shapes"]))


def result_of(model, inputs):
    result = model(**inputs)
    return dpt.stack(result, -1) if isinstance(result, tuple) else result


def assert_as_recorded(result, name, tolerance=1e-5):
    expected = RECORDED[name]["result"]
    assert result.shape == expected["shape"]
    found, limit = cases.sample(result.numpy()), tolerance * expected["largest"]
    np.testing.assert_allclose(found, expected["values"], rtol=0, atol=limit)


def losses_of(model, inputs, decorate=lambda step: step):
    optimizer = dpt.optimizer.SGD(cases.RATE, model.parameters())

    @decorate
    def step(inputs, weighting):
        loss = (result_of(model, inputs) * weighting).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    with dpt.no_grad():
        weighting = cases.weighting(result_of(model.eval(), inputs).shape)
    model.train()
    return [step(inputs, weighting).item() for _ in range(cases.STEPS)], step
