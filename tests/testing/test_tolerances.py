import numpy as np
import pytest

from dpt.testing.report import Row, judge
from dpt.testing.tolerances import measure


def verdict(difference, in_float64=None):
    return judge([Row(1, "step", [difference], in_float64 and [in_float64])], 3, None)


def passes(difference):
    """Even if the same difference remains in float64."""
    return verdict(difference, difference).passed


def difference(kind, eager, parallel):
    return measure(kind, "x", np.array(eager), np.array(parallel), largest_gradient=1)


@pytest.mark.parametrize(
    ("kind", "eager", "near", "far"),
    [
        ("fetch", 2.3, 2.30004, 2.30006),
        ("fetch", 1000.0, 1000.005, 1000.02),
        ("fetch", [1, np.inf], [1, np.inf], [1, np.nan]),
        ("fetch", [1.0, 1.0], [1, 1], [[1, 1]]),
        ("fetch", 7, 7, 9),
        ("state", 7, 7, 8),
        ("hyperparameter", 1e-8, np.float32(1e-8), 1.001e-8),
        ("gradient", [1e-8, 0], [0, 1e-8], [1e-3, 0]),
        ("gradient", [0.6, 0.8], [0.60005, 0.8], [0.601, 0.8]),
    ],
)
def test_limits(kind, eager, near, far):
    assert passes(difference(kind, eager, near))
    assert not passes(difference(kind, eager, far))


@pytest.mark.parametrize(
    ("kind", "eager", "tipped"), [("gradient", 1.0, 1.05), ("fetch", 40, 41), ("fetch", 0.5, 0.55)]
)
def test_what_rounding_may_have_tipped_is_settled_in_float64(kind, eager, tipped):
    doubt, none = difference(kind, eager, tipped), difference(kind, eager, eager)
    assert verdict(doubt)[::2] == (False, 1)
    assert verdict(doubt, none)[::2] == (True, 0)
    assert verdict(doubt, doubt)[::2] == (False, 0)


@pytest.mark.parametrize(
    "values", [("gradient", 1.0, 1.5), ("fetch", 1.0, np.nan), ("hyperparameter", 1.0, 1.01)]
)
def test_float64_excuses_no_large_difference(values):
    assert verdict(difference(*values), difference(values[0], 1.0, 1.0))[::2] == (False, 0)


def test_without_float64_a_gradient_may_be_off_by_half_a_percent():
    assert verdict(difference("gradient", 1.0, 1.004))[::2] == (True, 1)
    assert verdict(difference("gradient", 1.0, 1.006))[::2] == (False, 1)
