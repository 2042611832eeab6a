"""Reductions, norms and losses in float32, against float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt.nn import functional as F
from dpt.tensor.eager import array_kernels_only
from tests.inference.onnx_runs import exported
from tests.ops import accuracy
from tests.ops.accuracy import CASES, GRADIENTS, draw, error_of, with_gradient

LIMIT = 5e-6
"""What the longest sum that is taken in turn can lose."""
PRODUCTS = ("product", "attention", "depthwise")
"""Their runs are eight times as long."""
NO_GRADIENT_IN_ONNX = ("batch_norm", "average pool")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES | GRADIENTS)
def test_eager_compiled_and_exported_results_and_gradients(name, tmp_path):
    function, shape, kinds = (CASES | GRADIENTS)[name]

    def alone(x):
        return [function(x)]

    run = with_gradient(function) if name in CASES else alone
    ways = {"eager": lambda x: run(dpt.to_tensor(x)), "compiled": dpt.data_parallel(run)}
    ways["array kernels"] = array_kernels_only()(ways["eager"])
    if "filters" not in name:
        forward = alone if name.startswith(NO_GRADIENT_IN_ONNX) else run
        session = exported(forward, [draw(shape, "varied")], tmp_path / "model")
        ways["exported"] = lambda x: session([x])
    for kind in kinds:
        x = draw(shape, kind)
        truths = ways["array kernels"](x.astype("float64"))
        for way, call in ways.items():
            errors = list(map(error_of, call(x), truths))
            assert np.max(errors) < LIMIT * (8 if name.startswith(PRODUCTS) else 1), (way, kind)


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("workers", ["1", "2", "3"])
def test_a_million_equal_rows_at_any_worker_count(workers, is_compiled, monkeypatch):
    monkeypatch.setenv("CPU_NUM", workers)
    strategy = dpt.static.ExecutionStrategy()
    strategy.use_compiled_plan = is_compiled

    @dpt.data_parallel(exec_strategy=strategy)
    def step(x):
        return x.mean(0), x.norm(2, 0), x.std(0), accuracy.batch_norm(x, "NC")

    mean, norm, spread, standard = step(np.full((10**6, 2), 0.1, "float32"))
    assert_allclose(mean.numpy(), 0.1, 1e-6)
    assert_allclose(norm.numpy(), 100, 1e-7)
    assert not spread.any() and not standard.any()


def test_a_long_sum_in_float64():
    x = np.full((10**6, 2), 0.1)
    for run in (dpt.sum, dpt.data_parallel(lambda x, axis: x.sum(axis))):
        assert_allclose(run(x, 0).numpy(), math.fsum(x[:, 0]), 2e-14)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("number", [0, 0.1, 1000.1])
def test_equal_elements_have_no_spread_and_std_has_no_gradient_there(number, dtype):
    def run(x):
        x.stop_gradient = False
        return (spread := x.std(1)), *dpt.grad(spread, x)

    x = np.array([[number] * 7, [0, 0, 0, 0, 0, 0, 7]], dtype)
    for function in (run, dpt.data_parallel(run)):
        spread, gradient = (y.numpy() for y in function(dpt.to_tensor(x)))
        assert not spread[0] and not gradient[0].any()
        assert_allclose(gradient[1], (x[1] - 1) / (6 * 7**0.5), 1e-3)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 40, math.inf])
def test_norms_of_zeros_and_of_what_is_not_finite(p):
    rows = [[0, 0, 0], [0, 2e30, 0], [0, 2e-30, 0], [1, np.inf, 0], [1, np.nan, 0]]
    x = dpt.to_tensor(rows, stop_gradient=False)
    assert_allclose((norms := x.norm(p, 1)).numpy(), [0, 2e30, 2e-30, np.inf, np.nan], 1e-7)
    assert_allclose(dpt.grad(norms, x)[0][:3].numpy(), [[0, 0, 0], [0, 1, 0], [0, 1, 0]], 1e-6)


def test_gradients_of_activations_far_from_zero():
    x = dpt.to_tensor([-30.0, -1e25, 1e25], stop_gradient=False)
    assert_allclose(dpt.grad(F.elu(x), x)[0].numpy(), [math.exp(-30), 0, 1], 1e-6)
    assert_array_equal(dpt.grad(F.gelu(x, approximate=True), x)[0].numpy(), [0, 0, 1])
