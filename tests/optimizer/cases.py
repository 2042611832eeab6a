"""Optimizer settings and a problem to try them on.

`fw` is the framework: paddle_weights.json holds `eager(fw, case)` with PaddlePaddle 2.6.2 as `fw`.
For Adam its default dtype was float64, since in float32 it loses digits in 1 - beta2 ** t.
"""

import numpy as np

GLOBAL_NORM = ("ClipGradByGlobalNorm", 1.5)
# The optimizer, its options, and the weight's own ParamAttr options. "groups" has one a parameter.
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
    "rmsprop": ("RMSProp", {}, {}),
    "rmsprop_options": (
        "RMSProp",
        {"rho": 0.7, "epsilon": 0.2, "momentum": 0.5, "centered": True, "weight_decay": 0.3},
        {"learning_rate": 0.25},
    ),
    "adam": ("Adam", {}, {}),
    "adam_options": ("Adam", {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.2}, {}),
    "adam_decay": ("Adam", {"weight_decay": 0.9}, {"learning_rate": 0.25}),
    "adamw": ("AdamW", {}, {}),
    "adamw_own": ("AdamW", {"weight_decay": 0.3}, {"regularizer": ("L1Decay", 0.5)}),
    "adamw_exempt": (
        "AdamW",
        {"weight_decay": 0.5, "apply_decay_param_fun": lambda name: ".w_" in name},
        {"learning_rate": 0.25},
    ),
    "adamax": ("Adamax", {"beta2": 0.75, "epsilon": 0.2, "weight_decay": 0.3}, {}),
    "adadelta": ("Adadelta", {"epsilon": 0.2, "rho": 0.7, "weight_decay": 0.3}, {}),
    "lamb": ("Lamb", {"grad_clip": GLOBAL_NORM}, {"learning_rate": 0.25}),
    "lamb_exempt": (
        "Lamb",
        {"lamb_weight_decay": 0.5, "exclude_from_weight_decay_fn": lambda p: p.ndim == 1},
        {},
    ),
    "lamb_always": ("Lamb", {"lamb_weight_decay": 0.0, "epsilon": 0.2, "always_adapt": True}, {}),
    "clip_value": ("SGD", {"grad_clip": ("ClipGradByValue", 0.5, -0.25)}, {}),
    "clip_norm": ("Adagrad", {"grad_clip": ("ClipGradByNorm", 1.5)}, {}),
    "clip_global": ("Momentum", {"grad_clip": GLOBAL_NORM, "weight_decay": 0.3}, {}),
    "clip_exempt": ("SGD", {"grad_clip": GLOBAL_NORM}, {"need_clip": False}),
    "groups": (
        "Momentum",
        {
            "weight_decay": 0.3,
            "groups": [{"learning_rate": 0.5, "momentum": 0.5}, {"weight_decay": 0.0}],
        },
        {},
    ),
    "groups_clipped": ("SGD", {"grad_clip": GLOBAL_NORM, "groups": [{}, {}]}, {}),
    "groups_adamw": (
        "AdamW",
        {"groups": [{"weight_decay": 0.5}, {"epsilon": 0.5, "learning_rate": 2.0}]},
        {},
    ),
}
BATCHES = np.sin(np.arange(40, dtype="float32") ** 2).reshape(4, 5, 2)


def build(fw, case):
    def made(name, *arguments):
        return getattr(fw.nn if "Clip" in name else fw.regularizer, name)(*arguments)

    def resolved(options):
        return {key: made(*x) if isinstance(x, tuple) else x for key, x in options.items()}

    kind, options, own = CASES[case]
    first = fw.nn.initializer.Assign(np.array([[0.5], [-1.5]], fw.get_default_dtype()))
    layer = fw.nn.Linear(2, 1, fw.ParamAttr(initializer=first, **resolved(own)))
    options, parameters = resolved(options), layer.parameters()
    if groups := options.pop("groups", None):
        parameters = [{"params": [p], **groups[i]} for i, p in enumerate(parameters)]
    return layer, getattr(fw.optimizer, kind)(0.1, parameters=parameters, **options)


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
        step(fw.to_tensor(x, fw.get_default_dtype()))
    return flat(layer)
