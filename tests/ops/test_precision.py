"""Accuracy at the ends of each float type's range."""

import numpy as np
import pytest

import dpt
from dpt.ir.op import REGISTRY
from dpt.nn import functional as F
from dpt.tensor.dispatch import apply

SPECIAL = np.array([0, -0.0, 1, -1, 0.5, np.inf, -np.inf, np.nan], "float32")
SMALLEST_NORMAL = np.finfo("float32").tiny  # compiled steps may flush anything smaller to zero


@pytest.mark.parametrize(
    ("ours", "exact"),
    [(dpt.exp, np.exp), (dpt.tanh, np.tanh), (F.sigmoid, lambda x: 1 / (1 + np.exp(-x)))],
    ids=["exp", "tanh", "sigmoid"],
)
def test_compiled_functions_over_all_of_float32(ours, exact):
    every_exponent = np.arange(0, 2**32, 4099).astype("uint32").view("float32")
    x = np.concatenate([every_exponent, np.linspace(-105, 90, 100_000, dtype="float32"), SPECIAL])
    with np.errstate(all="ignore"):
        expected = exact(x.astype("float64")).astype("float32")
    actual = dpt.data_parallel(lambda x: ours(x))(x).numpy()
    np.testing.assert_allclose(actual, expected, 3 * 2.0**-23, SMALLEST_NORMAL, strict=True)


def test_c_expressions_treat_zero_infinity_and_nan_as_numpy_does():
    ops = [
        op
        for op in REGISTRY.values()
        if op.expression and all(draw.kind is float for draw in op.samples[0].inputs)
    ]

    def body(*xs):
        return [apply(op, *xs[: len(op.samples[0].inputs)], **op.samples[0].attrs) for op in ops]

    grids = [dpt.to_tensor(grid) for grid in np.meshgrid(SPECIAL, SPECIAL)]
    for op, ours, numpys in zip(ops, dpt.data_parallel(body)(*grids), body(*grids), strict=True):
        np.testing.assert_allclose(ours.numpy(), numpys.numpy(), 3 * 2.0**-23, err_msg=op.name)


def test_compiled_extremes_let_nan_through():
    x = np.ones((2, 70), "float32")
    x[1, 40] = np.nan
    for result in dpt.data_parallel(lambda x: (x.max(1), x.min(1)))(x):
        np.testing.assert_array_equal(result.numpy(), [1, np.nan])


def test_half_precision_does_not_overflow_on_the_way():
    count = 2**17
    x = dpt.ones([count], "float16")
    for result, expected in [
        (x.mean(), 1),
        (F.softmax(x)[0], 1 / count),
        (F.log_softmax(x)[0], -np.log(count)),
        (dpt.logsumexp(x - 1), np.log(count)),
        (F.cross_entropy(x[None], [0]), np.log(count)),
        (dpt.std(np.float16([-1000, 1000]), unbiased=False), 1000),
        (F.mse_loss(x[:4] * dpt.to_tensor([300, 0, 0, 0]), x[:4] * 0), 22500),
        (F.hardswish(x[0] * 60000), 60000),
    ]:
        assert (result.dtype, result.item()) == ("float16", np.float16(expected))


def test_cross_entropy_of_huge_and_masked_scores():
    x = dpt.to_tensor([[1e4, 0, -np.inf], [0, 1e4, -np.inf]], stop_gradient=False)
    for label, soft in [([0, 0], False), ([[1.0, 0, 0]] * 2, True)]:
        loss = F.cross_entropy(x, label, soft_label=soft)
        assert loss.item() == 5e3
        assert dpt.grad(loss, x)[0].tolist() == [[0, 0, 0], [-0.5, 0.5, 0]]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_compiled_integers_wrap_as_numpys_do(dtype):
    limits = np.iinfo(dtype)
    x, y = np.meshgrid(*[np.array([limits.min, 0, 1, 7, limits.max], dtype)] * 2)

    def body(x, y):
        wrapped = [x + y, x - y, x * y, -x, abs(x), x + y < x, x.max(0), x.min(1)]
        return [*wrapped, x.astype("int8"), x.astype("bool"), x.astype("float32")]

    for actual, expected in zip(dpt.data_parallel(body)(x, y), body(x, y), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


def test_a_number_is_not_rounded_to_half_precision_first():
    def body(x, factor):
        return x / 2**17, 2**-30 * x, (x / 2**15) * factor, 70_000 - x

    for function in (body, dpt.data_parallel(body)):
        results = function(dpt.to_tensor(2**13, "float16"), 2.0**17)
        assert [result.item() for result in results] == [2**-4, 2**-17, 2**15, np.float16(61_808)]
        assert {result.dtype.name for result in results} == {"float16"}


def test_wide_ranges_in_half_precision():
    x = dpt.to_tensor([300, -300], "float16", stop_gradient=False)
    assert dpt.grad(F.gelu(x, approximate=True), x)[0].tolist() == [1, 0]
    assert dpt.uniform([100], "float16", -60_000, 60_000).isfinite().all()
