"""Zeros, ties, NaN and the ends of types' ranges."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt.testing import check_grad

NAN, INF = np.nan, np.inf


def gradient(function, x):
    x = dpt.to_tensor(x, stop_gradient=False)
    return dpt.grad(function(x), x)[0].numpy()


@pytest.mark.parametrize("function", [dpt.prod, dpt.cumprod])
def test_products_with_zeros_have_right_first_and_second_derivatives(function):
    x = np.array([[2.0, 0, 3, 5], [0, 2, 0, 3], [0, 0, 0, 2]])

    def both(x):
        x.stop_gradient = False
        y = function(x, 1)
        return y, dpt.grad(y, x, create_graph=True)[0]

    check_grad(both, [x], dtypes=["float64"], modes=["eager"])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (dpt.prod, [1e-30, 1e-30], [1e-30, 1e-30]),
        (dpt.median, [1.0, 2, 2, 2, 5], [0, 1 / 3, 1 / 3, 1 / 3, 0]),
        (dpt.median, [3.0, 1, 1, 7], [0.5, 0.25, 0.25, 0]),
        (dpt.nanmedian, [NAN, 1, 4, 2], [0, 0, 0, 1]),
        (dpt.amax, [3.0, 1, 3], [0.5, 0, 0.5]),
        (dpt.nanmean, [NAN, 1, 2], [0, 0.5, 0.5]),
        (dpt.nan_to_num, [NAN, INF, 2], [0, 0, 1]),
        (lambda x: dpt.hypot(x, x) + dpt.atan2(x, x) + dpt.dist(x, 0), [0.0], [0]),
        (lambda x: dpt.logaddexp(x, 1), [1.0, -INF], [0.5, 0]),
    ],
)
def test_gradient_at_an_edge(function, x, expected):
    assert_allclose(gradient(function, x), expected, 1e-6)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_point_is_at_distance_zero_from_itself(rows):
    x = np.random.default_rng(0).normal(100, 1, (rows, 16)).astype("float32")
    truth = np.linalg.norm(x[:, None].astype("float64") - x, axis=-1)
    assert_allclose(dpt.cdist(x, x), truth, 1e-6)
    assert not gradient(lambda x: dpt.cdist(x, x).trace(), x).any()


def test_special_values_are_numpys():
    x = np.array([[1, NAN, -INF, 4], [INF, 2, INF, 0], [NAN] * 4])
    line = np.array([-INF, 1, 1, INF, NAN])
    assert_array_equal(dpt.median(x, 1), [NAN, INF, NAN])
    assert_array_equal(dpt.nanmedian(x, 1), [1, INF, NAN])
    assert_array_equal(dpt.nan_to_num(x, 7, 8), np.nan_to_num(x, nan=7, posinf=8))
    assert_array_equal(dpt.fmax(x, x[::-1]), np.fmax(x, x[::-1]))
    for side in ("left", "right"):
        found = dpt.searchsorted(line, x, right=side == "right")
        assert_array_equal(found, np.searchsorted(line, x, side))
    assert dpt.prod(np.ones((2, 0)), 1).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64"])
def test_bits_at_the_ends_of_a_type(dtype):
    limits = dpt.iinfo(dtype)
    a = np.array([limits.min, limits.max, 0, 5], dtype)
    x, b = dpt.to_tensor(a), a[:, None]
    for found, truth in [(x & b, a & b), (x | b, a | b), (x ^ b, a ^ b), (~x, ~a), (6 & x, 6 & a)]:
        assert_array_equal(found.numpy(), truth, strict=True)


def test_limits_and_increment():
    assert dpt.finfo("bfloat16").eps == 2**-7
    assert dpt.finfo(dpt.float32).min == np.finfo("float32").min
    counter = dpt.to_tensor([3])
    assert dpt.increment(counter) is counter
    assert (counter.tolist(), counter.dtype) == ([4], "int64")


def test_numpy_does_not_call_methods_of_the_same_name():
    x = np.array([[0, 2], [3, 4]])
    for function in (np.nonzero, np.argwhere, np.cumprod, np.trace, np.unique, np.median):
        assert_array_equal(function(dpt.to_tensor(x)), function(x), strict=True)
