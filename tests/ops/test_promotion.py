import numpy as np
import pytest

import dpt

DOUBLES = np.ones(2)


def ones(dtype):
    return dpt.ones([2], dtype)


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda: ones("float32") + ones("float64"), "float64"),
        (lambda: ones("float16") + ones("int64"), "float16"),
        (lambda: ones("int32") + ones("int64"), "int64"),
        (lambda: ones("uint8") + ones("int8"), "int16"),
        (lambda: ones("bool") + ones("bool"), "int64"),
        (lambda: ones("bool") * ones("bool"), "bool"),
        (lambda: ones("float16") * 0.5, "float16"),
        (lambda: np.float64(0.5) * ones("float32"), "float32"),
        (lambda: ones("int32") + 1, "int32"),
        (lambda: ones("int32") * 0.5, "float32"),
        (lambda: ones("uint8") / 255, "float32"),
        (lambda: ones("int64").exp(), "float32"),
        (lambda: ones("int32").sum(), "int64"),
        (lambda: ones("int32").cumsum(), "int32"),
        (lambda: ones("bool").cumsum(), "int64"),
        (lambda: ones("bool").mean(), "float32"),
        (lambda: ones("float32").sum(dtype="float64"), "float64"),
        (lambda: ones("int64").scale(2), "int64"),
        (lambda: ones("int64").scale(0.5), "float32"),
        (lambda: dpt.where(ones("bool"), 1.0, 0.0), "float32"),
        (lambda: dpt.where(ones("bool"), 1, 0), "int64"),
        (lambda: dpt.concat([ones("int64"), ones("float32")]), "float32"),
        (lambda: DOUBLES + ones("float32"), "float32"),
        (lambda: DOUBLES @ ones("float32"), "float32"),
        (lambda: np.ones(2) < ones("float32"), "bool"),
        (lambda: dpt.exp(DOUBLES), "float64"),
        (lambda: dpt.exp(DOUBLES) * ones("float32"), "float32"),
        (lambda: dpt.cast(DOUBLES, "float64") * ones("float32"), "float64"),
    ],
)
def test_result_type(compute, dtype):
    result = compute()
    assert isinstance(result, dpt.Tensor)
    assert result.dtype == result.numpy().dtype == dtype


def test_masks_and_indices_do_not_make_numpys_float64_win():
    weight, mask = ones("float32"), ones("bool")

    def body(x):
        return [y * weight for y in (x[[1, 0]], x * mask, dpt.where(mask, x, 0))]

    for function in (body, dpt.data_parallel(body)):
        assert [result.dtype for result in function(DOUBLES)] == ["float32"] * 3


def test_a_float_argument_acts_as_a_number_in_a_step():
    def body(x, rate):
        return x * (rate * 2), dpt.where(x > 0, rate, 0)

    for function in (body, dpt.data_parallel(body)):
        assert [result.dtype for result in function(ones("float16"), 0.5)] == ["float16", "float32"]


def test_the_default_dtype_decides_where_nothing_else_does():
    dpt.set_default_dtype("float64")
    made = [dpt.to_tensor(0.1), dpt.zeros([1]), dpt.randn([1]), ones("int64") / 2]
    assert {x.dtype.name for x in made} == {dpt.get_default_dtype()} == {"float64"}
    with pytest.raises(TypeError, match="int32"):
        dpt.set_default_dtype("int32")


def test_bit_operators_take_no_floats():
    with pytest.raises(TypeError, match="booleans or integers"):
        ones("float32") & ones("int64")
