"""Observing a body leaves ordinary steps alone, says what it cannot guard, and shares the hook."""

import argparse
import bdb
import collections
import contextlib
import copy
import cProfile
import dataclasses
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import math
import pstats
import random
import re
import signal
import sys
import threading
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import tqdm

import dpt
from dpt import nn
from dpt.runtime import driver
from dpt.runtime.guards import frames, trust
from dpt.runtime.guards.stack_depth import with_stacks
from dpt.runtime.tracing.cache import MOST_TRACES, RetraceWarning
from tests import jobs

X = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
LOGGER = logging.getLogger(__name__)
Kind = enum.Enum("Kind", "A B")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Options:
    scale: float = 2.0
    sizes: list = dataclasses.field(default_factory=lambda: [1, 2])


class Tee:
    def write(self, text):
        self.written_at = time.time()


class Stream(Tee, io.TextIOBase):
    pass


@functools.lru_cache
def axes_of(pattern):
    before, after = (re.findall(r"\w+", side) for side in pattern.split("->"))
    return [before.index(name) for name in after]


def count_call(c):
    c.calls += 1
    c.counts["step"] += 1


def append_to_file(c):
    with open(c.path, "a") as file:
        file.write("traced\n")


def suppress_error(c):
    with contextlib.suppress(KeyError), np.errstate(all="ignore"), c.lock:
        return {}["missing"]


HARMLESS = {
    "print": lambda c: print("shape", c.args, c.model, flush=True),
    "print to Python": lambda c: print(c.args, file=Tee()),
    "a stream in Python": lambda c: Stream().write("traced"),
    "stderr": lambda c: sys.stderr.write("traced\n"),
    "file": append_to_file,
    "logging": lambda c: LOGGER.warning("at %s", c.args) or logging.getLogger("a.b").info("b"),
    "warnings": lambda c: warnings.warn("once", stacklevel=1),
    "tqdm": lambda c: (c.bar.update(), c.bar.set_postfix(a=1), tqdm.tqdm.write("a")),
    "a new bar": lambda c: sum(tqdm.trange(3, file=io.StringIO())),
    "math": lambda c: math.sqrt(c.options.scale) * math.pi + math.prod(c.options.sizes),
    "NumPy": lambda c: np.linalg.norm(np.tril(np.ones((2, 2))) @ np.arange(2)) + np.mean(c.table),
    "NumPy's types": lambda c: (np.finfo(np.float32).min, np.float32(2), np.dtype("f4").itemsize),
    "NumPy's indices": lambda c: (c.table[np.newaxis, :1].astype(np.int64), np.r_[1, 2], c.table.T),
    "seeded draws": lambda c: (np.random.default_rng(0).normal(), random.Random(0).random()),
    "dataclasses": lambda c: dataclasses.asdict(dataclasses.replace(c.options, scale=1)),
    "enums": lambda c: (Kind.A.name, Kind(2) is Kind.B, list(Kind), {Kind.A: 1}[Kind.A]),
    "namespace": lambda c: (c.args.scale, getattr(c.args, "other", 1), "scale" in c.args),
    "named tuple": lambda c: Pair(1, c.args)._replace(first=2).second.scale,
    "cached parser": lambda c: axes_of("a b -> b a"),
    "text": lambda c: f"{c.options} {c.args.scale:.2f} {'%d' % 1}".split(),  # noqa: UP031
    "collections": lambda c: (
        collections.Counter("ab") + collections.Counter(collections.deque("a"))
    ),
    "itertools": lambda c: list(itertools.product(c.options.sizes, itertools.islice("ab", 1))),
    "own iterators": lambda c: next(itertools.count()) + next(n for n in c.options.sizes),
    "typing": lambda c: isinstance(typing.cast(list[int], c.log), collections.abc.Sequence),
    "copy": lambda c: copy.deepcopy(c.options.sizes),
    "signature": lambda c: inspect.signature(count_call).parameters,
    "import": lambda c: __import__("colorsys").rgb_to_hsv(1, 0, 0),
    "errors and locks": suppress_error,
    "a log": lambda c: (c.log.append({"a": 1}), c.logs["loss"].append(1), c.log.extend([1])),
    "a stack": lambda c: (c.options.sizes.append(3), c.options.sizes[-1], c.options.sizes.pop()),
    "counts": count_call,
    "a note": lambda c: setattr(c, "note", [c.args.scale]),
    "parameters": lambda c: (c.model.parameters(), c.model.state_dict(), c.model.sublayers()),
    "rank": lambda c: dpt.distributed.get_rank() + dpt.distributed.get_world_size(),
    "a new layer": lambda c: nn.Sequential(nn.ReLU(), nn.Softmax(axis=0), nn.Dropout(0.5))(X),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_code_is_traced_once(name, traces, tmp_path, recwarn):
    c = types.SimpleNamespace(
        args=argparse.Namespace(scale=2.0, epoch=0),
        options=Options(),
        model=nn.Sequential(nn.Linear(2, 2)),
        bar=tqdm.tqdm(total=9, file=io.StringIO()),
        table=np.ones(2),
        log=[],
        logs=collections.defaultdict(list, loss=[]),
        calls=0,
        counts={"step": 0},
        path=tmp_path / "log",
        lock=tqdm.tqdm.get_lock().th_lock,
    )
    c.model.epoch, c.model.history = 0, []

    @dpt.data_parallel
    def step(x):
        HARMLESS[name](c)
        return c.model(x)

    for epoch in range(3):
        step(X)
        c.args.epoch = c.model.epoch = epoch + 1
        for log in c.log, c.logs["loss"], c.model.history:
            log.append(epoch)
    assert [str(x.message) for x in recwarn if x.category is RetraceWarning] == []
    assert len(traces) == 1


@pytest.fixture
def compilations(monkeypatch):
    made, compile_step = [], driver.compile_step
    monkeypatch.setattr(driver, "compile_step", lambda *a: made.append(1) or compile_step(*a))
    return made


def test_what_cannot_be_guarded_is_named_once_with_its_line():
    counter = itertools.count(1)
    step, line = dpt.data_parallel(lambda x: x * next(counter)), sys._getframe().f_lineno
    with pytest.warns(RetraceWarning) as caught:
        assert [step(X)[0, 0].item() for _ in range(12)] == list(range(1, 13))
    (warning,) = caught
    assert f"because {__file__}:{line} advances the iterator counter." in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: np.random.sample(),
        lambda: next(iter(time.perf_counter, None)),
        lambda: next(map(lambda clock: clock(), [time.perf_counter])),  # noqa: C417
    ],
)
def test_chance_that_comes_from_no_outside_object_is_noticed(draw):
    step = dpt.data_parallel(lambda x: x * draw())
    with pytest.warns(RetraceWarning, match="every call"):
        assert step(np.ones(1)).item() != step(np.ones(1)).item()


def test_reading_a_file_once_to_set_up_is_not_warned_of(tmp_path, traces, recwarn):
    (tmp_path / "scale").write_text("2")
    loaded = {}

    @dpt.data_parallel
    def step(x):
        if not loaded:
            loaded["scale"] = int((tmp_path / "scale").read_text())
        return x * loaded["scale"]

    assert [step(X).tolist() for _ in range(4)] == [(X * 2).tolist()] * 4
    assert (len(traces), len(recwarn)) == (2, 0)


@pytest.mark.filterwarnings("ignore::dpt.runtime.tracing.cache.RetraceWarning")
@pytest.mark.parametrize("is_guarded", [False, True])
def test_retracing_to_the_same_program_compiles_and_evicts_nothing(is_guarded, compilations):
    counter, state = itertools.count(), argparse.Namespace(calls=0)

    @dpt.data_parallel
    def step(x, is_counted):
        if not is_counted:
            return -x
        state.calls += 1
        return x * (2 if (state.calls if is_guarded else next(counter)) % 2 else 3)

    step(X, False)
    found = {step(X, True)[0, 0].item() for _ in range(2 * MOST_TRACES)}
    assert step(X, False).tolist() == (-X).tolist()
    assert (found, len(compilations)) == ({2, 3}, 3)


def test_a_step_is_not_taken_over_for_other_weights():
    layers = [nn.Linear(2, 2), nn.Linear(2, 2)]
    turns = itertools.cycle(layers)
    step = dpt.data_parallel(lambda x: next(turns)(x))
    with pytest.warns(RetraceWarning):
        for layer in layers * 2:
            np.testing.assert_allclose(step(X), layer(X), 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("way", jobs.WAYS)
def test_workers_may_retrace_at_different_calls(way):
    job = jobs.run([__file__.replace("test_observing", "retracing_job")], 3, way)
    assert "passed" in job.stdout


def test_what_the_body_sets_is_set_at_each_call(traces):
    model, state = nn.Dropout(1.0), {}

    @dpt.data_parallel
    def step(x):
        model.eval()
        state["seen"] = []
        return model(x)

    for _ in range(4):
        model.train()
        assert step(X).tolist() == X.tolist()
        assert (model.training, state.pop("seen")) == (False, [])
    assert len(traces) == 1
    step(X)
    state["seen"].append(1)
    step(X)
    assert state == {"seen": []}


def scaled(x, options):
    scale = options.scale
    return x * scale


@contextlib.contextmanager
def tracing_with(function):
    outer = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(outer)


def test_another_trace_function_gets_its_events_and_its_place_back(traces):
    events, options = [], Options()

    def note(frame, event, argument):
        if frame.f_code is scaled.__code__:
            events.append((event, frame.f_lineno - frame.f_code.co_firstlineno))
            return note
        return None

    step = dpt.data_parallel(scaled)
    with tracing_with(note):
        step(X, options)
        assert sys.gettrace() is note
    assert events == [("call", 0), ("line", 1), ("line", 2), ("return", 2)]
    step(X, options)
    options.scale = 5
    assert (step(X, options).tolist(), len(traces)) == ((X * 5).tolist(), 2)


def test_a_debugger_that_takes_over_leaves_no_stale_trace(recwarn):
    options, debugger = Options(), bdb.Bdb()
    debugger.user_line = lambda frame: debugger.set_continue()
    breaks = [debugger.set_trace]

    @dpt.data_parallel
    def step(x):
        for stop in breaks:
            stop()
        return scaled(x, options)

    with tracing_with(None):
        step(X)
        options.scale = 5
        assert step(X).tolist() == (X * 5).tolist()


def test_a_profiler_sees_the_body():
    options, step = Options(), dpt.data_parallel(scaled)
    with cProfile.Profile() as profile:
        step(X, options)
    assert "scaled" in pstats.Stats(profile).get_stats_profile().func_profiles
    options.scale = 5
    assert step(X, options).tolist() == (X * 5).tolist()


def test_a_trace_function_that_python_cannot_call_is_left_alone(monkeypatch):
    monkeypatch.setattr(sys, "gettrace", Options)
    options, step = Options(), dpt.data_parallel(scaled)
    with pytest.warns(RetraceWarning, match="Options holds Python's trace function"):
        for options.scale in 2, 3:
            assert step(X, options).tolist() == (X * options.scale).tolist()


def test_instructions_that_go_unannounced_leave_no_stale_trace():
    options = Options()

    @dpt.data_parallel
    def step(x):
        hide(sys._getframe(), False)
        scale = options.scale
        hide(sys._getframe(), True)
        return x * scale

    def hide(frame, is_shown):
        frame.f_trace_opcodes = is_shown

    for options.scale in 2, 3:
        assert step(X).tolist() == (X * options.scale).tolist()


def test_threads_may_trace_and_run_the_same_code_at_once():
    def work(scale):
        options, step = Options(), dpt.data_parallel(scaled)
        for options.scale in range(scale, scale + 4):
            results.append(step(X, options).tolist() == scaled(X, options).tolist())

    results, interval = [], sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=[i]) for i in range(3)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert results == [True] * 12
    assert gc.isenabled()


def test_a_generator_may_outlive_the_trace_while_another_thread_has_a_trace_function():
    is_tracing, is_done, kept = threading.Event(), threading.Event(), []

    def other():
        with tracing_with(lambda *event: None):
            is_tracing.set()
            is_done.wait()

    @dpt.data_parallel
    def step(x):
        kept.append(numbers := (n for n in (1, 2)))
        return x * next(numbers)

    dpt.data_parallel(scaled)(X, Options())
    (thread := threading.Thread(target=other)).start()
    try:
        is_tracing.wait()
        assert (step(X).tolist(), list(kept[0])) == (X.tolist(), [2])
    finally:
        is_done.set()
        thread.join()


def test_what_a_signal_handler_or_a_finalizer_does_is_not_replayed(monkeypatch, traces):
    monkeypatch.setattr(trust, "_PURE", {*trust._PURE, "raise_signal"})
    seen = {}

    class Dropped:
        def __del__(self):
            seen["finalizer"] = True

    @dpt.data_parallel
    def step(x, send=signal.raise_signal):
        send(signal.SIGUSR1)
        Dropped()
        return x

    outer = signal.signal(signal.SIGUSR1, lambda *_: seen.update(handler=True))
    try:
        step(X)
    finally:
        signal.signal(signal.SIGUSR1, outer)
    assert seen == {"handler": True, "finalizer": True}
    seen.clear()
    step(X)
    assert (seen, len(traces)) == ({}, 1)


@pytest.mark.parametrize("outer", [None, lambda *event: None])
def test_tracing_leaves_the_arguments_in_no_reference_cycle(outer):
    model, x = nn.Linear(2, 2), dpt.to_tensor(X)
    step, reference = dpt.data_parallel(lambda x: sum(model(x) for _ in "ab")), weakref.ref(x)
    gc.disable()
    try:
        with tracing_with(outer):
            step(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_an_error_in_the_body_is_its_own_and_ends_the_observing():
    outer = sys.gettrace()
    with pytest.raises(TypeError, match="unhashable"):
        dpt.data_parallel(lambda x, table={}: table[[]])(X)
    assert sys.gettrace() is outer


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("_NEWEST_PYTHON", (3, 10)),
        ("_TRACE_FUNCTION", 0),
        ("_Layout", lambda function, slots, real=frames._Layout: real(function, slots + 1)),
    ],
)
def test_a_python_that_fails_the_self_test_traces_every_call(name, stand_in, monkeypatch):
    monkeypatch.setattr(frames, name, stand_in)
    monkeypatch.setattr(frames, "_layout", functools.cache(frames._layout.__wrapped__))
    options, step = Options(), dpt.data_parallel(scaled)
    with pytest.warns(RetraceWarning, match="version of Python"):
        for options.scale in 2, 3:
            assert step(X, options).tolist() == (X * options.scale).tolist()


@pytest.mark.parametrize("module", ["argparse", "difflib", "dataclasses", "asyncio.tasks"])
def test_the_depth_of_the_stack_is_the_compilers(module):
    pending = [compile(inspect.getsource(__import__(module, fromlist="_")), module, "exec")]
    for code in pending:
        pending += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        depths = [len(stack) for _, stack in with_stacks(code)]  # it raises if paths disagree
        assert code.co_stacksize - 3 <= max(depths) <= code.co_stacksize
