"""A model of layers that have one shape, so that only their names tell them apart."""

import numpy as np

import dpt
from dpt import nn

X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)


class Twins(nn.Layer):
    def __init__(self, order="abc", is_tied=False):
        super().__init__()
        for name in order:
            layer = self.add_sublayer(name, nn.Linear(3, 3))
            layer.weight.set_value(np.random.default_rng(ord(name)).normal(size=(3, 3)) / 2)
        if is_tied:
            self.b.weight = self.a.weight
        self.norm, self.dropout = nn.BatchNorm1D(3), nn.Dropout(0.2)

    def forward(self, x):
        return self.c(self.dropout(self.norm(self.b(self.a(x).tanh()))))


def adam(parameters, rate=0.05):
    return dpt.optimizer.Adam(rate, parameters=parameters, weight_decay=0.01)


def one_optimizer(model):
    return {"model": model, "optimizer": adam(model.parameters())}


class Trainer:
    """It updates at every second batch, so that an odd count leaves gradients pending."""

    def __init__(self, folder, order="abc", parts=one_optimizer, decorate=lambda f: f, **options):
        self.model = model = Twins(order, **options)
        dpt.seed(1)
        self.parts, self.progress = parts(model), {"batches": 0}
        optimizers = [x for x in self.parts.values() if isinstance(x, dpt.optimizer.Optimizer)]
        self.optimizer = optimizers[0]

        def step(x, updates):
            (model(x) - x).square().mean().backward()
            for optimizer in optimizers if updates else ():
                optimizer.step()
                optimizer.clear_grad()

        self.step = decorate(step)
        self.checkpointer = dpt.Checkpointer(folder, **self.parts, progress=self.progress)

    def train(self, batches):
        for _ in range(batches):
            self.step(X, self.progress["batches"] % 2 == 1)
            self.progress["batches"] += 1
        return self

    def weights(self):
        return {name: x.tolist() for name, x in self.model.state_dict().items()}


def freeze(layer, is_frozen=True):
    for parameter in layer.parameters():
        parameter.stop_gradient = is_frozen


def adam_first(model):
    """The optimizer's name sorts first, so version 1 keeps the gradients by position too."""
    return {"adam": adam(model.parameters()), "model": model}


def write_sample(folder):
    """How each version's `twins/` was made, by the release that brought the version."""
    trainer = Trainer(folder, parts=adam_first)
    freeze(trainer.model.a)
    trainer.checkpointer.restore()
    trainer.train(2)
    freeze(trainer.model.a, False)
    trainer.train(3).checkpointer.save()
    return trainer
