import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.optimizer import SGD, Adam, lr
from tests.optimizer.schedules import METRICS, SCHEDULES, rates

PADDLE = json.loads(Path(__file__).with_name("paddle_rates.json").read_text())
HALVING = [-1, -2, -2.5, -3, -3.25, -3.5]


@pytest.mark.parametrize("pause", [4, 7])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_match_paddle_across_a_resume(name, pause):
    first, second = SCHEDULES[name](lr), SCHEDULES[name](lr)
    seen = rates(first, METRICS[:pause])
    second.set_state_dict(json.loads(json.dumps(first.state_dict())))
    assert_allclose(seen + rates(second, METRICS[pause:]), PADDLE[name], rtol=1e-12)


def halving():
    schedule = lr.StepDecay(1, 2, 0.5)
    w = dpt.create_parameter([1], "float32", is_bias=True)
    return w, schedule, SGD(schedule, [w])


@pytest.mark.parametrize("workers", ["1", "3"])
@pytest.mark.parametrize("way", ["eager", "decorated", "static"])
def test_the_rate_halves_every_two_updates(way, workers, monkeypatch):
    monkeypatch.setenv("CPU_NUM", workers)
    if way == "static":
        dpt.enable_static()
    w, schedule, optimizer = halving()

    def train(x):
        optimizer.minimize((w * x).mean())
        optimizer.clear_grad()

    step = dpt.data_parallel(train) if way == "decorated" else train
    if way == "static":
        train(dpt.static.data("x", [-1]))
        executor = dpt.static.Executor()
        executor.run(dpt.static.default_startup_program())
        program = dpt.static.CompiledProgram(dpt.static.default_main_program())

        def step(x):
            executor.run(program, {"x": x})

    for expected in HALVING:
        step(np.ones(4, "float32"))
        schedule.step()
        assert w.item() == expected
    assert optimizer.get_lr() == 0.125


@pytest.mark.parametrize("name", ["warmup_cosine", "plateau", "multiplicative", "restarts"])
def test_neither_a_schedule_nor_adam_retraces(name):
    model, traces = dpt.nn.Linear(1, 1), []
    model.schedule = SCHEDULES[name](lr)
    optimizer = Adam(model.schedule, parameters=model.parameters())

    @dpt.data_parallel
    def step(x, optimizers):
        traces.append(1)
        model(x).sum().backward()
        for each in optimizers:  # so that `step` may be any object's, the schedule's too
            each.step()
            each.clear_grad()

    for metric in METRICS:
        step(np.ones((2, 1)), (optimizer,))
        rates(model.schedule, [metric])
    assert len(traces) == 1


def stepping_inside(**options):
    w, schedule, optimizer = halving()

    @dpt.data_parallel(**options)
    def step(x):
        optimizer.minimize((w * x).mean())
        optimizer.clear_grad()
        schedule.step()
        return w

    return lambda: step(np.ones(4)).item()


def test_stepping_a_schedule_cannot_be_traced():
    line = stepping_inside.__code__.co_firstlineno + 7
    with pytest.raises(RuntimeError, match=rf"test_schedules.py:{line}: .*schedule.*trace=False"):
        stepping_inside()()


def test_an_untraced_step_can_step_a_schedule():
    step = stepping_inside(trace=False)
    assert [step() for _ in HALVING] == HALVING


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lr.StepDecay(1, 0), "step_size must be positive"),
        (lambda: lr.LinearWarmup(1, -1, 0, 1), "warmup_steps must be at least 0"),
        (lambda: lr.ExponentialDecay(1, 2), "gamma must be"),
        (lambda: lr.OneCycleLR(1, 9, phase_pct=0.5, three_phase=True), "below 0.5"),
        (lambda: lr.CyclicLR(0, 1, 2, mode="square"), "not 'square'"),
        (lambda: lr.CosineAnnealingWarmRestarts(1, 2, 1.5), "whole number"),
        (lambda: lr.MultiStepDecay(1, [3, 2]), "must rise"),
        (lambda: lr.PiecewiseDecay([1], [1]), "need more than 1 values"),
        (lambda: lr.ReduceOnPlateau(1, "least"), "'min' or 'max'"),
        (lambda: lr.ReduceOnPlateau(1).set_state_dict(halving()[1].state_dict()), "lacks.*best"),
        (lambda: halving()[2].set_lr(1), "follows a schedule"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lr.PolynomialDecay(2e-5, 100), "end_lr=0.0001 is above learning_rate=2e-05"),
        (lambda: lr.CosineAnnealingDecay(0.1, 9, 0.2), "eta_min=0.2 is above"),
        (lambda: lr.ReduceOnPlateau(0.1, min_lr=0.2), "min_lr=0.2 is above"),
        (lambda: lr.InverseTimeDecay(0.1, -0.01), "will raise the rate"),
        (lambda: lr.PiecewiseDecay([5], [3, 2, 1]), r"skip the values \[2\]"),
    ],
)
def test_a_decay_that_would_not_do_as_it_says_warns(make, message):
    with pytest.warns(UserWarning, match=message) as caught:
        make()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_rate_that_turns_negative_warns_once():
    schedule = lr.LambdaDecay(1, lambda epoch: 1 - epoch / 2)
    with pytest.warns(UserWarning, match="rate -0.5 at epoch 3") as caught:
        rates(schedule)
    assert len(caught) == 1


def test_a_warm_up_may_have_no_steps():
    assert rates(lr.LinearWarmup(0.5, 0, 0, 0.1)) == [0.5] * len(METRICS)
    cosine = SCHEDULES["cosine"]
    assert_allclose(rates(lr.LinearWarmup(cosine(lr), 0, 0.5, 0.5)), PADDLE["cosine"], rtol=1e-12)
    assert_allclose(rates(lr.NoamDecay(16, 0))[:5], np.array([1, 1, 2, 3, 4]) ** -0.5 / 4)


def test_a_subclass_defines_its_rate_and_its_further_state():
    class Harmonic(lr.LRScheduler):
        boost = 1

        def get_lr(self):
            return self.boost * self.base_lr / (1 + self.last_epoch)

        def state_keys(self):
            self.keys = ["last_epoch", "last_lr", "boost"]

    first, second = Harmonic(6), Harmonic(6)
    first.boost = 2
    first.step()
    second.set_state_dict(first.state_dict())
    second.step()
    assert (first.last_lr, second.last_lr) == (6, 4)


def test_one_cycle_ends_without_moving_or_turning_negative():
    schedule = lr.OneCycleLR(1, 4, phase_pct=0.25, anneal_strategy="linear", end_learning_rate=0)
    assert_allclose(rates(schedule, METRICS[:4]), [1, 2 / 3, 1 / 3, 0])
    with pytest.raises(ValueError, match="total_steps=4"):
        schedule.step()
    assert (schedule.last_epoch, schedule()) == (4, 0)


def test_restarts_resume_between_two_epochs(tmp_path):
    first, second = (lr.CosineAnnealingWarmRestarts(1, 2, 2) for _ in range(2))
    first.step(2.5)
    dpt.save(first.state_dict(), tmp_path / "schedule")
    second.set_state_dict(dpt.load(tmp_path / "schedule"))
    assert_allclose(rates(second, METRICS[:2]), np.cos(np.pi * np.array([0.5, 1.5]) / 8) ** 2)
