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


class Doubled(dpt.nn.initializer.Constant):
    def forward(self, param, block=None):
        super().forward(param)
        param[0] *= 2


class Counting(dpt.nn.initializer.Initializer):
    def __call__(self, param, block=None):
        param.set_value(np.arange(param.size).reshape(param.shape))


@pytest.mark.parametrize("is_static", [False, True])
def test_subclasses_and_orthogonal_weights(is_static):
    if is_static:
        dpt.enable_static()
    own = dpt.nn.Linear(2, 2, Doubled(3), Counting())
    wide, tall = (
        dpt.create_parameter(shape, "float32", attr=dpt.nn.initializer.Orthogonal(2))
        for shape in ([3, 2, 2], [5, 3])
    )
    if is_static:
        dpt.static.Executor().run(dpt.static.default_startup_program())
    assert (own.weight.tolist(), own.bias.tolist()) == ([[6, 6], [3, 3]], [0, 1])
    assert own.weight.is_leaf and own.weight.trainable
    for rows in (wide.numpy().reshape(3, 4), tall.numpy().T):
        np.testing.assert_allclose(rows @ rows.T, 4 * np.eye(3), atol=1e-6)


def test_an_initializer_that_only_returns_values_is_refused():
    class Returning(dpt.nn.initializer.Initializer):
        def forward(self, param):
            return dpt.ones(param.shape)

    with pytest.raises(TypeError, match="must write them"):
        dpt.nn.Linear(2, 2, Returning())


def test_a_global_initializer_yields_only_to_an_attr():
    initializer = dpt.nn.initializer
    initializer.set_global_initializer(initializer.Constant(2), initializer.Constant(3))
    try:
        norm = dpt.nn.BatchNorm1D(1, bias_attr=initializer.Constant(4))
        assert [x.item() for x in dpt.nn.Linear(1, 1).parameters()] == [2, 3]
    finally:
        initializer.set_global_initializer(None)
    assert [x.item() for x in norm.parameters()] == [2, 4, 0, 1]
    assert dpt.nn.Linear(1, 1).bias.item() == 0


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_bilinear_filters_keep_a_ramp_straight(factor):
    filters = dpt.zeros([1, 1, *[2 * factor - factor % 2] * 2])
    dpt.nn.initializer.Bilinear()(filters)
    spaced = np.kron(np.arange(6), np.eye(factor)[0])
    ramp = np.convolve(spaced, filters.numpy()[0, 0].sum(0) / factor)[2 * factor : 5 * factor]
    np.testing.assert_allclose(np.diff(ramp), 1 / factor, 1e-5)
    np.testing.assert_array_equal(filters.numpy()[0, 0], filters.numpy()[0, 0].T)
