import numpy as np
import pytest

import dpt


@pytest.mark.parametrize(
    ("make", "values", "dtype"),
    [
        (lambda: dpt.to_tensor(0.1), 0.1, "float32"),
        (lambda: dpt.to_tensor(0.1, "float64"), 0.1, "float64"),
        (lambda: dpt.to_tensor([1, 2]), [1, 2], "int64"),
        (lambda: dpt.to_tensor([True]), [True], "bool"),
        (lambda: dpt.to_tensor(np.array([0.1], ">f8")), [0.1], "float64"),
        (lambda: dpt.to_tensor(dpt.ones([1], "float16")), [1], "float16"),
        (lambda: dpt.to_tensor([dpt.ones([]), dpt.zeros([])]), [1, 0], "float32"),
        (lambda: dpt.zeros([2, 0]), [[], []], "float32"),
        (lambda: dpt.ones([], "bool"), True, "bool"),
        (lambda: dpt.ones(dpt.to_tensor([1, 2])), [[1, 1]], "float32"),
        (lambda: dpt.full([2], 3), [3, 3], "float32"),
        (lambda: dpt.full([1], 2**60 + 1, "int64"), [2**60 + 1], "int64"),
        (lambda: dpt.full([2], dpt.to_tensor([3])), [3, 3], "float32"),
        (lambda: dpt.zeros_like(dpt.arange(2)), [0, 0], "int64"),
        (lambda: dpt.ones_like(dpt.arange(2), "float16"), [1, 1], "float16"),
        (lambda: dpt.arange(3), [0, 1, 2], "int64"),
        (lambda: dpt.arange(dpt.to_tensor(3)), [0, 1, 2], "int64"),
        (lambda: dpt.arange(5, 0, -2, "int32"), [5, 3, 1], "int32"),
        (lambda: dpt.arange(5, 0), [], "int64"),
        (lambda: dpt.arange(0, 2**60 + 1, 2**60), [0, 2**60], "int64"),
        (lambda: dpt.arange(0, 1, 0.1), np.arange(10) / 10, "float32"),
        (lambda: dpt.linspace(0, 1, 3), [0, 0.5, 1], "float32"),
        (lambda: dpt.eye(2, 3), np.eye(2, 3), "float32"),
    ],
)
def test_values_and_type(make, values, dtype):
    np.testing.assert_array_equal(make().numpy(), np.array(values, dtype), strict=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dpt.to_tensor(["a"]), TypeError, "cannot hold"),
        (lambda: dpt.to_tensor([1j]), TypeError, "complex128"),
        (lambda: dpt.Tensor([1]), TypeError, "to_tensor"),
        (lambda: dpt.zeros([2, -1]), ValueError, "negative size"),
        (lambda: dpt.zeros([2.5]), TypeError, "integer"),
        (lambda: dpt.arange(0, 1, 0), ValueError, "step"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
