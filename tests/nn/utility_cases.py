"""Uses of `nn.utils` and initializers that run on dpt and on Paddle alike.

To record: `python -m tests.nn.utility_cases`, with Paddle installed.
"""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np

from tests.nn.transformer_cases import filled, numbers

RECORD = Path(__file__).with_name("paddle_utilities.json")
BATCHES = numbers(3, 5, 2, 3)
NORMS = {
    "weight_norm": lambda utils, layer: utils.weight_norm(layer),
    "weight_norm by input": lambda utils, layer: utils.weight_norm(layer, dim=1),
    "weight_norm whole": lambda utils, layer: utils.weight_norm(layer, dim=None),
    "spectral_norm": lambda utils, layer: utils.spectral_norm(layer, n_power_iterations=2),
}
CLIPS = {
    "norm": lambda utils, parameters: utils.clip_grad_norm_(parameters, 0.25),
    "norm 1": lambda utils, parameters: utils.clip_grad_norm_(parameters, 0.25, 1),
    "norm inf": lambda utils, parameters: utils.clip_grad_norm_(parameters, 0.25, math.inf),
    "loose norm": lambda utils, parameters: utils.clip_grad_norm_(parameters, 99.0),
    "value": lambda utils, parameters: utils.clip_grad_value_(parameters, 0.25),
}


def state_of(layer):
    return {name: x.numpy() for name, x in sorted(layer.state_dict().items())}


def normed(fw, case):
    return NORMS[case](fw.nn.utils, filled(fw.nn.Conv1D(2, 3, 2)))


def loss_of(layer, x):
    return ((layer(x) - 1) ** 2).mean()


def trained(fw, case, decorate=lambda step: step):
    layer = normed(fw, case)
    if case == "spectral_norm":  # whose vectors start at random
        filled(layer)
    optimizer = fw.optimizer.SGD(0.5, parameters=layer.parameters())

    @decorate
    def step(x):
        loss_of(layer, x).backward()
        optimizer.step()
        optimizer.clear_grad()

    for x in BATCHES:
        step(fw.to_tensor(x))
    return state_of(layer)


def clipped(fw, case, decorate=lambda step: step, sparse=False):
    """The gradients of two batches accumulate before each update."""
    model = filled(fw.nn.Sequential(fw.nn.Embedding(7, 2, sparse=sparse), fw.nn.Linear(2, 1)))
    optimizer, norms = fw.optimizer.Adagrad(0.5, parameters=model.parameters()), []

    @decorate
    def step(ids, updates):
        loss_of(model, ids).backward()
        if not updates:
            return None
        norm = CLIPS[case](fw.nn.utils, model.parameters())
        optimizer.step()
        optimizer.clear_grad()
        return norm

    for i, ids in enumerate([[1, 3], [3, 0], [5, 5], [1, 2]]):
        if (norm := step(fw.to_tensor(ids), i % 2 == 1)) is not None:
            norms.append(norm.item())
    return {"norms": np.array(norms), **state_of(model)}


def dirac(fw):
    initializer = fw.nn.initializer.Dirac(2)
    return {"weight": fw.create_parameter([6, 2, 2, 3], "float32", None, initializer).numpy()}


CASES = {
    **{name: partial(trained, case=name) for name in NORMS},
    **{name: partial(clipped, case=name) for name in CLIPS},
    "dirac": dirac,
}

if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    lines = [f'"source": "PaddlePaddle {paddle.__version__}, CPU, float64"']
    for name, case in CASES.items():
        found = {key: x.round(9).tolist() for key, x in case(paddle).items()}
        lines.append(f'"{name}": {json.dumps(found)}')
    RECORD.write_text("{" + ",\n".join(lines) + "}\n")
