import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import initializer as init


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "bound"),
    [
        (None, 0, 0.05, 0.05 * 3**0.5),
        (init.XavierNormal(), 0, 0.05, None),
        (init.XavierUniform(fan_in=1, fan_out=1), 0, 1, 3**0.5),
        (init.KaimingNormal(), 0, 0.1, None),
        (init.KaimingUniform(), 0, 0.1, 0.1 * 3**0.5),
        (init.KaimingNormal(100, 1, "leaky_relu"), 0, 0.1, None),
        (init.Normal(3, 2), 3, 2, None),
        (init.TruncatedNormal(1, 2), 1, 2 * 0.8796, 4),
        (init.Uniform(2, 4), 3, 3**-0.5, 1),
    ],
)
def test_distributions(initializer, mean, std, bound):
    values = nn.Linear(200, 600, initializer).weight.numpy()
    assert values.mean() == pytest.approx(mean, abs=0.01 * std)
    assert values.std() == pytest.approx(std, rel=0.01)
    reach = np.abs(values - mean).max()
    assert reach > 3.5 * std if bound is None else reach == pytest.approx(bound, rel=1e-3)


def test_eager_and_static_code_draw_the_same_weights():
    first, second = (nn.Linear(3, 3).weight.tolist() for _ in range(2))
    dpt.seed(0)
    dpt.enable_static()
    layer = nn.Linear(3, 3)
    dpt.static.Executor().run(dpt.static.default_startup_program())
    assert layer.weight.tolist() == first != second


def test_an_initializer_refills_a_parameter_of_the_default_dtype():
    dpt.set_default_dtype("float64")
    layer = nn.Linear(1, 2)
    init.Constant(0.1)(layer.weight)
    assert layer.weight.tolist() == [[0.1, 0.1]] and layer.bias.tolist() == [0, 0]


def test_assign_refuses_transposed_values():
    with pytest.raises(ValueError, match=r"\[3, 2\] for a parameter of \[2, 3\]"):
        nn.Linear(2, 3, init.Assign(np.ones((3, 2))))


def test_gains_match_paddle():
    cases = [("tanh",), ("leaky_relu",), ("leaky_relu", 1.0), ("conv2d",)]
    gains = [init.calculate_gain(*case) for case in cases]
    assert gains == pytest.approx([1.6666666666666667, 1.4141428569978354, 1, 1])
