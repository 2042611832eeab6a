"""Calls that people bring from NumPy and PyTorch work, or name the remedy."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt

X = np.float32([[[0, 2, 7]], [[-1, 5, 3]]])
ALONG_AN_AXIS = "sum mean var std any all max amax min amin argmax argmin prod median nanmean ptp"


@pytest.mark.parametrize("name", ALONG_AN_AXIS.split())
def test_numpy_reduces_a_tensor_as_it_does_an_array(name):
    reduce, x = getattr(np, name), dpt.to_tensor(X)
    for options in [{}, {"axis": 0}, {"axis": -1, "keepdims": True}]:
        assert_array_equal(reduce(x, **options), reduce(X, **options), strict=True)
    assert_array_equal(reduce(a=x), reduce(X), strict=True)


def test_numpys_other_functions_give_arrays():
    for function in [
        *(np.squeeze, np.sort, np.argsort, np.cumsum, np.round, np.transpose, np.flip),
        lambda x: np.stack(collections.deque([x, x])),
        lambda x: np.transpose(x, (2, 0, 1)),
        lambda x: np.moveaxis(x, 0, 2),
        lambda x: np.rollaxis(x, 2),
        lambda x: np.where(X > 0, x, 0),
    ]:
        result = function(dpt.to_tensor(X))
        assert type(result) is np.ndarray
        assert_array_equal(result, function(X), strict=True)


def test_in_a_step_numpy_sees_a_shape_but_no_elements():
    assert dpt.data_parallel(lambda x: x.sum() * np.ndim(x) * np.shape(x)[0])(X) == 96
    with pytest.raises(RuntimeError, match="trace=False"):
        dpt.data_parallel(lambda x: np.mean(x))(X)


@pytest.mark.parametrize(
    "call",
    [
        *(lambda make=make: make(4, 3) for make in (dpt.zeros, dpt.ones, dpt.rand, dpt.randn)),
        lambda: dpt.zeros(np.int64(4), np.int64(3)),
        lambda: dpt.ones(2, 3, 4, dtype="int32"),
        lambda: dpt.full(4, 3, 0.5),
        lambda: dpt.uniform(0.0, 1.0),
        lambda: dpt.normal(0, 1, 4, 3),
        lambda: dpt.randint(0, 9, 4, 3),
        lambda: dpt.to_tensor(X).reshape(-1, 2),
        lambda: dpt.to_tensor(X).expand(2, 4, 3),
        lambda: dpt.to_tensor(X).transpose(0, 1),
        lambda: dpt.to_tensor(X).tile(2, 2),
    ],
)
def test_separate_sizes_are_told_to_be_a_list(call):
    with pytest.raises(TypeError, match=r"as one list, not as separate numbers. Write \w+=\["):
        call()


def test_one_size_needs_no_list():
    assert dpt.full(2, 3, "int32").tolist() == [3, 3]
    with pytest.raises(TypeError, match=r"Write randint\(0, 9, \[4\]\)"):
        dpt.randint(9, (4,))


def test_gradients_are_switched_for_a_block_for_a_function_or_for_good():
    x = dpt.to_tensor(1.0, stop_gradient=False)

    def is_tracked():
        assert dpt.is_grad_enabled() != (x * 2).stop_gradient
        return dpt.is_grad_enabled()

    untracked = dpt.set_grad_enabled(False)(is_tracked)
    assert [is_tracked(), untracked(), is_tracked()] == [True, False, True]
    with dpt.set_grad_enabled(False):
        assert [dpt.enable_grad()(is_tracked)(), is_tracked()] == [True, False]
    with dpt.enable_grad():
        dpt.set_grad_enabled(False)
        assert not is_tracked()
    assert is_tracked()


def test_a_switch_can_be_used_again():
    off = dpt.set_grad_enabled(False)
    for _ in range(2):
        with off:
            assert not dpt.is_grad_enabled()
        assert [off(dpt.is_grad_enabled)(), dpt.is_grad_enabled()] == [False, True]


def test_only_a_tensor_is_one():
    assert list(map(dpt.is_tensor, [dpt.nn.Linear(1, 1).bias, X])) == [True, False]
