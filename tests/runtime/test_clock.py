"""A step that only logs the time is traced once. One that uses it is traced at every call."""

import contextlib
import datetime
import functools
import logging
import os
import time
import types

import numpy as np
import pytest

import dpt
from dpt.runtime.tracing.cache import RetraceWarning

X = np.ones(2, np.float32)
START = time.time()
LOG = []
KEPT = types.SimpleNamespace(total=0.0, times={})


def elapsed():
    return time.time() - START


@contextlib.contextmanager
def timer():
    start = time.perf_counter()
    yield
    logging.getLogger(__name__).info("%s took %.3f s", "it", time.perf_counter() - start)


def timed(x):
    with timer():
        return x + 0


def accumulate(x):
    KEPT.total += elapsed()


@pytest.mark.parametrize(
    "log",
    [
        timed,
        lambda x: print(f"{len(x) / max(elapsed(), 1e-9):.1f} rows a second"),
        lambda x: print("took " + str(round(elapsed() * 1000, 3)), "{:.1f}".format(elapsed())),  # noqa: UP032
        lambda x: print(time.strftime("%H:%M", time.localtime()), os.getpid()),
        lambda x: print(datetime.datetime.now().strftime("%H:%M:%S")),
        lambda x: LOG.append({"seconds": elapsed()}),
    ],
)
def test_logging_the_time_takes_one_trace(log, traces, recwarn):
    step = dpt.data_parallel(lambda x: (log(x), x * 2)[1])
    assert [step(X).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert (len(traces), len(recwarn)) == (1, 0)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * elapsed(),
        lambda x: x * float(f"at {elapsed()}".replace("at", "")),
        lambda x: x * dpt.to_tensor([[elapsed()]]),
        lambda x: x * sum([elapsed()]),
        lambda x: x * np.cos(elapsed()),
        lambda x: x * functools.partial(abs, elapsed())(),
        lambda x: x * functools.cache(lambda t: 2)(elapsed()),
        lambda x: x * datetime.datetime.now().second,
        lambda x: x * {}.get(elapsed(), 2),
        lambda x: x * len({elapsed(), 0.0}),
        lambda x: x * len([1, 2][: time.time_ns()]),
        lambda x: x * len(str(elapsed()).split("1")),
        lambda x: x if elapsed() > 1e6 else -x,
        lambda x: x if elapsed() else -x,
        lambda x: (x, elapsed()),
        lambda x: types.SimpleNamespace(loss=x, seconds=elapsed()),
        lambda x: setattr(KEPT, "last", elapsed()),
        lambda x: KEPT.times.update(step=[elapsed()]),
        accumulate,
    ],
)
def test_any_other_use_of_the_time_is_traced_at_every_call(body, traces):
    step = dpt.data_parallel(body)
    with pytest.warns(RetraceWarning, match="every call.*clock"):
        step(X), step(X), step(X)
    assert len(traces) == 3
