"""Batch norm's one-pass statistics and its own gradient rules, against the plain formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt.nn import functional as F

NOISE = np.random.default_rng(0).normal(size=(5, 3, 9, 11))
CORNER = np.zeros_like(NOISE)
CORNER[..., 0, 0] = 1
HARD = {
    "far from zero": 1e6 + NOISE,
    "huge": 1e25 * NOISE,
    "a distant first pixel": NOISE + 1e4 * CORNER,
    "distant images": NOISE + 1e5 * np.arange(5).reshape(5, 1, 1, 1),
}
AXES = 0, 2, 3


def normalized(x, weight=None, bias=None):
    mean, variance = dpt.zeros([3], "float64"), dpt.zeros([3], "float64")
    return F.batch_norm(x, mean, variance, weight, bias, True, momentum=0), variance


@pytest.mark.parametrize("case", HARD)
def test_statistics_of_images(case):
    x = HARD[case].astype("float32")
    wide = x.astype("float64")
    truth = (wide - wide.mean(AXES, keepdims=True)) / np.sqrt(wide.var(AXES, keepdims=True) + 1e-5)
    for run in (normalized, dpt.data_parallel(normalized)):
        y, variance = run(x)
        assert_allclose(y.numpy(), truth, 5e-7, 5e-7)
        assert_allclose(variance.numpy(), wide.var(AXES), 1e-8)


def test_equal_pixels_give_the_bias():
    bias = np.float32([0.1, 0.2, 0.3])
    y, variance = normalized(np.full(NOISE.shape, 1.1e20, "float32"), bias=bias)
    assert_array_equal(y.numpy(), np.broadcast_to(bias[:, None, None], NOISE.shape))
    assert not variance.numpy().any()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_first_and_second_gradients(dtype, tolerance):
    def plain(x, weight):
        centered = x - x.mean(AXES, keepdim=True)
        deviation = ((centered * centered).mean(AXES, keepdim=True) + 1e-5).sqrt()
        return centered / deviation * weight.reshape([3, 1, 1])

    def gradients(norm, dtype):
        inputs = [dpt.to_tensor(x, dtype, stop_gradient=False) for x in (NOISE + 2, [0.5, 1, 2])]
        first = dpt.grad((norm(*inputs) + 1).sin().sum(), inputs, create_graph=True)
        return [*first, *dpt.grad(sum(g.square().sum() for g in first), inputs)]

    found = gradients(lambda x, weight: normalized(x, weight)[0], dtype)
    for g, truth in zip(found, gradients(plain, "float64"), strict=True):
        assert_allclose(g.numpy(), truth.numpy(), 0, tolerance * np.abs(truth.numpy()).max())


def plain_groups(x, groups):
    rows = x.reshape([len(x), groups, -1])
    centered = rows - rows.mean(2, keepdim=True)
    return (centered / (centered.square().mean(2, keepdim=True) + 1e-5).sqrt()).reshape(x.shape)


@pytest.mark.parametrize("case", HARD)
def test_statistics_of_groups(case):
    x = dpt.to_tensor(HARD[case][:4].reshape(2, 6, 9, 11), "float32")
    assert_allclose(F.group_norm(x, 2).numpy(), plain_groups(x.astype("float64"), 2), 5e-7, 5e-7)


@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_gradients_of_groups(groups, data_format):
    def own(x, weight):
        if data_format == "NCHW":
            return F.group_norm(x, groups, weight=weight)
        y = F.group_norm(x.transpose([0, 2, 3, 1]), groups, weight=weight, data_format="NHWC")
        return y.transpose([0, 3, 1, 2])

    def gradients(norm, *inputs):
        for x in inputs:
            x.stop_gradient = False
        first = dpt.grad((norm(*inputs) + 1).sin().sum(), inputs, create_graph=True)
        return [*first, *dpt.grad(sum(g.square().sum() for g in first), inputs)]

    given = NOISE[:4].reshape(2, 6, 9, 11) + 2, np.linspace(0.5, 2, 6)
    expected = gradients(
        lambda x, w: plain_groups(x, groups) * w.reshape([6, 1, 1]), *map(dpt.to_tensor, given)
    )
    found = gradients(own, *(dpt.to_tensor(x, "float32") for x in given))
    for g, truth in zip(found, expected, strict=True):
        assert_allclose(g.numpy(), truth.numpy(), 0, 2e-5 * np.abs(truth.numpy()).max())
