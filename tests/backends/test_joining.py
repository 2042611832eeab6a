"""The kernel for a large `concat` whose rows are short."""

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

from dpt.backends.cpu.kernels import NativeCall, make
from dpt.backends.cpu.loops.joining import concat_call


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    ("parts_of", "axis", "is_native"),
    [
        (lambda x: [x[..., :n] for n in (1, 2, 0, 3, 4, 8, 13)], 2, True),
        (lambda x: [x[..., 3:0:-1], x, x[..., -2:-5:-1]], 2, True),
        (lambda x: [x[:, 2:0:-1], x[::-1]], 1, True),
        (lambda x: [np.broadcast_to(x[0, 0, 5], (*x.shape[:2], 2)), x], 2, True),
        (lambda x: [x[::-1], x], 2, False),
        (lambda x: [x[:, ::-1, ::-1], x[..., ::-1]], 1, False),
        (lambda x: [x, x.astype("int16")], 2, False),
        (lambda x: [x, x], 0, False),
    ],
)
def test_it_joins_what_numpy_does(parts_of, axis, is_native, dtype):
    parts = parts_of(np.arange(1601 * 11 * 17, dtype=dtype).reshape(1601, 11, 17))
    expected = np.concatenate(parts, axis)
    padded = np.zeros(expected.size + 2, dtype)
    call = concat_call(*parts, whole := padded[1:-1].reshape(expected.shape), axis=axis)
    assert isinstance(call, NativeCall) == is_native
    with threadpoolctl.threadpool_limits(2):
        make(call)
    assert_array_equal(whole, expected)
    assert padded[0] == padded[-1] == 0


def test_parts_that_do_not_fit_are_refused():
    x = np.zeros((2**16, 4), "float32")
    for parts in ([x, x[1:]], [x, x, x]):
        with pytest.raises(ValueError, match="shape"):
            make(concat_call(*parts, np.empty((2**16, 8), "float32"), axis=1))
