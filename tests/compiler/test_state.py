"""Writing state in place must never be visible."""

import numpy as np
import pytest

import dpt


@pytest.fixture(params=[1, 2, 3], autouse=True)
def workers(request, monkeypatch):
    monkeypatch.setenv("CPU_NUM", str(request.param))


def test_swapped_and_transposed_state():
    start = np.arange(9.0).reshape(3, 3)
    a, b, c = dpt.to_tensor(start), dpt.to_tensor(-start), dpt.to_tensor(start)

    @dpt.data_parallel
    def step():
        old = a.detach()
        a.set_value(b)
        b.set_value(old)
        c.set_value(c.T + c[0])
        return old

    np.testing.assert_array_equal(step(), start)
    np.testing.assert_array_equal(a, -start)
    np.testing.assert_array_equal(b, start)
    np.testing.assert_array_equal(c, start.T + start[0])


def test_a_replicated_addend_counts_once():
    offset = dpt.to_tensor(100.0, "float64")
    step = dpt.data_parallel(lambda x: (x.sum() + offset) + (x * x).sum())
    assert float(step(np.array([1.0, 2.0]))) == 108


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_a_large_bucket(dtype):
    rows = np.random.default_rng(0).integers(0, 4, (5, 300)).astype(dtype)
    np.testing.assert_array_equal(dpt.data_parallel(lambda x: x.T @ x)(rows), rows.T @ rows)


def test_the_mean_is_over_the_whole_batch():
    w = dpt.to_tensor(1.0, stop_gradient=False)

    @dpt.data_parallel
    def gradients(x):
        return dpt.grad((w * x).mean(), w)[0], dpt.grad((w * x).sum(), w)[0]

    assert [float(g) for g in gradients(np.array([1, 2, 3, 4, 10.0]))] == pytest.approx([4, 20])
