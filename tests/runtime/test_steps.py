"""What a step means, alone and with helpers. The undecorated function is the oracle."""

import collections
import dataclasses
import gc
import inspect
import warnings
import weakref

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.runtime.tracing.cache import MOST_TRACES, RetraceWarning
from tests import plans

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
LABELS = np.array([0, 2, 1, 1, 0])
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Output:
    total: object
    rows: object


@pytest.fixture(params=[1, 3], autouse=True)
def workers(request, monkeypatch):
    monkeypatch.setenv("CPU_NUM", str(request.param))
    return request.param


def assert_alike(found, expected):
    assert type(found) is type(expected)
    if dataclasses.is_dataclass(expected):
        assert_alike(vars(found), vars(expected))
    elif isinstance(expected, dict):
        assert_alike(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, dpt.Tensor | np.ndarray):
        found, expected = np.asarray(found), np.asarray(expected)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
    else:
        assert found == expected


def same_as_eager(script):
    """A test that runs `script(decorator)` with the real decorator and with none."""

    def test():
        dpt.seed(1)
        expected = script(lambda function: function)
        dpt.seed(1)
        assert_alike(script(dpt.data_parallel), expected)

    return test


def network():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    return model, dpt.optimizer.Momentum(0.1, 0.9, parameters=model.parameters())


def training(model, optimizer):
    def train(x, labels):
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return train


def weights(model):
    return [p.numpy() for p in model.parameters()]


@same_as_eager
def test_arguments_and_results_may_be_nested(decorate):
    @decorate
    def step(batch, pair, *rest, by):
        total = dpt.sum(batch["x"][0]) * by + dpt.sum(rest[0])
        rows = [dpt.tanh(pair.first), dpt.cast(batch["labels"], "int32")]
        return {"total": total, "rows": rows, "pair": Pair(total, pair.second), "none": None}

    return [step({"x": (X * i,), "labels": LABELS}, Pair(X + i, "a"), X, by=i) for i in (1.0, 2.0)]


@same_as_eager
def test_a_result_may_be_a_dataclass_or_any_dict(decorate):
    @decorate
    def step(x):
        sums = collections.defaultdict(float)
        sums["a"] += dpt.sum(x)
        return Output(sums, dpt.tanh(x))

    return [step(X), step(X + 1)]


@same_as_eager
def test_the_order_of_keywords_and_keys_is_respected(decorate):
    step = decorate(lambda d, a, b: dpt.subtract(d["p"], d["q"]) * dpt.subtract(a, b))
    return step({"p": X, "q": 2 * X}, a=X, b=-X), step({"q": X, "p": 2 * X}, b=X, a=-X)


@same_as_eager
def test_any_batch_size_gives_the_whole_batchs_update(decorate):
    model, optimizer = network()
    step = decorate(training(model, optimizer))
    return [step(X[:rows], LABELS[:rows]) for rows in (5, 1, 2, 5)], weights(model)


@same_as_eager
def test_loader_batches_and_local_rows_are_inputs(decorate):
    model, optimizer = network()
    step = decorate(training(model, optimizer))
    loader = dpt.io.DataLoader(dpt.io.TensorDataset([X, LABELS]), batch_size=3, shuffle=True)
    return [step(*batch) for batch in loader], step(dpt.io.local(X), dpt.io.local(LABELS))


@same_as_eager
def test_results_are_never_overwritten(decorate):
    model, optimizer = network()
    train = training(model, optimizer)
    step = decorate(lambda x: (train(x, LABELS), model(x), model[0].weight.detach()))
    return [(step(X * i), model[0].weight.detach()) for i in range(3)]


def test_a_result_does_not_share_memory_with_an_argument():
    x = X.copy()
    result = dpt.data_parallel(lambda x: x)(x)
    x[...] = 0
    assert result.tolist() == X.tolist()


@same_as_eager
def test_gradients_accumulate_and_can_be_read_and_assigned(decorate):
    model, optimizer = network()
    bias, seen = model[2].bias, []
    backward = decorate(lambda x: F.cross_entropy(model(x), LABELS).backward())
    update = decorate(optimizer.step)
    for _ in range(2):
        for i in range(3):
            backward(X * i)
            seen.append(bias.grad)
        bias.grad = np.ones(3, np.float32)
        backward(X)
        seen.append(bias.grad)
        update()
        seen.append(bias.grad)
        optimizer.clear_grad()
        seen.append(bias.grad)
    return seen, weights(model)


@same_as_eager
def test_a_step_may_change_gradients_and_choose_when_to_update(decorate):
    model, optimizer = network()

    @decorate
    def step(x, update):
        F.cross_entropy(model(x), LABELS).backward()
        norm = dpt.sqrt(sum(dpt.sum(p.grad**2) for p in model.parameters()))
        if update:
            for p in model.parameters():
                p.grad = p.grad / norm
            optimizer.step()
            optimizer.clear_grad()
        return norm

    return [step(X * i, i % 3 == 2) for i in range(7)], weights(model)


@same_as_eager
def test_a_step_may_hold_several_backward_passes_and_optimizers(decorate):
    (maker, makers), (judge, judges) = network(), network()

    @decorate
    def step(x):
        made = dpt.concat([maker(x + dpt.randn(x.shape)), x[:, :1]], axis=1)
        dpt.mean(judge(x) ** 2).backward()
        dpt.mean(judge(made.detach())).backward()
        judges.step()
        loss = -dpt.mean(judge(made))
        loss.backward()
        makers.step()
        makers.clear_grad()
        judges.clear_grad()
        return loss

    return [step(X) for _ in range(3)], weights(maker), weights(judge)


@same_as_eager
def test_an_argument_gets_its_gradient_and_its_new_value(decorate):
    @decorate
    def step(x, y):
        dpt.sum(x * x).backward()
        y.set_value(y + 1)

    x, y = dpt.to_tensor(X, stop_gradient=False), dpt.to_tensor(X)
    for _ in range(3):
        step(x, y)
    return x.grad, y


def test_overwriting_a_tensor_that_has_two_names_is_an_error():
    x, y = dpt.to_tensor(X), dpt.to_tensor(X)
    by_argument = dpt.data_parallel(lambda a, b: (a.set_value(a + 1), b * 2)[1])
    by_closure = dpt.data_parallel(lambda b: (x.set_value(x + 1), b * 2)[1])
    by_argument(x, y)
    by_closure(y)
    with pytest.raises(ValueError, match="passed as 'b'"):
        by_argument(x, x)
    with pytest.raises(ValueError, match="passed as 'b'"):
        by_closure(x)
    assert x.tolist() == (X + 1 + 1).tolist()


@same_as_eager
def test_state_changed_between_steps_is_used(decorate):
    model, optimizer = network()
    eager = training(model, optimizer)
    step, noise = decorate(eager), decorate(lambda x: x * dpt.rand(x.shape))
    seen = [step(X, LABELS), noise(X), dpt.rand([2]), noise(X), eager(X, LABELS), step(X, LABELS)]
    model.set_state_dict(network()[0].state_dict())
    dpt.seed(5)
    return seen, step(X, LABELS), noise(X), weights(model)


class Moody(nn.Layer):
    def forward(self, x):
        return x * 2 if self.training else x


@same_as_eager
def test_a_step_may_switch_to_eval(decorate):
    model, seen = nn.Sequential(Moody()), []

    @decorate
    def evaluate(x):
        model.eval()
        return model(dpt.to_tensor(x))

    for _ in range(3):
        model.train()
        seen += [evaluate(X), model.training, model[0].training, evaluate(X)]
    return seen


@same_as_eager
def test_stop_gradient_selects_a_trace(decorate):
    model, optimizer = network()
    step, seen = decorate(training(model, optimizer)), []
    for frozen in (False, True, False, True):
        model[0].weight.stop_gradient = frozen
        seen += [step(X, LABELS), weights(model)]
    return seen


@same_as_eager
def test_a_step_may_call_another(decorate):
    inner = decorate(lambda x: dpt.tanh(x))
    return inner(X), decorate(lambda x: inner(x).mean())(X)


def test_the_body_runs_once_per_signature_with_the_whole_batchs_shape():
    shapes = []

    @dpt.data_parallel
    def step(x, power):
        shapes.append((x.shape[0], power))
        return x**power

    for rows, power in [(5, 1), (5, 2), (2, 1)] * 2:
        assert_alike(step(X[:rows], power).numpy(), X[:rows] ** power)
    assert shapes == [(5, 1), (5, 2), (2, 1)]


def test_floats_captured_tensors_and_the_rate_are_run_time_inputs(traces):
    weight, shift = dpt.to_tensor([0.0], stop_gradient=False), dpt.zeros([])
    optimizer = dpt.optimizer.SGD(1.0, parameters=[weight])

    @dpt.data_parallel
    def step(x, scale):
        dpt.mean(weight * (x * scale + shift)).backward()
        optimizer.step()
        optimizer.clear_grad()

    expected = 0
    for i in (1.0, 2.0, 3.0):
        shift.set_value(10 * i)
        optimizer.set_lr(i)
        step(np.array([1, 2, 3, 4, 10], np.float32), i)
        expected -= i * (4 * i + 10 * i)
        assert weight.item() == pytest.approx(expected, rel=1e-6)
    assert len(traces) == 1


def test_train_and_eval_each_keep_their_trace(traces):
    model = nn.Sequential(Moody())
    step = dpt.data_parallel(model)
    for _ in range(2):
        model.train()
        assert step(X).tolist() == (X * 2).tolist()
        model.eval()
        assert step(X).tolist() == X.tolist()
    assert len(traces) == 2


@pytest.mark.filterwarnings("ignore:.*retraced often")
def test_the_cache_drops_the_trace_that_was_unused_longest(traces):
    step = dpt.data_parallel(lambda x, number: x)
    step(X, -1)
    first = weakref.ref(plans.step_of(step))
    for number in range(MOST_TRACES):
        step(X, 0)
        step(X, number)
    gc.collect()
    assert first() is None
    assert len(traces) == MOST_TRACES + 1


def test_frequent_retracing_warns_once_with_its_cause():
    options = {"scale": 0}
    step = dpt.data_parallel(lambda x: x * options["scale"])
    with pytest.warns(RetraceWarning, match=r"options\['scale'\] keeps changing") as caught:
        for options["scale"] in range(22):
            step(X)
    assert [warning.filename for warning in caught] == [__file__]

    by_argument = dpt.data_parallel(lambda x, number: x)
    with pytest.warns(RetraceWarning, match="arguments keep changing"):
        for number in range(10):
            by_argument(X, number)


def test_rare_retracing_does_not_warn():
    step = dpt.data_parallel(lambda x, number: x)
    with warnings.catch_warnings(action="error"):
        for call in range(120):
            step(X, call // 10)


@pytest.mark.parametrize(
    "untraceable",
    [
        lambda x: 1 if x.sum() > 0 else 2,
        lambda x: x.sum().item(),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
        lambda x: f"{x.sum():.2f}",
    ],
)
def test_untraceable_code_names_its_line_and_changes_nothing(untraceable):
    model, optimizer = network()
    train, before = training(model, optimizer), weights(model)
    line = inspect.getsourcelines(untraceable)[1]
    with pytest.raises(RuntimeError, match=rf"test_steps\.py:{line}: .*trace=False"):
        dpt.data_parallel(lambda x: (train(x, LABELS), untraceable(x)))(X)
    np.testing.assert_equal(weights(model), before)
    assert model[0].weight.grad is None


@same_as_eager
def test_a_label_out_of_range_changes_nothing_and_training_goes_on(decorate):
    model, optimizer = network()
    step = decorate(training(model, optimizer))
    step(X, LABELS)
    before = weights(model)
    with pytest.raises(ValueError, match="17"):
        step(X, np.array([0, 1, 2, 0, 17]))
    np.testing.assert_equal(weights(model), before)
    return step(X, LABELS), weights(model)


def test_explain_describes_the_latest_call(workers, capsys):
    step = dpt.data_parallel(training(*network()))
    with pytest.raises(RuntimeError, match="run the step once"):
        step.explain()
    step(X, LABELS)
    text = step.explain()
    assert capsys.readouterr().out == text + "\n"
    assert ("all_reduce" in text) == ("test_steps.py" in text) == (workers > 1)
    assert "all_gather" not in text


def test_only_functions_can_be_decorated():
    with pytest.raises(TypeError, match="not int"):
        dpt.data_parallel(4)
