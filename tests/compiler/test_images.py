"""The passes that keep images channels-last and pool early, against eager code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import nn
from dpt.compiler import pipeline
from dpt.compiler.fuse import domain_of
from dpt.nn import functional as F

X = np.random.default_rng(0).normal(size=(5, 2, 8, 6))


@pytest.fixture
def stages(monkeypatch):
    """The last step's program after each pass, all verified."""
    found = {}

    def passes(*arguments):
        for name, program in pipeline.passes(*arguments):
            if name != "localize":
                program.verify()
            found[name] = program
            yield name, program

    monkeypatch.setattr("dpt.runtime.execution.plan.passes", passes)
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    dpt.set_default_dtype("float64")
    return found


def check(body, *others):
    """`body` goes between two convolutions, and may return further results."""
    first = nn.Conv2D(2, 4, 3, padding=1, bias_attr=nn.initializer.Normal())
    last = nn.Conv2D(4, 3, 1)
    weights = [p for x in (first, last, *others) for p in x.parameters() if not p.stop_gradient]

    def step(x):
        y, *more = body(first(x))
        loss = last(y).sin().mean() + sum(z.astype("float64").sin().mean() for z in more)
        return [loss, *more, *dpt.grad(loss, weights)]

    for found, truth in zip(dpt.data_parallel(step)(X), step(X), strict=True):
        assert_allclose(found.numpy(), truth.numpy(), 1e-10, 1e-13, strict=True)


def test_no_image_is_transposed_or_gathered_between_convolutions(stages):
    batch, group = nn.BatchNorm2D(4), nn.GroupNorm(2, 4)

    def body(x):
        x = F.pad(F.relu(x + group(F.gelu(batch(x)))), [1, 0, 0, 1], "reflect")
        return [F.avg_pool2d(dpt.concat([x[:, 2:], x[:, :2]], 1), 2)]

    check(body, batch, group)
    moved = [x.output for x in stages["copy"] if x.type in ("copy", "all_gather")]
    assert not [x for x in moved if x.shape[0] == 5 and np.prod(x.shape[1:]) > X[0].size]


def test_nothing_but_the_pool_sees_the_large_image(stages):
    check(lambda x: [F.max_pool2d(F.relu(x), 3, 2, 1)])
    users = [x.type for x in stages["images"] if any(y.shape == (5, 8, 6, 4) for y in x.inputs)]
    assert users == ["window_max", "convolution_to_filters"]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: F.max_pool2d(F.relu(x), 2, return_mask=True),
        lambda x: [F.max_pool2d(y := F.relu(x), 2), y],
        lambda x: [F.max_pool2d(F.relu(x + np.sin(np.arange(6))), 2)],
        lambda x: [F.max_pool2d(F.leaky_relu(x), 2), x.max([1, 3])],
        lambda x: [F.avg_pool2d(F.relu(x), 3, 2, 1), x.transpose([0, 2, 3, 1])],
    ],
)
def test_other_neighbours_of_a_pool_keep_their_meaning(stages, body):
    check(body)


@pytest.mark.parametrize("activation", [F.relu6, F.silu])
def test_a_batch_norm_takes_four_passes_and_writes_two_images(stages, activation):
    dpt.set_default_dtype("float32")
    layers = nn.Sequential(nn.Conv2D(2, 4, 3, 1, 1, bias_attr=False), norm := nn.BatchNorm2D(4))
    last = nn.Conv2D(4, 3, 1)

    def step(x):
        loss = last(activation(layers(x))).sin().mean()
        return dpt.grad(loss, [layers[0].weight, norm.weight, norm.bias])

    x, image = X.astype("float32"), (5, 8, 6, 4)
    for found, truth in zip(dpt.data_parallel(step)(x), step(x), strict=True):
        assert_allclose(found.numpy(), truth.numpy(), 1e-4, 1e-7)
    loops = [x for x in stages["fuse"] if x.type == "fused" and domain_of(x) == image]
    assert [sum(y.shape == image for y in x.outputs) for x in loops] == [0, 1, 0, 1]


def test_filters_and_their_gradients_are_not_copied(stages):
    check(lambda x: [x])
    copied = [x.output.shape for x in stages["filters"] if x.type == "copy"]
    assert not {(4, 3, 3, 2), (4, 2, 3, 3), (3, 1, 1, 4), (3, 4, 1, 1)}.intersection(copied)
    assert len([x for x in stages["filters"] if x.type == "convolution_to_stored_filters"]) == 2
