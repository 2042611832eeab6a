"""Values and gradients that were recorded from PaddlePaddle."""

import json
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import functional as F


def recorded(name):
    return json.loads((Path(__file__).parent / "recorded" / f"{name}.json").read_text())["cases"]


ACTIVATIONS = recorded("activations")
LOSSES = [{"function": "cross_entropy", **case} for case in recorded("cross_entropy")]
LOSSES += recorded("log_probability_losses")
LAYERS = {"cross_entropy": nn.CrossEntropyLoss, "nll_loss": nn.NLLLoss, "kl_div": nn.KLDivLoss}


def value_and_gradient(function, x, *others, **options):
    x = dpt.to_tensor(x, stop_gradient=False)
    value = function(x, *others, **options)
    return value, *dpt.grad(value, x)


def assert_recorded(case, results, tolerance):
    for result, key in zip(results, ["value", "gradient"], strict=True):
        np.testing.assert_allclose(
            result.numpy(), np.array(case[key]), tolerance, tolerance, err_msg=key, strict=True
        )


@pytest.mark.parametrize("case", ACTIVATIONS, ids=lambda case: case["function"])
def test_activation(case):
    function = getattr(F, case["function"])
    results = value_and_gradient(function, np.array(case["input"]), **case["options"])
    assert_recorded(case, results, 1e-7)  # Paddle keeps constants such as slopes in float32


@pytest.mark.parametrize("case", LOSSES, ids=lambda case: f"{case['function']}-{case['name']}")
def test_loss(case):
    x, label = np.array(case["input"]), np.array(case["label"])
    layer = LAYERS[case["function"]](**case["options"])
    assert_recorded(case, value_and_gradient(layer, x, label), 1e-12)


def test_losses_on_three_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")

    @dpt.data_parallel
    def step(batches):
        return [
            value_and_gradient(getattr(F, case["function"]), *batch, **case["options"])
            for case, batch in zip(LOSSES, batches, strict=True)
        ]

    batches = [(np.array(case["input"]), np.array(case["label"])) for case in LOSSES]
    for case, results in zip(LOSSES, step(batches), strict=True):
        assert_recorded(case, results, 1e-12)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (dpt.max, [1.0, 1.0], [1, 1]),
        (lambda x: dpt.maximum(x, 1), [1.0], [0]),
        (lambda x: dpt.minimum(x, 1), [1.0], [0]),
        (lambda x: dpt.clip(x, 0, 1), [0.0, 1.0], [0, 0]),
        (dpt.floor, [1.5], [0]),
        (dpt.sign, [1.5], [0]),
    ],
)
def test_gradient_at_ties_and_on_steps(function, x, expected):
    assert value_and_gradient(function, x)[1].tolist() == expected


def test_an_impossible_class_adds_nothing_to_a_loss():
    log_p = [[-np.inf, 0.0]]
    for function, label in [(F.kl_div, [[0.0, 1.0]]), (F.nll_loss, [1])]:
        loss, gradient = value_and_gradient(function, log_p, label, reduction="sum")
        assert (loss.item(), gradient.tolist()) == (0, [[0, -1]])
