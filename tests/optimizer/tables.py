"""Trains an embedding.

paddle_tables.json holds `train(fw, case)` with PaddlePaddle 2.6.2, in float64 for Adam.
"""

import numpy as np

CASES = {
    "sgd": ("SGD", lambda nn: {}),
    "sgd_clip_value": ("SGD", lambda nn: {"grad_clip": nn.ClipGradByValue(0.1)}),
    "sgd_clip_norm": ("SGD", lambda nn: {"grad_clip": nn.ClipGradByNorm(0.1)}),
    "adagrad_clipped": ("Adagrad", lambda nn: {"grad_clip": nn.ClipGradByGlobalNorm(0.1)}),
    "lazy_adam": ("Adam", lambda nn: {"lazy_mode": True}),
    "dense_adam": ("Adam", lambda nn: {}),
    "dense_adamw": ("AdamW", lambda nn: {"lazy_mode": True}),
    "dense_momentum": ("Momentum", lambda nn: {}),
    "dense_lamb": ("Lamb", lambda nn: {}),
    "dense_decay": ("Adagrad", lambda nn: {"weight_decay": 0.1}),
    "dense_clip_above_zero": ("SGD", lambda nn: {"grad_clip": nn.ClipGradByValue(0.5, 0.1)}),
    "dense_tied": ("Adagrad", lambda nn: {}),
}
BATCHES = np.array([[1, 3, 1, 0, 1], [2, 2, 5, 3, 0], [5, 1, 5, 5, 2]])


def build(fw, case, sparse):
    first = fw.nn.initializer.Assign(
        np.sin(np.arange(14, dtype=fw.get_default_dtype())).reshape(7, 2)
    )
    table = fw.nn.Embedding(7, 2, sparse=sparse, weight_attr=fw.ParamAttr(initializer=first))
    kind, options = CASES[case]
    optimizer = getattr(fw.optimizer, kind)(0.1, parameters=table.parameters(), **options(fw.nn))

    def loss_of(ids):
        vectors = table(ids) @ table.weight.T if case == "dense_tied" else table(ids)
        return ((vectors - 2) ** 2).mean()

    return table, optimizer, loss_of


def train(fw, case, decorate=lambda step: step, sparse=False):
    table, optimizer, loss_of = build(fw, case, sparse)

    @decorate
    def step(ids):
        loss_of(ids).backward()
        optimizer.step()
        optimizer.clear_grad()

    for ids in BATCHES:
        step(fw.to_tensor(ids))
    return table.weight.numpy().ravel().tolist()
