import numpy as np
import pytest

from dpt.testing.report import Row, judge
from dpt.testing.tolerances import measure


def passes(*differences, steps=10):
    rows = [Row(n + 1, "step", list(differences[n : n + 1])) for n in range(steps)]
    return judge(rows, 3, None)[0]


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
        ("gradient", [0.6, 0.8], [0.601, 0.8], [0.3, 0.4]),
    ],
)
def test_limits(kind, eager, near, far):
    assert passes(*[difference(kind, eager, near)] * 10)
    assert not passes(difference(kind, eager, far))


@pytest.mark.parametrize("values", [("gradient", 1.0, 1.05), ("fetch", 40, 41)])
def test_a_tie_is_excused_only_if_it_is_rare(values):
    tie = difference(*values)
    assert passes(tie)
    assert not passes(tie, tie)
    assert not passes(tie, steps=2)
