"""The kernel for large copies that change which axis is dense."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.loops.transposing import transposing_call


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((3, 37, 70, 71), lambda x: x.transpose(0, 2, 3, 1)),
        ((2100, 260), lambda x: x.T),
        ((2, 45, 45, 2, 300), lambda x: x.transpose(0, 4, 3, 1, 2)),
        ((3, 50, 2, 51, 2, 19), lambda x: x.transpose(0, 1, 3, 5, 2, 4)),
        ((1100, 1100), lambda x: x[::-1, 1::2].T),
    ],
)
def test_it_copies_what_numpy_does(shape, view, dtype):
    source = view(np.random.default_rng(0).integers(0, 256, shape, "uint8").astype(dtype))
    padded = np.zeros(source.size + 2, dtype)
    make(transposing_call(source, target := padded[1:-1].reshape(source.shape)))
    assert_array_equal(target, source)
    assert padded[0] == padded[-1] == 0


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((9, 32, 32, 16, 2, 2), (0, 1, 4, 2, 5, 3)), ((3, 4112, 48), (0, 2, 1)), ((2**17, 5), (1, 0))],
)
def test_it_takes_short_steps_between_wide_elements(shape, order, dtype):
    source = np.arange(np.prod(shape), dtype=dtype).reshape(shape).transpose(order)
    make(transposing_call(source, target := np.zeros(source.shape, dtype)))
    assert_array_equal(target, source)


def test_it_leaves_dense_runs_and_broadcasts_to_the_driver():
    x = np.zeros((64, 128, 128), "float32")
    for source in (x, x.transpose(1, 0, 2), np.broadcast_to(x[0].T, x.shape)):
        assert transposing_call(source, np.empty(source.shape, "float32")) is None
