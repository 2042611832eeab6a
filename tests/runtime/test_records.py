"""Mappings, dataclasses and namespaces as a step's arguments."""

import collections
import copy
import dataclasses
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

import dpt
from tests import jobs
from tests.runtime import record_cases
from tests.runtime.record_cases import Encoding, X, Y

pytestmark = pytest.mark.filterwarnings("error")
TRACINGS = pytest.mark.parametrize("trace", [True, False])
NAMES = [case.__name__ for case in record_cases.CASES]


@pytest.fixture(scope="module", params=[(3, "shm"), (2, "cpu_num")], ids=str)
def job(request):
    return jobs.run([record_cases.__file__], *request.param, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_case_in_a_job(job, name):
    assert f"passed {name}\n" in job.stdout and "Warning" not in job.stderr, job.stderr


@pytest.mark.parametrize("name", NAMES)
def test_case_alone(name):
    getattr(record_cases, name)()


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize(
    "read",
    [
        lambda names: len(names[0]),
        lambda names: len("".join(names)),
        lambda names: len(json.dumps(names)),
        lambda names: len(f"{names}"),
        lambda names: int("a" in names),
        lambda names: len([*names][0]),  # noqa: RUF015
        lambda names: len((type(names).__mro__[-2]() + names)[0]),
        lambda names: len(copy.deepcopy(names)[0]),
        lambda names: np.array(names).itemsize,
        lambda names: int(names in (["a"], ("a",))),
    ],
)
def test_text_that_the_body_reads_selects_a_trace(kind, read):
    traces = []

    @dpt.data_parallel
    def step(batch):
        traces.append(1)
        return batch.x * read(batch.names)

    for name in ("a", "bb", "a", "bb"):
        batch = SimpleNamespace(x=np.ones(1), names=kind([name]))
        assert step(batch).item() == read(batch.names)
    assert len(traces) == 2


def test_text_that_the_body_keeps_or_returns_is_that_calls():
    log = []
    keep = dpt.data_parallel(lambda x, names: log.append(names))
    give = dpt.data_parallel(lambda batch: batch)
    for name in "ab":
        keep(X, [name])
        assert log[-1] == give(SimpleNamespace(x=X, names=[name])).names == [name]


def test_objects_in_a_list_that_the_body_reads_are_guarded():
    step = dpt.data_parallel(lambda batch: batch.x * batch.options[0].scale)
    options = [SimpleNamespace(scale=1)]
    for options[0].scale in (1, 2, 3):
        assert step(SimpleNamespace(x=np.ones(1), options=options)).item() == options[0].scale


def test_what_a_batchs_methods_read_is_guarded():
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

        def scaled(self):
            return self.x * scale

    step = dpt.data_parallel(lambda batch: batch.scaled())
    for scale in (1, 2):
        assert step(Batch(np.ones(1))).item() == scale


@TRACINGS
def test_a_config_or_a_holder_of_layers_is_passed_as_it_is(trace):
    layer = dpt.nn.Linear(2, 1)
    optimizer = dpt.optimizer.SGD(parameters=layer.parameters())
    circular = SimpleNamespace(rate=0.5, table=X)
    circular.itself = circular
    holders = [{"part": part, "table": X} for part in (layer, layer.weight, [optimizer])]
    for config in (*(SimpleNamespace(rate=0.5, **x) for x in ({}, *holders)), circular):

        def body(x, given, config=config):
            assert given is config
            return x * math.sqrt(given.rate)

        step = dpt.data_parallel(body, trace=trace)
        for config.rate in (4.0, 9.0):
            assert step(np.ones(1), config).item() == math.sqrt(config.rate)


@TRACINGS
def test_a_config_whose_arrays_the_body_needs_is_passed_as_it_is(trace):
    seen = []

    @dpt.data_parallel(trace=trace)
    def step(config, batch):
        seen.append(type(batch.x))
        return batch.x * int(config.table.flat[-1]) * math.sqrt(config.rate)

    config = SimpleNamespace(table=Y, rate=4.0)
    with pytest.warns(RuntimeWarning, match="run again on the object itself"):
        assert step(config, SimpleNamespace(x=np.ones(1))).item() == 10
    config.rate = 9.0
    assert step(config, SimpleNamespace(x=np.ones(1))).item() == 15 and seen[-1] is dpt.Tensor


def test_a_bodys_own_mistake_is_raised_and_the_record_stays_a_batch():
    step = dpt.data_parallel(lambda batch, name: getattr(batch, name).unsqueeze(0))
    with pytest.raises(AttributeError, match=r"^z$"):
        step(Encoding(x=X), "z")
    assert step(Encoding(x=X), "x").shape == [1, 6, 2]


def count(x, state):
    state.calls += 1
    return x * state.calls


def decay(x, state):
    state.rate *= 0.9
    return x * state.rate


def tally(x, state):
    state.table[0] += 1
    return x * state.table


def halve(x, state):
    state.table = state.table / 2
    return x * state.table


def log(x, state):
    state.history.append(len(state.history))
    state.counts["calls"] += 1
    return x * len(state.history)


def accumulate(x, state):
    state.total.set_value(state.total + x)
    return state.total + 0


def carry(x, state):
    state.total = state.total + x
    state.calls += 1
    return state.total * state.calls


@TRACINGS
@pytest.mark.parametrize("body", [count, decay, tally, halve, log, accumulate, carry])
def test_state_that_the_body_writes_to_changes_as_in_eager_code(body, trace):
    def run(step):
        state = SimpleNamespace(calls=0, rate=0.1, table=np.ones(2), total=dpt.zeros([2]))
        state.history, state.counts = [], collections.Counter()
        results = [step(dpt.ones([2]), state).tolist() for _ in range(4)]
        return results, {k: (type(x), np.asarray(x).tolist()) for k, x in vars(state).items()}

    assert run(dpt.data_parallel(body, trace=trace)) == run(body)


def test_a_body_may_pop_and_replace_the_arrays_of_each_new_batch():
    traces = []

    @dpt.data_parallel
    def step(batch):
        traces.append(1)
        labels = batch.pop("y")
        batch["x"] = batch["x"] / 2
        return batch["x"].sum(1) + labels

    for shift in range(3):
        batch = Encoding(x=X + shift, y=Y)
        assert step(batch).tolist() == ((X + shift).sum(1) / 2 + Y).tolist()
        assert list(batch) == ["x"] and batch.x.tolist() == ((X + shift) / 2).tolist()
    assert len(traces) == 1


def test_state_that_the_body_also_has_by_another_name_is_one_object():
    state = SimpleNamespace(calls=0, table=X)

    @dpt.data_parallel
    def step(x, given):
        state.calls += 1
        return x * given.calls

    assert [step(np.ones(1), state).item() for _ in range(3)] == [1, 2, 3]


def test_a_write_by_a_route_that_cannot_be_foreseen_warns():
    owner = SimpleNamespace(state=SimpleNamespace(calls=0, table=X))

    @dpt.data_parallel
    def step(x, given):
        owner.state.calls += 1
        return x * given.calls

    with pytest.warns(RuntimeWarning, match="kept the old values"):
        step(np.ones(1), owner.state)
    assert [step(np.ones(1), owner.state).item() for _ in range(2)] == [2, 3]
