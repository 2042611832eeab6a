"""Optimizer settings and a problem to try them on.

`fw` is the framework: paddle_weights.json holds `eager(fw, case)` with PaddlePaddle 2.6.2 as `fw`.
"""

import numpy as np

# The optimizer, its options, and the weight's own ParamAttr options.
CASES = {
    "sgd": ("SGD", {}, {}),
    "sgd_decay": ("SGD", {"weight_decay": 0.3}, {}),
    "sgd_l1": ("SGD", {"weight_decay": ("L1Decay", 0.3)}, {}),
    "momentum": ("Momentum", {}, {}),
    "momentum_decay": ("Momentum", {"momentum": 0.7, "weight_decay": 0.3}, {}),
    "nesterov": ("Momentum", {"use_nesterov": True}, {}),
    "nesterov_decay": ("Momentum", {"use_nesterov": True, "weight_decay": ("L2Decay", 0.3)}, {}),
    "own_decay": ("Momentum", {"weight_decay": 0.3}, {"regularizer": ("L1Decay", 0.1)}),
    "own_rate": ("Momentum", {}, {"learning_rate": 0.25}),
    "frozen": ("Momentum", {"weight_decay": 0.3}, {"trainable": False}),
    "adagrad": ("Adagrad", {}, {}),
    "adagrad_decay": ("Adagrad", {"weight_decay": 0.3}, {}),
    "adagrad_options": ("Adagrad", {"epsilon": 0.2, "initial_accumulator_value": 0.5}, {}),
}
BATCHES = np.sin(np.arange(40, dtype="float32") ** 2).reshape(4, 5, 2)


def build(fw, case):
    def resolved(options):
        return {
            key: getattr(fw.regularizer, x[0])(x[1]) if isinstance(x, tuple) else x
            for key, x in options.items()
        }

    kind, options, own = CASES[case]
    first = fw.nn.initializer.Assign(np.array([[0.5], [-1.5]], "float32"))
    layer = fw.nn.Linear(2, 1, fw.ParamAttr(initializer=first, **resolved(own)))
    optimizer = getattr(fw.optimizer, kind)(0.1, parameters=layer.parameters(), **resolved(options))
    return layer, optimizer


def loss_of(layer, x):
    return ((layer(x) - 1) ** 2).mean()


def flat(layer):
    return np.concatenate([p.numpy().ravel() for p in layer.parameters()]).tolist()


def eager(fw, case, decorate=lambda step: step):
    layer, optimizer = build(fw, case)

    @decorate
    def step(x):
        loss_of(layer, x).backward()
        optimizer.step()
        optimizer.clear_grad()

    for x in BATCHES:
        step(fw.to_tensor(x))
    return flat(layer)
