"""Everyday code gives what Paddle and PyTorch give, or an error, or what the manual says."""

import re

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F
from tests import jobs
from tests.habits.snippets import ERROR, outcome, read

SNIPPETS = [paragraph for paragraph in read() if isinstance(paragraph, dict)]
MANUAL = (jobs.ROOT / "docs/migrating.md").read_text()
NUMBER = re.compile(r"(?<![\w.])(-?\d[\d.]*(?:e[-+]\d+)?)")


def agree(text, other):
    ours, theirs = NUMBER.split(text), NUMBER.split(other)
    numbers = [list(map(float, parts[1::2])) for parts in (ours, theirs)]
    return ours[::2] == theirs[::2] and np.allclose(*numbers, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda snippet: snippet["code"][:60])
def test_nothing_differs_in_silence(snippet):
    ours = outcome(snippet["code"], dpt)
    theirs = [snippet[name] for name in ("paddle", "torch") if snippet[name] != ERROR]
    expected = snippet.get("dpt") or (theirs[0] if theirs else ERROR)
    assert agree(ours, expected), ours
    if ours != ERROR and not (theirs and all(agree(ours, result) for result in theirs)):
        assert snippet["manual"] in MANUAL


def test_results_are_compared_by_type_shape_and_value():
    assert agree("float32([1, 2e-07])", "float32([1.00001, 0])")
    for other in ["float64([1, 2])", "float32([[1, 2]])", "float32([1, 2.001])", "float32([1])"]:
        assert not agree("float32([1, 2])", other)


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
@pytest.mark.parametrize(
    ("write", "gradient"),
    [("y.add_(1)", 46), ("y[0] = 1", 34), ("y[0][0] = 1", 34), ("dpt.assign(x, y)", 10)],
)
def test_a_write_under_no_grad_keeps_the_graph(write, gradient, decorate):
    w = dpt.to_tensor([4.0], stop_gradient=False)
    names = {"dpt": dpt, "w": w}
    source = f"""
def step(x):
    y = x * w
    with dpt.no_grad():
        {write}
    (y * y).sum().backward()
"""
    exec(source, names)
    decorate(names["step"])(np.float32([[1], [2]]))
    assert w.grad.item() == gradient


def test_a_flag_in_the_place_of_an_axis_is_refused():
    with pytest.raises(TypeError, match=r"not False.*`training`"):
        F.dropout(dpt.ones([2]), 0.5, False)
    with pytest.raises(TypeError, match=r"not False.*`unbiased`"):
        dpt.ones([2]).std(False)


def test_elsewhere_a_flag_may_choose_the_axis():
    x, is_batch_first = dpt.ones([2, 3]), True
    assert dpt.stack([x], axis=is_batch_first).sum(is_batch_first).shape == [2, 3]
    assert F.dropout(x, 0.0, True).tolist() == x.tolist()
