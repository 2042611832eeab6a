"""A changed Python value takes effect, and one that the step does not use retraces nothing."""

import argparse
import collections
import dataclasses
import functools
import io
import random
import sys
import types

import numpy as np
import pytest
import tqdm

import dpt
from dpt import nn
from dpt.nn import functional as F

X = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
SCALE = 2.0


class AttrDict(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Config:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.scale

    @classmethod
    def of_class(cls):
        return cls.scale

    def __call__(self):
        return self.scale


class Scaled(nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale, self._hidden, self.log, self.calls = 2.0, 2.0, [], 0

    def forward(self, x):
        self.calls += 1
        self.log.append("called")
        return x * self.scale * self._hidden


class Inheriting(Scaled):
    def forward(self, x):
        return super().forward(x) + 1


def scale_of(settings):
    return settings.scale


class Holder:
    def __init__(self, settings):
        self.settings = settings

    def scaled(self, x):
        return x * self.settings.scale


class SubHolder(Holder):
    def scaled(self, x):
        return super().scaled(x) + 1


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def times_scale(x):
    return x * SCALE


def module():
    made = types.ModuleType("settings")
    made.scale = 2.0
    return made


def set_scale(owner):
    owner.scale = 5.0


def set_item(key):
    return lambda owner: owner.__setitem__(key, 5.0)


def namespace():
    return argparse.Namespace(scale=2.0)


CHANGES = {
    "dict": (lambda: {"a": 2.0}, lambda c, x: x * c["a"], set_item("a")),
    "dict get": (dict, lambda c, x: x * c.get("a", 1), set_item("a")),
    "dict values": (lambda: {"a": 2.0}, lambda c, x: x * sum(c.values()), set_item("a")),
    "attribute dict": (lambda: AttrDict(a=2.0), lambda c, x: x * c.a, set_item("a")),
    "user dict": (lambda: collections.UserDict(a=2.0), lambda c, x: x * c["a"], set_item("a")),
    "list": (lambda: [2.0], lambda c, x: x * c[0], set_item(0)),
    "length": (lambda: [2.0], lambda c, x: x * len(c), lambda c: c.append(0)),
    "deque": (lambda: collections.deque([2.0]), lambda c, x: x * c[0], set_item(0)),
    "array": (lambda: np.ones(2), lambda c, x: x * c, set_item(1)),
    "transposed array": (lambda: np.ones(2), lambda c, x: x * c.T, set_item(1)),
    "large array": (lambda: np.zeros(10**5), lambda c, x: x * dpt.sum(c), set_item(7)),
    "namespace": (namespace, lambda c, x: x * c.scale, set_scale),
    "helper": (namespace, lambda c, x: x * scale_of(c), set_scale),
    "object made in the body": (namespace, lambda c, x: Holder(c).scaled(x), set_scale),
    "comprehension": (namespace, lambda c, x: sum(x * c.scale for _ in "ab"), set_scale),
    "getattr": (namespace, lambda c, x: x * getattr(c, "SCALE".lower()), set_scale),
    "new attribute": (argparse.Namespace, lambda c, x: x * getattr(c, "scale", 1), set_scale),
    "vars": (namespace, lambda c, x: x * sum(vars(c).values()), set_scale),
    "nested": (
        lambda: {"a": [Config()]},
        lambda c, x: x * c["a"][0].scale,
        lambda c: set_scale(c["a"][0]),
    ),
    "slots": (Slotted, lambda c, x: x * c.scale, set_scale),
    "asdict": (Slotted, lambda c, x: x * dataclasses.asdict(c)["scale"], set_scale),
    "property": (Config, lambda c, x: x * c.doubled, set_scale),
    "callable": (Config, lambda c, x: x * c(), set_scale),
    "class": (lambda: type("C", (Config,), {}), lambda c, x: x * c.of_class(), set_scale),
    "module": (module, lambda c, x: x * c.scale, set_scale),
    "layer": (Scaled, lambda c, x: c(x), set_scale),
    "private": (Scaled, lambda c, x: c(x), lambda c: setattr(c, "_hidden", 5.0)),
    "isinstance": (Scaled, lambda c, x: c(x) * isinstance(c, Scaled), set_scale),
    "super of a new object": (namespace, lambda c, x: SubHolder(c).scaled(x), set_scale),
    "super": (Inheriting, lambda c, x: c(x), set_scale),
    "sublayer": (lambda: nn.Sequential(Scaled()), lambda c, x: c(x), lambda c: set_scale(c[0])),
    "new sublayer": (
        lambda: nn.Sequential(Scaled()),
        lambda c, x: c(x),
        lambda c: c.add_sublayer("last", nn.ReLU()),
    ),
    "option": (nn.LeakyReLU, lambda c, x: c(x), lambda c: setattr(c, "negative_slope", 0.5)),
    "wrapped": (namespace, logged(lambda c, x: x * c.scale), set_scale),
    "no_grad": (namespace, dpt.no_grad()(lambda c, x: x * c.scale), set_scale),
}


@pytest.mark.parametrize("way", ["closure", "argument"])
@pytest.mark.parametrize("case", CHANGES)
def test_a_changed_value_takes_effect(case, way, traces):
    make, use, change = CHANGES[case]
    owner, x = make(), dpt.to_tensor(X)
    if way == "closure" or isinstance(owner, np.ndarray):
        step = dpt.data_parallel(lambda x: use(owner, x))
    else:
        step = functools.partial(dpt.data_parallel(use), owner)
    before = step(x).tolist()
    assert step(x).tolist() == before
    assert len(traces) == 1
    change(owner)
    assert step(x).tolist() == use(owner, x).tolist() != before


@pytest.mark.parametrize(
    "body", [times_scale, lambda x: times_scale(x), functools.partial(times_scale)]
)
def test_a_changed_global_takes_effect(body, monkeypatch):
    step = dpt.data_parallel(body)
    step(X)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 7.0)
    assert step(X).tolist() == (X * 7).tolist()


def test_a_module_imported_in_the_body_is_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", module())

    @dpt.data_parallel
    def step(x):
        from settings import scale

        return x * scale

    step(X)
    set_scale(sys.modules["settings"])
    assert step(X).tolist() == (X * 5).tolist()


def decaying_attribute():
    state = namespace()

    def body(x):
        scale = state.scale
        state.scale = scale / 2
        return x * scale

    return body


def counting_dict():
    state = {"calls": 0}

    def body(x):
        state["calls"] += 1
        return x * state["calls"]

    return body


def counting_cell():
    calls = 0

    def body(x):
        nonlocal calls
        calls += 1
        return x * calls

    return body


def draining_list():
    scales = [1, 2, 3, 4]
    return lambda x: x * scales.pop()


def counting_class():
    class Counted:
        calls = 0

        def __call__(self, x):
            Counted.calls += 1
            return x * self.calls

    return Counted()


def drawing_from_a_generator():
    generator = np.random.default_rng(0)
    return lambda x: x * generator.integers(1000)


@pytest.mark.parametrize(
    "make",
    [
        decaying_attribute,
        counting_dict,
        counting_cell,
        counting_class,
        draining_list,
        drawing_from_a_generator,
    ],
)
def test_a_number_that_the_body_changes_and_uses_is_not_stale(make):
    eager, step = make(), dpt.data_parallel(make())
    for _ in range(4):
        assert step(X).tolist() == eager(X).tolist()


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * np.random.randint(1000),
        lambda x: x * random.randint(0, 1000),
        lambda x, draw=random.random: x * int(1000 * draw()),
        lambda x, draw=np.random.randint: x * draw(1000),
    ],
)
def test_pythons_and_numpys_random_numbers_are_drawn_at_each_call(body):
    def three_calls(function):
        np.random.seed(0)
        random.seed(0)
        return [function(X).tolist() for _ in range(3)]

    assert three_calls(dpt.data_parallel(body)) == three_calls(body)


def test_draws_outside_the_body_retrace_nothing(traces):
    step = dpt.data_parallel(lambda x, jitter=False: x * np.random.rand() if jitter else x)
    for _ in range(3):
        step(np.random.rand(2))
    assert len(traces) == 1


def test_bookkeeping_in_a_dict_does_not_hide_its_other_keys(traces):
    state = {"calls": 0, "epoch": 0, "scale": 2}

    @dpt.data_parallel
    def step(x):
        state["calls"] += 1
        return x * state["scale"]

    for state["epoch"] in range(3):
        step(X)
    assert len(traces) == 1
    state["scale"] = 3
    assert step(X).tolist() == (X * 3).tolist()


def test_state_carried_in_an_attribute_raises():
    state = argparse.Namespace(last=None, total=0.0, kept=dpt.zeros([]))

    @dpt.data_parallel
    def carry(x):
        state.last = x * 1 if state.last is None else state.last + x
        return state.last

    @dpt.data_parallel
    def add_up(x):
        state.total += x.sum()

    @dpt.data_parallel
    def rebind(x):
        state.kept = state.kept + x.sum()

    carry(X)
    with pytest.raises(RuntimeError, match="set_value"):
        carry(X)
    with pytest.raises(RuntimeError, match=r"state\.total\.set_value"):
        add_up(X)
    with pytest.raises(RuntimeError, match=r"state\.kept\.set_value"):
        rebind(X)
    assert (state.total, state.kept.item()) == (0, 0)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.epoch, self.history = nn.Linear(2, 2), 0, []

    def forward(self, x):
        return self.linear(x)

    def loss(self, x, labels):
        return F.cross_entropy(self(x), labels)


def test_an_ordinary_script_is_traced_once(traces):
    args = argparse.Namespace(scale=2.0, epoch=0, step=0)
    model, losses, seen = Net(), [], []
    optimizer = dpt.optimizer.Momentum(0.1, 0.9, parameters=model.parameters())
    bar = tqdm.tqdm(range(4), file=io.StringIO())

    @dpt.data_parallel
    def step(x, labels):
        seen.append(x.shape)
        bar.set_description("training")
        loss = model.loss(x, labels) * scale_of(args)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    for epoch in bar:
        args.epoch = args.step = model.epoch = epoch
        losses.append(step(X, np.array([0, 1])))
        model.history.append(losses[-1])
        optimizer.set_lr(0.1 / (epoch + 1))
    assert len(traces) == 1


class Trainer:
    def __init__(self):
        self.model = Net()
        self.optimizer = dpt.optimizer.Momentum(0.1, 0.9, parameters=self.model.parameters())
        self.step, self.loss, self.losses, self.scale = 0, None, [], 1.0

    def eager(self, x, labels):
        loss = self.model.loss(x, labels) * self.scale
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    compiled = dpt.data_parallel(eager)

    def fit(self, method):
        for self.step in range(6):
            self.scale = 1.0 + self.step // 3
            self.loss = method(X, np.array([0, 1])).item()
            self.losses.append(self.loss)
        return self.losses


def test_a_decorated_method_is_retraced_only_for_what_it_reads(traces):
    for seed in (1, 2):
        dpt.seed(seed)
        one = Trainer()
        dpt.seed(seed)
        other = Trainer()
        np.testing.assert_allclose(one.fit(one.compiled), other.fit(other.eager), 1e-5, 1e-6)
        assert len(traces) == 2 * seed


def test_a_parameters_own_rate_takes_effect():
    weight = dpt.create_parameter([2], "float32", default_initializer=nn.initializer.Constant(0))
    optimizer = dpt.optimizer.SGD(1.0, parameters=[weight])

    @dpt.data_parallel
    def step(x):
        (x * weight).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    step(X)
    weight.optimize_attr["learning_rate"] = 0.5
    step(X)
    assert weight.tolist() == [-6, -3]


def test_the_size_of_a_data_set_is_watched_without_its_samples(traces):
    samples = np.zeros((8, 2))
    loader = dpt.io.DataLoader(dpt.io.TensorDataset([samples]), batch_size=2)
    step = dpt.data_parallel(lambda x: x * len(loader) * samples.shape[1])
    step(X)
    loader.dataset.tensors[0][0] = 1
    step(X)
    assert len(traces) == 1
    loader.batch_sampler.batch_size = 4
    assert step(X).tolist() == (X * 4).tolist()
