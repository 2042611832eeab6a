"""Loops to run with `dpt.scan` and with the Python loop that it stands for.

Each case builds its layers, and returns them and a function of (scan, x) that gives a list of
tensors. `x` is [5, 4, 3]: batch, time and width.
"""

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.runtime.nesting import leaves, map_leaves

X = np.sin(np.arange(60.0) ** 2).reshape(5, 4, 3)
CASES, MIXING = {}, {"batch_norm", "centred", "over_the_batch"}
"""Those of MIXING mix the rows of the batch, so they have to gather it."""


def python_loop(function, carry, xs=None, length=None, reverse=False, *, axis=0):
    ys, steps = {}, length or next(iter(leaves(xs).values())).shape[axis]
    for t in range(steps)[:: -1 if reverse else 1]:
        at = (*[slice(None)] * axis, t)
        carry, ys[t] = function(
            carry, map_leaves(lambda x, _, at=at: x if x is None else x[at], xs)
        )

    def stacked(y, path):
        steps = [leaves(ys[t])[path] for t in sorted(ys)]
        return None if y is None else dpt.stack(steps, min(axis, y.ndim))

    return carry, map_leaves(stacked, ys[0])


def case(build):
    CASES[build.__name__] = build


def zeros(x):
    return dpt.zeros([dpt.shape(x)[0], 3])


@case
def structures():
    mix, scale = nn.Linear(3, 3), nn.LayerNorm(3)

    def step(state, now):
        a, b = state["pair"]
        h = dpt.tanh(scale(mix(a)) + now["x"] * b.detach())
        return {"count": state["count"] + 1, "pair": (b, h)}, (h, None, [a, now["x"] > 0])

    def run(scan, x):
        first = {"pair": (zeros(x), x[:, 0]), "count": dpt.to_tensor(0)}
        return scan(step, first, {"x": x, "unused": x * 2}, reverse=True, axis=1)

    return [mix, scale], run


@case
def time_first_with_attention():
    query = nn.Linear(3, 3)

    def run(scan, x):
        memory = query(x)

        def step(h, now):
            weights = F.softmax(memory @ (query(h) + now).unsqueeze(2), 1)
            return F.gelu((weights * memory).sum(1)), weights

        return scan(step, zeros(x), x.transpose([1, 0, 2]))

    return [query], run


@case
def noise():
    mix = nn.Linear(3, 3)

    def step(h, now):
        weight = mix.weight + dpt.rand([3, 3])
        h = F.dropout(dpt.tanh(h @ weight + now), 0.4) + dpt.randn(dpt.shape(h)) + mix.bias
        return h, h

    return [mix], lambda scan, x: [scan(step, zeros(x), x, axis=1), dpt.rand([2])]


@case
def computed_weights():
    mix = nn.Linear(3, 3)

    def step(h, now):
        return h @ F.normalize(mix.weight, axis=0) + now * F.softplus(mix.bias), None

    return [mix], lambda scan, x: scan(step, zeros(x), x, axis=1)


@case
def decoder_with_a_running_loss():
    table, head = nn.Embedding(5, 3), nn.Linear(3, 5)

    def step(state, now):
        ids, loss = state
        scores = head(table(ids) + now)
        return (
            scores.argmax(1),
            loss + F.cross_entropy(scores, ids, reduction="sum"),
        ), scores.mean()

    def run(scan, x):
        return scan(step, (x[:, 0].argmax(1), dpt.zeros([])), x, axis=1)

    return [table, head], run


@case
def nested():
    mix = nn.Linear(3, 3)

    def outer(h, now):
        h, inner = scan_in_use[0](lambda g, _: (dpt.tanh(mix(g) + now), g), h, length=2, axis=1)
        return h, inner.sum(1)

    def run(scan, x):
        scan_in_use[:] = [scan]
        return scan(outer, zeros(x), x, axis=1)

    scan_in_use = []
    return [mix], run


class Reversal(dpt.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(dpt.cos(x))
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensor()[0]


@case
def writes_and_gradients_of_ones_own():
    mix = nn.Linear(3, 3)

    def run(scan, x):
        first, other = zeros(x), x[:, 0] * 1
        first[:, 0], other[:, 1] = x[:, 1, 1], 2

        def step(h, now):
            h = Reversal.apply(h * now + other)
            h.register_hook(lambda gradient: gradient.clip(-1, 1))
            written = h * 1
            written[:, 2] = mix.bias[0]
            return written, (mix.weight, now)

        return scan(step, first, x, axis=1)

    return [mix], run


@case
def convolution():
    conv = nn.Conv1D(1, 1, 3, padding=1)

    def step(h, now):
        return dpt.tanh(conv(h.unsqueeze(1)).squeeze(1) + now), dpt.sqrt(h * 0).detach()

    return [conv], lambda scan, x: scan(step, zeros(x), x, axis=1)


@case
def batch_norm():
    norm = nn.BatchNorm1D(3)

    def run(scan, x):
        return [scan(lambda h, now: (norm(h + now), h), zeros(x), x, axis=1), norm._mean * 1]

    return [norm], run


@case
def centred():
    return [], lambda scan, x: scan(lambda h, now: (h - h.mean(0) + now, h), x[:, 0], x, axis=1)


@case
def over_the_batch():
    return [], lambda scan, x: scan(lambda h, row: (h * 0.5 + row, h * row), dpt.ones([4, 3]), x)


def outputs_and_gradients(layers, run, scan, x):
    x.stop_gradient = False
    outputs = [y for y in leaves(run(scan, x)).values() if y is not None]
    loss = sum(dpt.sin(y * (i + 1)).sum() for i, y in enumerate(outputs) if y.dtype.kind == "f")
    trained = [p for layer in layers for p in layer.parameters() if p.trainable]
    return outputs, dpt.grad(loss, [x, *trained])
