"""The driver's tiling, on shapes around the size of a tile."""

import numpy as np
import pytest

import dpt

SHAPES = [(3, 1, 1), (2, 700, 3), (2, 3, 1024), (2, 3, 2051), (3, 33, 40), (0, 2, 2)]
SHAPES += [(515, 2, 3), (3, 1031, 2), (1, 1, 530_001), (300, 2, 1025)]  # whose sums are halved


def views_and_reductions(x, fold):
    column, row = x[:, :, :1], x[:, :1]
    return [
        x * column + row,
        x.transpose([2, 0, 1]) * 2,
        x[::-1, ::2, ::-3] + 1,
        *(fold(x + row, axis) for axis in (0, 1, 2, (0, 2), None)),
    ]


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_strides_and_sums(dtype):
    for shape in SHAPES:
        step = dpt.data_parallel(lambda x: views_and_reductions(x, dpt.sum))
        x = np.random.default_rng(0).integers(-5, 5, shape).astype(dtype)
        for found, expected in zip(step(x), views_and_reductions(x, np.sum), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("position", [0, 17, 99])
def test_a_maximum_keeps_nan(position):
    x = np.random.default_rng(0).normal(size=(3, 100)).astype("float32")
    x[1, position] = np.nan
    by_row, by_column = dpt.data_parallel(lambda x: (x.max(1), x.min(0)))(x)
    np.testing.assert_array_equal(by_row, x.max(1))
    np.testing.assert_array_equal(by_column, x.min(0))
