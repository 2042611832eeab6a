"""Generated loops against NumPy: in packs, with several reductions, and with several sweeps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.backends.cuda import loops
from dpt.compiler.fuse import is_staged
from dpt.ir.structural import FUSED
from dpt.nn import functional as F
from tests.plans import plan_of

pytestmark = pytest.mark.usefixtures("gpu")

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype="float32"):
    return RANDOM.integers(-9, 10, shape).astype(dtype)


def bodies_of(step):
    return [loop.attrs["body"] for loop in plan_of(step).program.of(FUSED)]


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_packs_that_are_short_unaligned_or_strided(dtype):
    def views(x):
        return [x + x[:, :1], x[:, 1:] * x[:, :-1], x[:, ::-2] - x[0, ::-2], x.T + x.T]

    for shape in [(3, 8), (5, 13), (2, 2), (300, 6)]:
        x = integers(*shape, dtype=dtype)
        for found, expected in zip(dpt.data_parallel(views)(x), views(x), strict=True):
            assert_array_equal(found, expected)


@pytest.mark.parametrize("shape", [(3, 2, 5), (700, 9, 37), (1, 70_001, 1), (2, 0, 3)])
@pytest.mark.parametrize("axes", [(0, 1), (1, 2)])
def test_reductions_of_several_types_share_a_sweep(shape, axes):
    def sums(x, y):
        both = x * y
        return both, both.sum(axes), (x + 1).astype("float64").sum(axes), (x > y).sum(axes)

    arrays, step = (integers(*shape), integers(*shape)), dpt.data_parallel(sums)
    for found, expected in zip(step(*arrays), sums(*arrays), strict=True):
        assert_array_equal(found, expected)
    assert len(bodies_of(step)) == 1


def test_a_sum_down_few_columns_fills_the_card(monkeypatch):
    launched, launch = [], loops.launch
    monkeypatch.setattr(loops, "launch", lambda job: launched.append(job.blocks) or launch(job))
    x = integers(150_000, 64, dtype="float16")
    assert_array_equal(dpt.data_parallel(lambda x: x.astype("float32").sum(0))(x), x.sum(0, "f4"))
    assert launched[0] > 1056


@pytest.mark.parametrize("shape", [(70, 2), (5, 37), (3, 1030), (2, 9001), (0, 5)])
def test_functions_of_rows_and_their_gradients(shape):
    """The rows have one thread, part of a warp, two warps and a whole block."""
    x, pull = RANDOM.normal(size=(2, *shape))
    labels = RANDOM.integers(shape[1], size=shape[0])

    @dpt.data_parallel
    def step(x, pull, labels):
        x.stop_gradient = False
        losses = F.cross_entropy(x, labels, reduction="none")
        results = F.softmax(x + pull), F.layer_norm(x, shape[1]), losses
        pulls = pull, pull, pull[:, 0]
        return *results, *(dpt.grad(y, x, g)[0] for y, g in zip(results, pulls, strict=True))

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    def mean(x):
        return x.sum(1, keepdims=True) / shape[1]

    p, chosen = softmax(x + pull), np.arange(shape[1]) == labels[:, None]
    deviation = np.sqrt(mean((x - mean(x)) ** 2) + 1e-5)
    standard = (x - mean(x)) / deviation
    expected = [
        p,
        standard,
        -np.log(softmax(x)[chosen]),
        p * (pull - (p * pull).sum(1, keepdims=True)),
        (pull - mean(pull) - standard * mean(pull * standard)) / deviation,
        (softmax(x) - chosen) * pull[:, :1],
    ]
    for found, truth in zip(step(x, pull, labels), expected, strict=True):
        assert_allclose(found, truth, 1e-9, 1e-11)
    assert any(map(is_staged, bodies_of(step)))


def test_a_later_sweep_reads_what_an_earlier_one_stored_and_not_over_its_input():
    def centered(x, y):
        total = x + y
        return total, total.max(1, keepdim=True), x - total.max(1, keepdim=True) * total

    x, y = integers(2, 9, 50)
    x[4, 7] = np.nan
    step, top = dpt.data_parallel(centered), (x + y).max(1, keepdims=True)
    for found, expected in zip(step(x, y), [x + y, top, x - top * (x + y)], strict=True):
        assert_array_equal(found, expected)
    assert len(bodies_of(step)) == 1


def small_convolutional_network():
    model = nn.Sequential(
        *(nn.Conv2D(3, 8, 3, padding=1, bias_attr=False), nn.BatchNorm2D(8), nn.ReLU()),
        *(nn.MaxPool2D(3, 2, 1), nn.Conv2D(8, 8, 3, groups=8), nn.Silu(), nn.Conv2D(8, 6, 1)),
        *(nn.Conv2D(6, 6, 3, 2, 1), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(6, 5)),
    )
    return model, RANDOM.normal(size=(6, 3, 12, 12)).astype("float32"), RANDOM.integers(5, size=6)


def small_language_model():
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 23, "n_positions": 9}
    model = dpt.models.from_config({"model_type": "gpt2", **sizes}, initializer_range=0.3)
    return model, *RANDOM.integers(23, size=(2, 4, 9))


@pytest.mark.parametrize("build", [small_convolutional_network, small_language_model])
def test_gradients_under_auto_cast_are_the_cpus_to_a_few_roundings(build):
    model, *batch = build()
    model.train()
    weights = [x for x in model.parameters() if x.trainable]

    def gradients(x, labels):
        dpt.seed(3)
        with dpt.amp.auto_cast(dtype="bfloat16"):
            return dpt.grad(F.cross_entropy(model(x), labels), weights)

    found = [g.numpy() for g in dpt.data_parallel(gradients)(*batch)]
    dpt.set_device("cpu")
    for ours, theirs in zip(found, gradients(*map(dpt.to_tensor, batch)), strict=True):
        assert_allclose(ours, theirs.numpy(), 0, 2**-5 * np.abs(theirs.numpy()).max())
