import copy
import pickle
import threading

import numpy as np
import pytest

import dpt


def test_elements_are_never_shared_with_the_users_arrays():
    source = np.zeros(2)
    x = dpt.to_tensor(source)
    results = [x, dpt.reshape(source, [2]), dpt.detach(source)]
    for array in (source, x.numpy(), np.asarray(x)):
        array += 1
    assert [result.tolist() for result in results] == [[0, 0]] * 3


def test_conversions_to_python():
    x = dpt.to_tensor([2.5])
    assert (float(x), int(x), bool(x), f"{x:.2f}", len(x)) == (2.5, 2, True, "2.50", 1)
    assert "abc"[dpt.to_tensor(1)] == "b"
    assert [row.tolist() for row in dpt.eye(2)] == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"shape \[2\] is not one number"):
        bool(dpt.ones([2]))
    with pytest.raises(TypeError, match="integer tensor"):
        range(x[0])
    with pytest.raises(TypeError, match="no known length"):
        len(x[0])


def test_repr():
    assert repr(dpt.to_tensor([[1, 2], [3, 4]])) == (
        "Tensor(shape=[2, 2], dtype=int64, stop_gradient=True,\n       [[1, 2],\n        [3, 4]])"
    )


def test_a_tensor_differs_from_what_is_not_numeric():
    x = dpt.ones([2])
    assert x not in [None, "x", object(), ...]
    with pytest.raises(TypeError):
        dpt.equal(x, None)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_an_independent_leaf(duplicate):
    x = dpt.to_tensor([1.0], stop_gradient=False)
    y = duplicate(x * 2)
    (y * 3).backward()
    assert (y.tolist(), y.is_leaf, y.grad.tolist(), x.grad) == ([2], True, [3], None)


def test_no_grad_belongs_to_its_thread():
    x, results = dpt.to_tensor(1.0, stop_gradient=False), []
    with dpt.no_grad():
        thread = threading.Thread(target=lambda: results.append(x * 2))
        thread.start()
        thread.join()
    assert not results[0].stop_gradient


def test_a_tensor_kept_from_inside_a_step_says_so():
    kept = []
    dpt.data_parallel(lambda x: kept.append(x * 2))(np.ones(2))
    with pytest.raises(RuntimeError, match="Return it from the step"):
        kept[0] + 1


def test_public_names_are_listed_and_importable():
    assert all(hasattr(dpt, name) for name in dpt.__all__)
    callables = {name for name, item in vars(dpt).items() if callable(item) and name[0] != "_"}
    assert callables - {"tensor", "device"} <= set(dpt.__all__)  # modules that explain a call


def test_dlpack_copies_in_both_directions():
    array = np.arange(6, dtype="int16").reshape(2, 3).T
    tensor = dpt.from_dlpack(array)
    back = np.from_dlpack(tensor)
    array[...] = 0
    assert (back.dtype, back.tolist()) == ("int16", [[0, 3], [1, 4], [2, 5]])
    assert not np.shares_memory(back, tensor._read())
    with pytest.raises(TypeError, match="takes an array, not list"):
        dpt.from_dlpack([1])
