"""Models that pass their blocks to `wrap`, which is `dpt.recompute` or a plain call."""

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

X = np.random.default_rng(0).normal(size=(5, 4, 6)).astype("float32")
CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def call(function, *args, **kwargs):
    return function(*args, **kwargs)


def feed_forward():
    return nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Dropout(0.3), nn.Linear(9, 6))


@case
def transformer(wrap):
    layers = nn.LayerList(nn.TransformerEncoderLayer(6, 2, 8, 0.2) for _ in range(2))
    return layers, lambda x: wrap(layers[1], wrap(layers[0], x), src_mask=x[:1, :, :4])


@case
def images(wrap):
    block = nn.Sequential(nn.Conv2D(2, 2, 3, padding=1), nn.BatchNorm2D(2), nn.ReLU())
    pooled = nn.Sequential(block, nn.MaxPool2D(2))
    return block, lambda x: wrap(pooled, wrap(block, x.reshape([-1, 2, 3, 4])))


@case
def nested(wrap):
    layers = nn.LayerList(feed_forward() for _ in range(3))

    def outer(x):
        y = wrap(lambda: wrap(layers[0], x.sin()) * layers[1](x))
        return {"sum": wrap(layers[2], y).tanh() + y, "more": [y.exp(), None]}

    def run(x):
        found = wrap(outer, x)
        return found["sum"] * found["more"][0]

    return layers, run


@case
def frozen_input_in_half_precision(wrap):
    layers = nn.LayerList([feed_forward(), feed_forward()])
    layers[0][0].weight.stop_gradient = layers[0][0].bias.stop_gradient = True

    def run(x):
        with dpt.amp.auto_cast(dtype="float16"):
            return wrap(layers[1], wrap(layers[0], x.detach())).astype("float32")

    return layers, run


@case
def writes_hooks_and_selections(wrap):
    layer = feed_forward()

    def block(x):
        y = layer(x)
        y.register_hook(lambda gradient: gradient * 2)
        z = y.sin()
        z[:, 1] = y[:, 0] * y[:, 2]
        return z.cos() * z[z.sum([1, 2]) > 0].exp().sum()

    return layer, lambda x: wrap(block, x)


@case
def recurrent(wrap):
    cell, layer = nn.GRU(6, 6), feed_forward()

    def block(x):
        return dpt.scan(lambda h, now: (wrap(layer, h + now), h), x[:, 0], cell(x)[0], axis=1)[1]

    return nn.LayerList([cell, layer]), lambda x: wrap(block, x)


@case
def penalty_on_a_gradient(wrap):
    layer = feed_forward()

    def run(x):
        x = x * layer[3].bias.exp()
        y = wrap(lambda x: F.softmax(layer(x)) * x, x)
        return y + dpt.grad(y.sum(), x, create_graph=True)[0] ** 2

    return layer, run


def training(name, wrap):
    """A function that gives the loss, the gradients, all state and the next random number."""
    dpt.seed(1)
    layer, run = CASES[name](wrap)

    def step(x):
        loss = run(x).sin().mean()
        gradients = dpt.grad(loss, [p for p in layer.parameters() if p.trainable])
        return [loss, *gradients, *(p * 1 for p in layer.state_dict().values()), dpt.rand([1])]

    return step
