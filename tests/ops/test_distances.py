import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.nn import functional as F

X, Y = np.array([[3.0, -4.0], [0.0, 0.0]]), np.array([[3.5, 1.0], [1.0, -3.0]])
CASES = {
    "norm": (lambda x, y: x.norm(), 5),
    "norm_1": (lambda x, y: dpt.norm(y, 1, 1, True), [[4.5], [4]]),
    "norm_inf": (lambda x, y: dpt.linalg.norm(x, np.inf, 0), [3, 4]),
    "cosine": (F.cosine_similarity, [6.5 / 5 / np.hypot(3.5, 1), 0]),
    "lerp": (lambda x, y: dpt.lerp(x, y, 0.25), 0.75 * X + 0.25 * Y),
    "lerp_": (lambda x, y: x.clone().lerp_(y, 0.25), 0.75 * X + 0.25 * Y),
    "huber": (dpt.nn.SmoothL1Loss("none", 2.0), [[0.125, 8], [0.5, 4]]),
    "numel": (lambda x, y: x.numel(), 4),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_values(case, decorate):
    function, expected = CASES[case]
    assert_allclose(decorate(function)(dpt.to_tensor(X), dpt.to_tensor(Y)), expected)


def test_a_norm_of_zero_has_a_finite_gradient():
    x = dpt.to_tensor(X, stop_gradient=False)
    x.norm(axis=1).sum().backward()
    assert_allclose(x.grad, [[0.6, -0.8], [0, 0]])


def test_an_unknown_norm_is_refused():
    with pytest.raises(ValueError, match="positive or 'fro', but is 'nuc'"):
        dpt.norm(X, "nuc")
