import copy
import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.optimizer import SGD, Adagrad, Adam, AdamW, Momentum
from dpt.runtime.debugging import hooks
from dpt.testing.updates import inputs_of
from tests.optimizer import cases

PADDLE = json.loads(Path(__file__).with_name("paddle_weights.json").read_text())


def static(case, wrap):
    dpt.enable_static()
    layer, optimizer = cases.build(dpt, case)
    optimizer.minimize(cases.loss_of(layer, dpt.static.data("x", [-1, 2])))
    executor, program = dpt.static.Executor(), wrap(dpt.static.default_main_program())
    executor.run(dpt.static.default_startup_program())
    for x in cases.BATCHES:
        executor.run(program, {"x": x})
    return cases.flat(layer)


WAYS = {
    "eager": lambda case: cases.eager(dpt, case),
    "decorated": lambda case: cases.eager(dpt, case, dpt.data_parallel),
    "static": lambda case: static(case, lambda program: program),
    "compiled": lambda case: static(case, dpt.static.CompiledProgram),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", cases.CASES)
def test_weights_match_paddle(case, way, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    assert_allclose(WAYS[way](case), PADDLE[case], rtol=1e-5)


def one():
    return dpt.to_tensor([1.0], stop_gradient=False)


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_a_new_rate_takes_effect(decorate):
    w = one()
    optimizer = SGD(0.5, [w, w])

    @decorate
    def step(x):
        optimizer.minimize((w * x).sum())
        optimizer.clear_grad()

    step(np.ones(1))
    optimizer.set_lr(0.125)
    step(np.ones(1))
    assert (w.item(), optimizer.get_lr()) == (0.375, 0.125)


def test_a_new_rate_takes_effect_in_a_static_program():
    dpt.enable_static()
    w = dpt.static.create_parameter([1], "float32", is_bias=True)
    optimizer = SGD(0.5)
    optimizer.minimize(w.sum())
    executor = dpt.static.Executor()
    executor.run(dpt.static.default_startup_program())
    executor.run()
    optimizer.set_lr(0.125)
    assert executor.run(fetch_list=[w]) == [-0.625]


@pytest.mark.parametrize(("set_to_zero", "expected"), [(True, -0.5), (False, 0)])
def test_momentum_coasts_on_a_zeroed_gradient(set_to_zero, expected):
    w = one()
    optimizer = Momentum(1, 0.5, [w])
    w.sum().backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero)
    optimizer.step()
    assert w.item() == expected


def test_minimize_updates_the_parameters_that_it_is_given():
    a, b, c = one(), one(), one()
    SGD(1, [a]).minimize((a + b + c).sum(), parameters=[b, c], no_grad_set={c})
    assert [a.item(), b.item(), c.item()] == [1, 0, 1]


def test_a_deep_copy_keeps_its_momentum():
    w = one()
    optimizer = Momentum(1, 0.5, [w])
    optimizer.minimize(w.sum())
    twin, twins_optimizer = copy.deepcopy((w, optimizer))
    twins_optimizer.minimize(twin.sum())
    assert (w.item(), twin.item()) == (0, -1.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: SGD(0.1), "needs parameters="),
        (lambda w: SGD(0.1, []), "non-empty"),
        (lambda w: SGD(0.1, w), "list of tensors"),
        (lambda w: SGD(0.1, [w * 2]), "leaf tensors"),
        (lambda w: SGD(float("nan"), [w]), "learning rate must be finite"),
        (lambda w: SGD(0.1, [w], -1), "weight_decay must be"),
        (lambda w: Momentum(0.1, [w]), "momentum must be a number.*parameters="),
        (lambda w: SGD([w], 0.1), "learning rate must be a number.*parameters="),
        (lambda w: SGD("1e-3", [w]), r"not str. Convert it with float\(...\).$"),
        (lambda w: SGD(0.1, dpt.nn.Linear(1, 1)), "must be a list, not Linear"),
        (lambda w: SGD(0.1, [{"params": dpt.nn.Linear(1, 1).parameters}]), "list, not method"),
        (lambda w: dpt.optimizer.lr.StepDecay(SGD(0.1, [w]), 10), "takes no optimizer"),
        (lambda w: Adagrad(0.1, -1, [w]), "epsilon must be"),
        (lambda w: Adam(beta2=1, parameters=[w]), "beta2 must be below 1"),
        (lambda w: AdamW(parameters=[w], weight_decay=abs), "is a number"),
        (lambda w: SGD(0.1, [w], grad_clip=1.0), "grad_clip must be"),
        (lambda w: SGD(0.1, [{"params": [w], "momentum": 0.5}]), "this one has.*momentum"),
        (lambda w: SGD(0.1, [{"params": [w]}, {"params": w}]), "two parameter groups"),
        (lambda w: dpt.nn.ClipGradByNorm(0), "must be positive"),
        (lambda w: dpt.nn.ClipGradByValue(-1), "min <= max"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(one())


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_an_unused_weight_neither_decays_nor_ages(decorate, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    used, late = one(), one()
    optimizer = AdamW(0.25, parameters=[used, late], weight_decay=1)

    @decorate
    def step(x, both):
        optimizer.minimize(((used + late if both else used) * x).sum())
        optimizer.clear_grad()

    step(np.ones(4), False)
    assert late.item() == 1
    step(np.ones(4), True)
    assert_allclose([used.item(), late.item()], [0.125, 0.5], rtol=1e-5)


def test_changes_to_clipping_take_effect_in_a_step():
    w, clip = dpt.create_parameter([1], "float32", is_bias=True), dpt.nn.ClipGradByValue(1)
    optimizer = SGD(1, [{"params": w, "grad_clip": clip}])

    @dpt.data_parallel
    def step(x):
        optimizer.minimize((w * x).sum())
        optimizer.clear_grad()
        return w

    x = np.full(1, 8.0)
    assert [step(x).item(), step(x).item()] == [-1, -2]
    clip.max = 2
    assert step(x).item() == -4
    w.need_clip = False
    assert step(x).item() == -12


def test_a_check_sees_raw_gradients_and_hyperparameters(monkeypatch):
    seen = {}

    def note(*update):
        seen.update({(kind, name): float(value) for kind, name, value in inputs_of(*update)})

    monkeypatch.setattr(hooks, "before_update", note)
    w, clip = one(), dpt.nn.ClipGradByNorm(2)
    Momentum(0.5, 0.25, [w], weight_decay=0.125, grad_clip=clip).minimize(8 * w.sum())
    assert seen == {
        ("gradient", w.name): 8,
        ("hyperparameter", "momentum_0.learning_rate"): 0.5,
        ("hyperparameter", "momentum_0.momentum"): 0.25,
        ("hyperparameter", "momentum_0.weight_decay"): 0.125,
        ("hyperparameter", "momentum_0.grad_clip.clip_norm"): 2,
    }


def test_a_new_optimizer_is_its_own_options_and_an_equation():
    class Shaped(dpt.optimizer.Optimizer):
        _checks: ClassVar = {"shape": lambda name, function: function}

        def _change(self, update, options):
            return update.rate * options["shape"](update.gradient)

    weight = dpt.to_tensor([3.0, -2.0], stop_gradient=False)
    Shaped(0.5, [weight], shape=dpt.sign).minimize((weight**2).sum())
    assert weight.tolist() == [2.5, -1.5]
