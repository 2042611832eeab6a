"""Whole training runs on any number of GPU workers, against one CPU and against Paddle."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import collectives
import dpt
from dpt.nn import functional as F
from dpt.tensor.mode import current_device
from tests.amp import cases as amp_cases
from tests.compiler import cases
from tests.examples import training
from tests.examples.test_training import PADDLE
from tests.sharded.training import SHARDED

pytestmark = pytest.mark.usefixtures("gpu")

RUNS = [(model, {}) for model in cases.MODELS] + [
    ("masked tokens", cases.SETTINGS["no reuse"]),
    ("masked tokens", cases.SETTINGS["micro reduce"]),
    ("masked tokens", cases.SETTINGS["reference"]),
    ("bag of words", cases.SETTINGS["reduce"]),
    ("masked tokens", cases.SETTINGS["sharded"]),
    ("bag of words", cases.SETTINGS["sharded"]),
    ("time-major", cases.SETTINGS["sharded"]),
    ("contrastive", {"trace": False}),
]


@pytest.mark.parametrize(("model", "settings"), RUNS)
def test_training_matches_the_cpu_and_replicas_stay_equal(model, settings):
    dpt.set_default_dtype("float64")
    found = cases.train(cases.MODELS[model], dpt.data_parallel(**settings))
    assert len(set(collectives.init().all_gather_object(cases.checksum(found)))) == 1
    dpt.set_device("cpu")
    expected = cases.train(cases.MODELS[model], lambda step: step)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def test_bitwise_mode(monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    test_training_matches_the_cpu_and_replicas_stay_equal("masked tokens", {})


def parallel(step):
    return dpt.data_parallel(step) if callable(step) else dpt.static.CompiledProgram(step)


@pytest.mark.parametrize("program", training.PROGRAMS)
def test_losses_match_paddle(program):
    losses = [loss for loss, _, _ in program(dpt, parallel)]
    assert_allclose(losses, PADDLE[program.__name__], rtol=1e-5)


def test_one_workers_bad_label_stops_the_step_on_all():
    weight = dpt.create_parameter([2, 3], "float32")
    optimizer, before = dpt.optimizer.SGD(1, [weight]), weight.numpy()

    @dpt.data_parallel
    def step(x, y):
        optimizer.minimize(F.cross_entropy(x @ weight, y))
        optimizer.clear_grad()

    step(np.ones((4, 2)), np.array([0, 1, 2, 5]))
    with pytest.raises(ValueError, match=r"Label (5|\(in another worker's rows\)) is out"):
        weight.numpy()
    assert (weight.numpy() == before).all()


def test_a_sort_may_come_while_gradients_are_being_summed():
    def train(decorate):
        dpt.seed(1)
        model = dpt.nn.Sequential(dpt.nn.Linear(4, 8), dpt.nn.Tanh(), dpt.nn.Linear(8, 5))
        optimizer = dpt.optimizer.SGD(0.1, model.parameters())

        @decorate
        def step(x):
            (scores := model(x)).topk(2)[0].square().mean().backward()
            order = scores.argsort()
            optimizer.step()
            optimizer.clear_grad()
            return order

        orders = [step(x).numpy() for x in np.random.default_rng(0).random((3, 7, 4), "f4")]
        return np.concatenate([x.ravel() for x in (*orders, model[0].weight.numpy())])

    found = train(dpt.data_parallel(**cases.SETTINGS["no reuse"]))  # a bucket for each
    dpt.set_device("cpu")
    assert_allclose(found, train(lambda step: step), atol=1e-6)


@pytest.mark.computes_nothing
def test_sharding_frees_the_whole_weights_of_earlier_steps():
    weight, x = dpt.create_parameter([512, 128], "float32"), np.ones((2, 512), "float32")
    optimizer, expected = dpt.optimizer.SGD(1, [weight]), x @ weight.numpy()

    def train(x):
        optimizer.minimize((x @ weight).sum())
        optimizer.clear_grad()

    predict = dpt.data_parallel(lambda x: x @ weight)
    assert_allclose(predict(x), expected, atol=1e-5)
    whole = weakref.ref(weight._storage().buffer(current_device()))
    dpt.data_parallel(build_strategy=SHARDED)(train)(x)
    assert (whole() is None) == (collectives.init().size > 1)
    assert_allclose(predict(x), expected - 1024, rtol=1e-5)


@pytest.mark.parametrize("case", amp_cases.CASES)
def test_mixed_precision(case):
    case()
