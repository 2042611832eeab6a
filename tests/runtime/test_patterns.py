"""However a Python value changes between calls, a step gives what the same code gives eagerly.

A pattern in `patterns/` is a small script that defines `body(x)`, and after `---` a change. One
with no change makes its own at each call. A name ending in `!` marks what no guard can check.
Each `# fills` allows one more trace, for a body that fills a cache when it first runs.
"""

import re
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.runtime.tracing.cache import RetraceWarning

X = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
IMPORTS = """
import abc, argparse, array, collections, configparser, contextlib, contextvars, copy, ctypes
import dataclasses, datetime, enum, functools, heapq, importlib, inspect, io, itertools, json
import logging, math, operator, os, pathlib, pickle, queue, random, re, sys, threading, time
import types, typing, warnings, weakref
import numpy as np, tqdm, dpt
from types import SimpleNamespace as NS
from dpt import nn
from dpt.nn import functional as F
dpt.seed(0), np.random.seed(0), random.seed(0)
"""


def read_patterns():
    for path in sorted(Path(__file__).with_name("patterns").glob("*.txt")):
        parts = re.split(r"^## (.*)\n", path.read_text(), flags=re.MULTILINE)
        for name, text in zip(parts[1::2], parts[2::2], strict=True):
            script, _, change = text.partition("---\n")
            yield pytest.param(name.endswith("!"), script, change, id=f"{path.stem}: {name}")


def run(script, change, decorate, folder, monkeypatch):
    """The results of three calls before the change, and of three after it."""
    module = types.ModuleType("pattern")
    monkeypatch.setitem(sys.modules, "pattern", module)
    folder.mkdir()
    module.folder, module.monkeypatch = folder, monkeypatch
    exec(IMPORTS + script, vars(module))
    step = decorate(module.body)
    results = [step(dpt.to_tensor(X)).numpy() for _ in range(3)]
    exec(change, vars(module))
    results += [step(dpt.to_tensor(X)).numpy() for _ in range(3)]
    monkeypatch.undo()
    return results


@pytest.mark.parametrize(("is_unguardable", "script", "change"), list(read_patterns()))
def test_a_step_follows_eager_code(is_unguardable, script, change, tmp_path, traces):
    patch = pytest.MonkeyPatch()
    expected = run(script, change, lambda body: body, tmp_path / "eager", patch)
    traces.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run(script, change, dpt.data_parallel, tmp_path / "step", patch)
    assert not all(np.array_equal(expected[0], later) for later in expected[1:])
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, 1e-5, 1e-6)
    messages = [str(x.message) for x in caught if x.category is RetraceWarning]
    assert len(messages) == is_unguardable, messages
    if change and not is_unguardable:
        assert len(traces) <= 2 + script.count("# fills")
