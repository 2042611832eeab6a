import itertools
import os

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.nn import functional as F
from dpt.testing import check_equivalence


def workers():
    return int(os.environ["CPU_NUM"])


def batches(count=100, rows=10):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield rng.normal(size=(rows, 6)).astype("float32"), rng.integers(0, 3, rows)


def fit(make_optimizer=dpt.optimizer.SGD, adjust=lambda loss: loss, count=100, **options):
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = make_optimizer(parameters=model.parameters())

    @dpt.data_parallel(**options)
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        adjust(loss).backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    for x, y in batches(count):
        step(x, y)


def fit_static(rate=0.1, scale=1):
    dpt.enable_static()
    x, y = static.data("x", [-1, 6]), static.data("y", [-1], "int64")
    loss = F.cross_entropy(static.nn.fc(x, 3), y)
    dpt.optimizer.Adam(rate).minimize(loss * scale)
    executor, main = static.Executor(), static.default_main_program()
    executor.run(static.default_startup_program())
    programs = [static.CompiledProgram(p) for p in (main, main.clone(for_test=True))]
    for program, (rows, labels) in zip(itertools.cycle(programs), batches()):
        (_,) = executor.run(program, {"x": rows, "y": labels}, [loss])


def normalised():
    """The bias before the normalisation has a gradient of pure rounding, which Adam inflates."""
    first, last = nn.Linear(6, 8), nn.Linear(8, 3)
    optimizer = dpt.optimizer.Adam(0.05, parameters=[*first.parameters(), *last.parameters()])

    def predict(x):
        hidden = first(x)
        hidden = F.relu((hidden - hidden.mean(0)) / hidden.std(0))
        return last(hidden * (dpt.rand(hidden.shape) > 0.3).astype("float32"))

    @dpt.data_parallel
    def step(x, y):
        loss = F.cross_entropy(predict(x), y)
        optimizer.minimize(loss)
        optimizer.clear_grad()
        return {"loss": loss}

    count = dpt.data_parallel(lambda x, y: (predict(x).argmax(1) == y).sum())
    for x, y in batches():
        step(x, y)
        count(x, y)


def plain_tensors_updated_outside(rate=0.1):
    scale = dpt.to_tensor(2.0)
    weights = [dpt.to_tensor(np.random.rand(6).astype("float32")) for _ in range(2)]
    for weight in weights:
        weight.stop_gradient = False
    optimizer = dpt.optimizer.Momentum(rate, parameters=weights)

    @dpt.data_parallel
    def step(x):
        (scale * x * weights[1] + weights[0]).square().mean().backward()

    for x, _ in batches():
        step(x)
        optimizer.step()
        optimizer.clear_grad()


def sharded_optimizer():
    strategy = static.BuildStrategy(reduce_strategy=static.BuildStrategy.ReduceStrategy.Reduce)
    fit(dpt.optimizer.Adam, build_strategy=strategy, micro_batches=2)


@pytest.mark.parametrize(
    "train", [normalised, fit_static, plain_tensors_updated_outside, sharded_optimizer]
)
def test_correct_functions_pass(train):
    check_equivalence(train, steps=4)
    assert "CPU_NUM" not in os.environ
    assert dpt.in_dynamic_mode()


def with_option(cls, name, value):
    return lambda: fit(lambda parameters: cls(parameters=parameters, **{name: value * workers()}))


@pytest.mark.parametrize(
    ("train", "culprit"),
    [
        (lambda: fit(dpt.optimizer.Adam, lambda loss: loss * workers()), "gradient linear_0"),
        (lambda: fit(adjust=lambda loss: loss * 1e-9 / workers()), "gradient linear_0"),
        (with_option(dpt.optimizer.Adam, "learning_rate", 1e-6), "hyperparameter .*learning_rate"),
        (with_option(dpt.optimizer.Momentum, "momentum", 0.3), "hyperparameter .*momentum"),
        (lambda: plain_tensors_updated_outside(0.1 * workers()), "hyperparameter .*learning_rate"),
        (lambda: fit_static(rate=0.1 * workers()), "hyperparameter .*learning_rate"),
        (lambda: fit_static(scale=workers()), "gradient fc_0"),
    ],
)
def test_scaling_by_the_worker_count_fails(train, culprit):
    with pytest.raises(AssertionError, match=f"step 1 .* first to differ, in {culprit}"):
        check_equivalence(train, steps=2)


def test_frozen_python_state_fails():
    def train():
        calls = []
        step = dpt.data_parallel(lambda x: calls.append(1) or x.sum())
        for x, _ in batches():
            step(x + len(calls))

    with pytest.raises(AssertionError, match=r"step 3 .* is the first to differ"):
        check_equivalence(train, steps=3)


def test_state_that_a_step_writes_is_compared():
    def train():
        layer = nn.Layer()
        layer.register_buffer("total", dpt.zeros([6]))
        step = dpt.data_parallel(lambda x: layer.total.set_value(x.sum(0) * workers()))
        step(next(batches())[0])

    with pytest.raises(AssertionError, match=r"in state .*total"):
        check_equivalence(train)


def test_only_a_free_run_keeps_its_own_weights():
    def train():
        dpt.seed(workers())
        fit()

    check_equivalence(fit, steps=3, max_drift=1e-5)
    with pytest.raises(AssertionError, match=r"(?s)Running freely.*step 1 .* in fetch result"):
        check_equivalence(train, steps=3, max_drift=1e-3)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: None, "no step ran"),
        (lambda: dpt.data_parallel(lambda x: None)(np.ones(3)), "nothing was compared"),
        (lambda: fit(count=workers()), "Step 2 is missing in the eager run"),
        (lambda: fit(count=4 - workers()), "Step 2 is step in the eager run and missing"),
    ],
)
def test_runs_that_cannot_be_compared_fail(train, message):
    with pytest.raises(AssertionError, match=message):
        check_equivalence(train)


def test_what_cannot_be_checked_is_refused():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="Build the model and the optimizer inside it"):
        check_equivalence(dpt.data_parallel(lambda: layer.bias.set_value(layer.bias + 1)))
    with pytest.raises(ValueError, match="Use dpt-launch --check"):
        check_equivalence(lambda: fit(trace=False), steps=1)
    for name, value in [("workers", 0), ("steps", 0), ("max_drift", -1)]:
        with pytest.raises(ValueError, match=name):
            check_equivalence(fit, **{name: value})


def tipped():
    """A ReLU's input that float32 rounds to zero in one run alone, at every step."""
    weight = dpt.to_tensor(np.ones(100, "float32"), stop_gradient=False)
    optimizer = dpt.optimizer.SGD(0.0, [weight])

    @dpt.data_parallel
    def step(x):
        first = 1 + x[:, 0] * 1e-8 - 1 if workers() == 1 else 1 - x[:, 1] + x[:, 0] * 1e-8
        loss = F.relu(first * weight[0]).sum() * 1e7 + (x * weight).sum()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(3):
        step(np.ones((4, 100), "float32"))


def test_a_step_that_rounding_tips_is_settled_in_float64():
    check_equivalence(tipped, workers=2)
    assert dpt.to_tensor(1.0).dtype == "float32"


def test_16_bit_gradients_are_settled_in_float64():
    strategy = static.BuildStrategy(gradient_dtype="bfloat16")
    check_equivalence(lambda: fit(build_strategy=strategy), workers=2, steps=3)


def test_a_small_fault_in_one_step_is_not_taken_for_rounding():
    def train():
        weight = dpt.to_tensor([1.0], stop_gradient=False)
        optimizer = dpt.optimizer.SGD(0.1, [weight])
        step = dpt.data_parallel(lambda x, scale: (x * weight * scale).sum().backward())
        for number in range(10):
            step(np.ones(4, "float32"), 1 + 0.001 * (number == 6) * (workers() - 1))
            optimizer.clear_grad()

    with pytest.raises(AssertionError, match=r"step 7 .* in gradient .* in float64 too"):
        check_equivalence(train, workers=2)


def test_a_function_that_cannot_run_in_float64_keeps_its_first_verdict():
    def train():
        assert dpt.ones([1]).dtype == "float32"
        tipped()

    unsettled = pytest.warns(RuntimeWarning, match="could not be repeated in float64")
    with unsettled, pytest.raises(AssertionError, match="step 1 "):
        check_equivalence(train, workers=2)
