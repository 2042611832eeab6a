import itertools

import numpy as np
import pytest

import dpt
from tests.ops.checkers import check_derivatives

X = np.arange(60.0).reshape(3, 4, 5)
ENTRIES = [
    *(1, -3, None, ..., slice(None), slice(1, None), slice(None, None, -2)),
    *([2, 0, 2], np.array([[0], [-1]]), np.array([True, False, True, True])),
]
INDICES = [
    *(index for count in range(4) for index in itertools.product(ENTRIES, repeat=count)),
    *([], X > 20, X[..., 0] > 20, (slice(None), X[0] > 7), np.int32(1), np.array(2), range(2)),
    *((slice(None), [0], ..., [1]), (slice(None), [0], None, [1]), (0, 0, 0, 0), 3, [0, -4]),
]


def with_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(with_tensors, index))
    return dpt.to_tensor(index) if isinstance(index, np.ndarray) else index


def is_valid(index):
    try:
        X[index]
    except IndexError:
        return False
    return True


def test_reading_matches_numpy():
    x = dpt.to_tensor(X)
    for index in filter(is_valid, INDICES):
        for form in (index, with_tensors(index)):
            np.testing.assert_array_equal(x[form].numpy(), X[index], repr(index), strict=True)


def test_what_numpy_refuses_is_refused():
    x = dpt.to_tensor(X)
    for index in itertools.filterfalse(is_valid, INDICES):
        with pytest.raises(IndexError):
            x[index]


def test_writing_matches_numpy():
    for index in filter(is_valid, INDICES):
        shape = X[index].shape
        for value in (-1, -1.0 - np.arange(np.prod(shape)).reshape(shape)):
            x, expected = dpt.to_tensor(X), X.copy()
            x[index] = expected[index] = value
            np.testing.assert_array_equal(x.numpy(), expected, repr(index), strict=True)


def test_every_slice_of_a_known_and_of_an_unknown_size():
    bounds = [None, -6, -2, 0, 1, 3, 6]
    windows = [slice(*parts) for parts in itertools.product(bounds, bounds, [1, 2, -1, -3])]
    arrays = [np.arange(size) for size in (0, 1, 4)]
    for array in arrays:
        x = dpt.to_tensor(array)
        assert [x[w].tolist() for w in windows] == [array[w].tolist() for w in windows]
    dpt.enable_static()
    x = dpt.static.data("x", [-1], "int64")
    slices = [x[window] for window in windows]
    for array in arrays:
        fetched = dpt.static.Executor().run(feed={"x": array}, fetch_list=slices)
        assert [part.tolist() for part in fetched] == [array[w].tolist() for w in windows]


def test_a_written_value_is_broadcast():
    x = dpt.zeros([2, 2])
    x[0] = [[[1, 2]]]
    x[1:] = [3]
    assert x.tolist() == [[1, 2], [3, 3]]
    with pytest.raises(ValueError, match=r"\[3\] cannot be stretched to \[2\]"):
        x[0] = [1, 2, 3]


def test_a_mask_of_the_right_size_and_the_wrong_shape_is_refused():
    x = dpt.zeros([2, 3])
    with pytest.raises(IndexError, match=r"mask of shape \[3, 2\]"):
        x[np.ones((3, 2), bool)] = 1


@pytest.mark.parametrize("index", [1.0, [1.0], "a", slice(0.5, 1)], ids=repr)
def test_an_index_must_be_integers(index):
    with pytest.raises(TypeError, match="integer"):
        dpt.zeros([3])[index]


def overwritten(x, v):
    y = x * x
    y[[0, 2, 0], 1:] = v
    y[y > 3] = 3
    return y


def test_gradients_reach_only_what_survives_a_write():
    random = np.random.default_rng(0)
    arrays = [random.uniform(-2, 2, shape) for shape in [(4, 3), (3, 2)]]
    check_derivatives(overwritten, arrays, [0, 1])


def test_writing_on_three_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    x, v = X[0] / 4, -X[1, :3, :4]
    assert dpt.data_parallel(overwritten)(x, v).tolist() == overwritten(x, v).tolist()
