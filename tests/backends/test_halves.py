"""Loops and kernels on 16-bit floats give what NumPy and ml_dtypes do."""

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F

HALVES = [np.dtype("float16"), np.dtype(dpt.bfloat16)]


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    found, expected = found.astype("float32"), expected.astype("float32")
    np.testing.assert_array_equal(found, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_every_number_is_widened_and_every_tie_is_rounded(half):
    every = np.arange(2**16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        edges = np.float32([65519.996, 65520, 1e38, 3.4e38, 1e-45, -1e-45])
        singles = np.concatenate([wide, ties, *near, edges])
        expected = singles.astype(half)
    assert_same(dpt.jit.compile(lambda x: x.astype("float32"))(dpt.to_tensor(every)).numpy(), wide)
    assert_same(dpt.jit.compile(lambda x: x.astype(half))(singles).numpy(), expected)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_each_op_of_a_loop_rounds(half):
    x, y = np.random.default_rng(0).normal(size=(2, 9, 50)).astype(half)
    step = dpt.data_parallel(lambda x, y: (z := (x * y + x) / y, z.max(1)))
    expected = (x * y + x) / y
    for found, wanted in zip(
        step(*map(dpt.to_tensor, (x, y))), [expected, expected.max(1)], strict=True
    ):
        assert_same(found.numpy(), wanted)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_kernels_take_rounded_operands(half):
    """Sums of these products are exact in single precision, in any order."""
    random = np.random.default_rng(0)
    shapes = (3, 16, 8, 8), (16, 16, 3, 3), (256, 20)
    images, filters, weight = (random.integers(-3, 4, x).astype("float32") for x in shapes)

    def network(images):
        with dpt.amp.auto_cast(dtype=half):
            features = F.max_pool2d(F.conv2d(images * 1.0001, filters, padding=1), 2)
            return features.flatten(1) @ weight

    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    maps = np.einsum("ncyxij,ocij->noyx", windows, filters).astype(half).astype("float32")
    pooled = maps.reshape(3, 16, 4, 2, 4, 2).max((3, 5)).reshape(3, -1)
    assert_same(dpt.data_parallel(network)(images).numpy(), (pooled @ weight).astype(half))
