"""A trace serves other sizes if, and only if, tracing again would give the same."""

import copy
import dataclasses
import decimal
import fractions
import functools
import gc
import io
import itertools
import json
import math
import pickle
import queue
import types
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F
from dpt.runtime.guards import hook
from dpt.runtime.tracing import cache
from dpt.runtime.tracing.cache import RetraceWarning
from tests import jobs, plans
from tests.runtime import resizing_cases as cases

JOB = Path(__file__).with_name("resizing_job.py")
WIDTHS = [9, 10, 11, 14, 7, 12, 9, 1, 13]
TABLE = np.arange(100.0, dtype=np.float32)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
pytestmark = pytest.mark.filterwarnings("ignore:.*retraced often")


def batch(width, rows=3):
    return np.arange(rows * width, dtype=np.float32).reshape(rows, width)


def counted(body):
    """The step, and a list that grows whenever its body runs."""
    runs = []
    return dpt.data_parallel(lambda *given: runs.append(None) or body(*given)), runs


@pytest.mark.parametrize(
    "name", ["Decoder", *map(slow, ["Encoder", "Images", "Recurrent", "Selecting"])]
)
def test_resized_steps_have_the_plans_and_bits_of_fresh_ones(name):
    (found, runs), (expected, _) = cases.train(name), cases.train(name, lambda: True)
    assert found == expected
    assert runs == (3, 3)  # the first size, the second, and a batch of one row


@pytest.mark.parametrize(
    ("way", "variables", "arguments"),
    [
        slow("shm", {"DPT_SHARE_FROM_MB": "0"}, ["plain", "Encoder", "Images"]),
        slow("shm", {}, ["loader", "Decoder", "Selecting"]),
        slow("shm", {}, ["sharded", "Decoder"]),
        slow("cpu_num", {"DPT_SHARE_FROM_MB": "0"}, ["micro-batches", "Decoder"]),
    ],
)
def test_workers_resize_alike(way, variables, arguments):
    root = {"PYTHONPATH": str(jobs.ROOT)}
    assert "same" in jobs.run([JOB, *arguments], 2, way, env=variables | root).stdout


def caught(number):
    try:
        return float(decimal.Decimal(2) * number)
    except TypeError:
        return -1.0


def matched(number):
    match number:
        case int(11):
            return 1.0
        case int():
            return 2.0
    return 3.0


@functools.cache
def cached_ramp(width):
    return np.arange(width, dtype=np.float32)


FOLLOWED = {
    "arithmetic": lambda x, n: x * (n + 1) / (3 * n - 2) + n // 2 - n % 3 + (n << 1) + -n,
    "floats": lambda x, n: x * n**-0.5 + 1 / n + round(n / 3) + math.ceil(n / 4) + abs(0.5 - n),
    "isinstance": lambda x, n: x * isinstance(n, int) + isinstance(n / 2, float),
    "shapes": lambda x, n: x.reshape([n, -1]).T + dpt.ones(x.shape) + dpt.arange(n),
    "products": lambda x, n: x.reshape([math.prod(x.shape)]) / x.size + sum(x.shape),
    "slices": lambda x, n: x[:, : n - 1] + x[:, 1:] + x[:, n - 1 :] + x[:, n // 2][:, None],
    "two slices": lambda x, n: x[1:, :n][:, ::-1] + dpt.to_tensor(TABLE)[:n],
    "constants": lambda x, n: x + dpt.to_tensor(n) + dpt.full([1], n) + dpt.numel(x),
    "padding": lambda x, n: dpt.concat([x, dpt.zeros([x.shape[0], 20 - n])], 1),
    "statistics": lambda x, n: x.var(1) + x.mean(1) + F.softmax(x).cumsum(1)[:, -1],
}
TRACED_AGAIN = {
    "if": lambda x, n: x * 2 if n > 10 else x * 3 if n % 2 else x,
    "min": lambda x, n: x[:, : min(n, 10)],
    "range": lambda x, n: sum(x[:, i] * i for i in range(n)),
    "int": lambda x, n: x * int(n / 2) + float(n),
    "len": lambda x, n: x * len(x[0]),
    "math": lambda x, n: x * math.sqrt(n),
    "lists": lambda x, n: x + dpt.to_tensor([1.0] * n) + list(range(20))[n],
    "keys": lambda x, n: x * {11: 2.0, 7: 3.0}.get(n, 5.0) + (n in {12, 14}),
    "text": lambda x, n: x * len(f"{n}" + str(n * n) + "%d" % n + repr(x.shape)),  # noqa: UP031
    "methods": lambda x, n: x * n.numerator + n.bit_length() + (n / 2).is_integer(),
    "numpy": lambda x, n: x * np.arange(n, dtype="f") + np.sqrt(n).item() + int(np.prod(x.shape)),
    "numpy operators": lambda x, n: x + TABLE[:n] * n + np.float32(2) * n,
    "type": lambda x, n: x * (type(n) is int) + (set(map(type, x.shape)) == {int}),
    "types of a generator": lambda x, n: x * (int in map(type, (size for size in [n]))),
    "hasattr": lambda x, n: x * (1 + hasattr(n, "__array__") + hasattr(n / 2, "__and__")),
    "is": lambda x, n: x * (n is WIDTHS[2]),
    "json": lambda x, n: x * len(json.dumps([n] * n)),
    "copies": lambda x, n: x * copy.deepcopy(n) + pickle.loads(pickle.dumps(n)),
    "fractions": lambda x, n: x * float(fractions.Fraction(n, 3)),
    "caught": lambda x, n: x * caught(n),
    "match": lambda x, n: x * matched(n),
    "cache": lambda x, n: x * cached_ramp(n),
}


@pytest.mark.parametrize("use", FOLLOWED | TRACED_AGAIN)
def test_python_gets_the_right_size(use):
    def body(x):
        return (FOLLOWED | TRACED_AGAIN)[use](x, x.shape[1])

    step, runs = counted(body)
    for width in WIDTHS if use in TRACED_AGAIN else WIDTHS[:-2]:
        found, expected = step(batch(width)), body(dpt.to_tensor(batch(width)))
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5)
    assert use in TRACED_AGAIN or len(runs) == 2


def test_a_branch_is_traced_once_for_each_way():
    step, runs = counted(lambda x: x * 2 if x.shape[1] > 20 else x)
    for width in [10, 11, 12, 30, 31, 13, 32]:
        assert step(batch(width))[0, 1].item() == (2 if width > 20 else 1)
    assert len(runs) == 3


def test_a_short_batch_needs_no_trace_once_another_size_has_varied():
    step, runs = counted(lambda x: x.sum() / x.shape[0])
    for rows, width in [(8, 10), (8, 11), (5, 12)]:
        assert step(batch(width, rows)).item() == pytest.approx(batch(width, rows).sum() / rows)
    assert len(runs) == 2


def test_a_size_that_numpy_needs_does_not_fix_the_others():
    step, runs = counted(lambda x: x[np.arange(x.shape[0]), -1])
    for width in range(5, 10):
        assert step(batch(width)).tolist() == batch(width)[:, -1].tolist()
    assert len(runs) == 2


def test_sizes_that_were_equal_may_part():
    step = dpt.data_parallel(lambda x, y: x.sum() * y.shape[1] + x.shape[1])
    for m, n in [(5, 5), (6, 6), (7, 7), (7, 8), (9, 4), (4, 4)]:
        assert step(batch(m), batch(n)).item() == batch(m).sum() * n + m


@dataclasses.dataclass
class Report:
    width: int


@pytest.mark.parametrize(
    "wrap", [lambda n: n, lambda n: {"n": [n / 2]}, Report, lambda n: types.SimpleNamespace(n=n)]
)
def test_a_returned_size_is_a_plain_number(wrap):
    step = dpt.data_parallel(lambda x: (x.sum(), wrap(x.shape[1])))
    for width in WIDTHS:
        assert pickle.dumps(found := step(batch(width))[1]) == pickle.dumps(wrap(width))
        assert type(getattr(found, "width", 0)) is int


def test_what_the_body_keeps_follows_the_size():
    kept = types.SimpleNamespace()

    def body(x):
        kept.width, kept.doubled = x.shape[1], x * 2

    step, runs = counted(body)
    for width in WIDTHS[:-2]:
        step(batch(width))
        assert kept.width == width
        assert {type(kept.width), *map(type, kept.doubled.shape)} == {int}
    assert len(runs) == 2


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda n: (0, n), lambda kept: kept[1]),
        (lambda n: lambda: n, lambda kept: kept()),
        (Report, lambda kept: kept.width),
        (lambda n: slice(n), lambda kept: kept.stop),
        (lambda n: functools.partial(max, n), lambda kept: kept(0)),
    ],
)
def test_a_size_that_is_kept_inside_something_is_never_stale(wrap, unwrap):
    kept = types.SimpleNamespace()
    step = dpt.data_parallel(lambda x: setattr(kept, "item", wrap(x.shape[1])) or x * 2)
    for width in range(5, 9):
        step(batch(width))
        assert json.dumps(unwrap(kept.item)) == str(width)


def test_a_run_that_is_given_up_leaves_nothing_behind():
    kept, log, masks = types.SimpleNamespace(runs=0), [], {}

    @dpt.data_parallel
    def step(x):
        kept.runs += 1
        kept.shape = x.shape
        log.append(width := x.shape[1])
        return x * masks.setdefault(width, width)

    for width in (widths := [5, 6, 7, 8]):
        assert step(batch(width))[0, 1].item() == width
        assert json.dumps(kept.shape) == f"[3, {width}]"
    assert json.dumps([kept.runs, log, list(masks.values())]) == json.dumps([4, widths, widths])


def test_an_error_at_one_size_spares_the_others():
    step, runs = counted(lambda x: x + dpt.to_tensor(TABLE[:12])[: x.shape[1]])
    step(batch(8)), step(batch(9))
    with pytest.raises(ValueError, match=r"\[3, 13\] and \[12\]"):
        step(batch(13))
    before = len(runs)
    assert step(batch(10)).shape == [3, 10]
    assert len(runs) == before


def test_a_check_reports_the_sizes_of_its_own_call():
    step, runs = counted(lambda x, places: x[dpt.arange(x.shape[0]), places])
    for width in 5, 6, 7:
        with pytest.raises(ValueError, match=rf"Index 9 .* shape \[3, {width}\]"):
            step(batch(width), np.array([0, 9, 0]))
    assert len(runs) == 2


def test_guards_hold_for_resized_traces_too():
    options = {"scale": 1}
    step = dpt.data_parallel(lambda x: x.sum() * options["scale"])
    for options["scale"], width in [(1, 5), (1, 6), (1, 7), (2, 7), (2, 8), (2, 9), (1, 9)]:
        assert step(batch(width)).item() == batch(width).sum() * options["scale"]


def test_a_compiled_function_is_resized():
    runs, layer = [], dpt.nn.Linear(4, 2)
    function = dpt.jit.compile(lambda x: runs.append(None) or layer(x))
    for rows in range(5, 10):
        layer.bias.set_value(np.full(2, rows, np.float32))
        x = batch(4, rows)
        np.testing.assert_allclose(function(x).numpy(), layer(x).numpy(), rtol=1e-5, atol=1e-5)
    assert len(runs) == 2


def test_resized_traces_are_bounded_and_push_out_no_others(monkeypatch):
    monkeypatch.setattr(cache, "MOST_RESIZED", 4)
    (step, runs), steps = counted(lambda x: x.sum()), []
    for width in range(5, 50):
        step(batch(width))
        steps.append(weakref.ref(plans.step_of(step)))
    gc.collect()
    assert sum(x() is not None for x in steps) == 2 + 4
    assert len(runs) == 2


@pytest.mark.filterwarnings("default")
def test_the_warning_names_the_line_that_needs_a_plain_size():
    def body(x):
        return x * len(range(x.shape[1]))

    step, line = dpt.data_parallel(body), body.__code__.co_firstlineno + 1
    with pytest.warns(RetraceWarning, match=f"test_resizing.py:{line} needs a size"):
        for width in range(5, 16):
            step(batch(width))


def by_item(table, n):
    if n not in table:
        table[n] = 2.0
    return table[n]


@pytest.mark.parametrize("look_up", [by_item, lambda table, n: table.setdefault((n,), 2.0)])
def test_a_size_that_is_kept_as_a_key_is_a_plain_number(look_up):
    table, expected = {}, {}
    step = dpt.data_parallel(lambda x: x * look_up(table, x.shape[1]))
    for width in 5, 5, 6, 6, 7:
        step(batch(width)), look_up(expected, width)
    assert [type(key[0] if type(key) is tuple else key) for key in table] == [int] * 3
    assert table == expected


@pytest.mark.filterwarnings("ignore:.*traced at every call")
@pytest.mark.parametrize("way", ["iterator", "generator", "array", "view", "file", "queue"])
def test_a_body_that_runs_again_changes_the_world_once(way):
    def counter():
        numbers, generator, counts = itertools.count(1), np.random.default_rng(0), np.zeros(3)
        lines, sizes = io.StringIO("1\n22\n333\n4444\n"), queue.SimpleQueue()
        return {
            "iterator": lambda n: next(numbers),
            "generator": lambda n: int(generator.integers(n * 1000)),
            "array": lambda n: np.add(counts, 1, out=counts).sum().item(),
            "view": lambda n: counts[1:].__iadd__(1).sum().item(),
            "file": lambda n: len(lines.readline()),
            "queue": lambda n: sizes.put(n) or sizes.qsize(),
        }[way]

    def body(x, count):
        width = x.shape[1]
        return (x * count(width) if width > 5 else x) * int(np.prod(x.shape))

    step, own, eager = dpt.data_parallel(body), counter(), counter()
    for width in 5, 6, 7:
        assert step(batch(width), own).tolist() == body(batch(width), eager).tolist()


def test_sizes_are_plain_where_the_body_cannot_be_watched(monkeypatch):
    step = dpt.data_parallel(lambda x: x * (type(x.shape[1]) is int))
    step(batch(5))
    monkeypatch.setattr(hook, "can_be_borrowed", lambda: False)
    with warnings.catch_warnings(action="ignore", category=RetraceWarning):
        assert step(batch(6)).tolist() == batch(6).tolist()


def test_sizes_that_escape_in_several_ways_cost_one_more_run(capsys):
    kept = types.SimpleNamespace()

    @dpt.data_parallel
    def step(x):
        print("run")
        kept.rows = (x.shape[0],)
        return x * np.ones(x.shape[1], "f")

    step(batch(5)), step(batch(6, rows=4))
    assert capsys.readouterr().out.count("run") == 1 + 2


def test_interpolation_does_not_make_the_body_run_again(capsys):
    step = dpt.data_parallel(lambda x: print("run") or F.interpolate(x[:, None, None], [1, 4]))
    for width in 8, 12, 16:
        assert step(batch(width))[0].flatten().tolist() == list(range(0, width, width // 4))
    assert capsys.readouterr().out.count("run") == 3
