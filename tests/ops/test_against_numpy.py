"""The public tensor functions: eagerly, in a sharded step, and with a batch of unknown size."""

import math

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F
from tests.ops.checkers import check_derivatives

# Each case is a function of x[rows, 4], y[rows, 4] > 0 and v[4], and its NumPy counterpart. Where
# the same text runs on arrays, that is the counterpart.
CASES = {
    "add": lambda x, y, v: 1 + x + v,
    "subtract": lambda x, y, v: 1 - x - y[:, :1],
    "multiply": lambda x, y, v: 2 * x[:, None] * y[:, :, None] * v,
    "divide": lambda x, y, v: x / y + 2 / y,
    "floor_divide": lambda x, y, v: x // y + 3 // y,
    "remainder": lambda x, y, v: x % y + 3 % y + x % -1.5,
    "pow": lambda x, y, v: y**x + 2**x + x**0 + x**1 + x**2 + x**3 + x**4 + y**-0.5,
    "abs": lambda x, y, v: abs(-x),
    "compare": lambda x, y, v: ((x < v) & (x >= -1)) | ((x > y) ^ ~(x <= 0)),
    "equal": lambda x, y, v: (x == x[:, :1]) != (y > 1),
    "matmul": lambda x, y, v: x.T @ y,
    "matrix_vector": lambda x, y, v: x @ v,
    "vector_matrix": lambda x, y, v: v @ x.T,
    "vector_vector": lambda x, y, v: v @ v,
    "batched_matmul": lambda x, y, v: x.reshape([-1, 1, 2, 2]) @ y.reshape([-1, 2, 2, 1]),
    "vector_batch": lambda x, y, v: v @ x[:, :, None],
    "sum": lambda x, y, v: x.sum() + y.sum(0) + x.sum(-1)[:, None],
    "count": lambda x, y, v: (x > 0).sum(),
    "mean": lambda x, y, v: x.mean() + y.mean(0) + x.mean((1,))[:, None],
    "max": lambda x, y, v: x.max() + y.max(0) + x.max(1)[:, None],
    "min": lambda x, y, v: x.min() + y.min(0) + x.min(1)[:, None],
    "argmax": lambda x, y, v: x.argmax() + y.argmax(0) + x.argmax(-1)[:, None],
    "argmin": lambda x, y, v: x.argmin() + y.argmin(0) + x.argmin(-1)[:, None],
    "any_all": lambda x, y, v: (x > 1).any(0) ^ (x > -1).all(1)[:, None],
    "cumsum": lambda x, y, v: x.cumsum(0) + y.cumsum(-1),
    "flat_cumsum": lambda x, y, v: x.cumsum(),
    "clip": lambda x, y, v: x.clip(-0.5, 1) + x.clip(None, y) + x.clip(0, None),
    "reshape": lambda x, y, v: x.reshape([-1, 2]),
    "flatten": lambda x, y, v: x.flatten(),
    "transpose": lambda x, y, v: x.reshape([-1, 2, 2]).transpose([2, 0, 1]),
    "astype": lambda x, y, v: (x * 3).astype("int32"),
    "slices": lambda x, y, v: x[1:, ::-2] * y[:-1, 1:3],
    "reversed_rows": lambda x, y, v: x[::-2],
    "last_row": lambda x, y, v: x[-1] + y[0, 1],
    "picked": lambda x, y, v: x[[0, -1, 0], [1, 2, 1]],
    "picked_by_data": lambda x, y, v: v[x.argmax(1)],
    "erf": (lambda x, y, v: dpt.erf(x), lambda x, y, v: np.vectorize(math.erf)(x)),
    "rsqrt": (lambda x, y, v: dpt.rsqrt(y), lambda x, y, v: y**-0.5),
    "scale": (lambda x, y, v: dpt.scale(x, 2, 1), lambda x, y, v: 2 * x + 1),
    "maximum": (lambda x, y, v: dpt.maximum(x, v), lambda x, y, v: np.maximum(x, v)),
    "minimum": (lambda x, y, v: dpt.minimum(x, v), lambda x, y, v: np.minimum(x, v)),
    "where": (lambda x, y, v: dpt.where(x > 0, y, v), lambda x, y, v: np.where(x > 0, y, v)),
    "var": (lambda x, y, v: dpt.var(x, 0), lambda x, y, v: x.var(0, ddof=1)),
    "std": (lambda x, y, v: dpt.std(x, unbiased=False), lambda x, y, v: x.std()),
    "keepdim": (
        lambda x, y, v: x.sum(0, keepdim=True) + x.argmax(keepdim=True) + y.max(1, True),
        lambda x, y, v: x.sum(0, keepdims=True) + x.argmax() + y.max(1, keepdims=True),
    ),
    "logsumexp": (
        lambda x, y, v: dpt.logsumexp(x * 1000, 1),
        lambda x, y, v: np.logaddexp.reduce(x * 1000, 1),
    ),
    "softmax": (lambda x, y, v: F.softmax(x, 0), lambda x, y, v: np.exp(x) / np.exp(x).sum(0)),
    "mse_loss": (lambda x, y, v: F.mse_loss(x, y), lambda x, y, v: ((x - y) ** 2).mean()),
    "l1_loss": (lambda x, y, v: F.l1_loss(x, y, "sum"), lambda x, y, v: abs(x - y).sum()),
    "transposed_matmul": (lambda x, y, v: dpt.matmul(x, y, False, True), lambda x, y, v: x @ y.T),
    "copied_size": (lambda x, y, v: x.reshape([0, 2, -1]), lambda x, y, v: x.reshape(-1, 2, 2)),
    "squeeze": (lambda x, y, v: x.unsqueeze([0, 2]).squeeze([0, 1]), lambda x, y, v: x[:, None]),
    "expand": (
        lambda x, y, v: dpt.expand(x[:, :1], [2, -1, 4]) + v.expand_as(x),
        lambda x, y, v: np.stack([x[:, :1] + v] * 2),
    ),
    "concat": (lambda x, y, v: dpt.concat([x, v[None], y]), lambda x, y, v: np.vstack([x, v, y])),
    "stack": (lambda x, y, v: dpt.stack([x, y], -1), lambda x, y, v: np.stack([x, y], -1)),
    "split": (lambda x, y, v: dpt.split(x, [1, -1, 1], 1)[1], lambda x, y, v: x[:, 1:3]),
    "split_rows": (lambda x, y, v: dpt.split(x, [1, -1])[1], lambda x, y, v: x[1:]),
    "chunk": (lambda x, y, v: dpt.chunk(x, 2, -1)[1], lambda x, y, v: x[:, 2:]),
    "unbind": (lambda x, y, v: dpt.unbind(x, 1)[2], lambda x, y, v: x[:, 2]),
    "index_select": (lambda x, y, v: x.index_select([3, 0], 1), lambda x, y, v: x[:, [3, 0]]),
    "full_like": (lambda x, y, v: dpt.full_like(x, 0.1) * v, lambda x, y, v: 0 * x + 0.1 * v),
    "row_numbers": (
        lambda x, y, v: x[dpt.arange(dpt.shape(x)[0]), y.argmax(1)],
        lambda x, y, v: x[np.arange(len(x)), y.argmax(1)],
    ),
    "sort": (
        lambda x, y, v: x.sort() + y.sort(0, descending=True),
        lambda x, y, v: np.sort(x) - np.sort(-y, 0),
    ),
    "argsort": lambda x, y, v: x.argsort() * 10 + y.argsort(0),
    "flip": (lambda x, y, v: x.flip([0, -1]) + y.flip([]), lambda x, y, v: np.flip(x) + y),
    "roll": (
        lambda x, y, v: x.roll([-7, 1], [0, 1]) + y.roll(3),
        lambda x, y, v: np.roll(x, [-7, 1], [0, 1]) + np.roll(y, 3),
    ),
    "repeat": (lambda x, y, v: x.repeat_interleave(2, 0), lambda x, y, v: x.repeat(2, 0)),
    "masked_fill": (lambda x, y, v: y.masked_fill(v > 0, 7), lambda x, y, v: np.where(v > 0, 7, y)),
    "dot": (lambda x, y, v: x.dot(y), lambda x, y, v: np.vecdot(x, y)),
    "outer": (lambda x, y, v: x.outer(v), lambda x, y, v: np.outer(x, v)),
    "bmm": (
        lambda x, y, v: x[:, None].bmm(y[..., None]).mm(v[None]),
        lambda x, y, v: x[:, None] @ y[..., None] @ v[None],
    ),
    "isclose": (lambda x, y, v: x.isclose(y, 0.5, 0.3), lambda x, y, v: np.isclose(x, y, 0.5, 0.3)),
    "einsum": (
        lambda x, y, v: dpt.einsum("bi,ci,j->bcj", x, y, v),
        lambda x, y, v: np.einsum("bi,ci,j->bcj", x, y, v),
    ),
    **{
        name: (
            lambda x, y, v, name=name: getattr(dpt, name)(y),
            lambda x, y, v, name=name: getattr(np, name)(y),
        )
        for name in [
            *("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"),
            *("floor", "ceil", "round", "sign", "square", "reciprocal"),
        ]
    },
}
OURS = {name: case[0] if isinstance(case, tuple) else case for name, case in CASES.items()}
NUMPYS = {name: case[1] if isinstance(case, tuple) else case for name, case in CASES.items()}


def inputs(rows=5):
    random = np.random.default_rng(rows)
    return [random.normal(size=(rows, 4)), random.uniform(0.5, 2, (rows, 4)), random.normal(size=4)]


def declare_inputs():
    shapes = {"x": [-1, 4], "y": [-1, 4], "v": [4]}
    return [dpt.static.data(name, shape, "float64") for name, shape in shapes.items()]


def assert_matches(name, actual, arrays):
    expected = np.asarray(NUMPYS[name](*arrays))
    np.testing.assert_allclose(np.asarray(actual), expected, 1e-13, 1e-13, True, name, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_eager(name):
    assert_matches(name, OURS[name](*map(dpt.to_tensor, inputs())), inputs())


@pytest.mark.parametrize(
    "name",
    [name for name, function in NUMPYS.items() if function(*inputs()).dtype.kind == "f"],
)
def test_gradient(name):
    def function(x, y, v):
        return OURS[name](x, y, v) / 100 + 0 * (x.sum() + y.sum() + v.sum())

    check_derivatives(function, inputs(3), [0, 1, 2])


@pytest.mark.parametrize(("workers", "rows"), [(1, 5), (3, 5), (3, 2)])
def test_in_a_step(monkeypatch, workers, rows):
    monkeypatch.setenv("CPU_NUM", str(workers))
    step = dpt.data_parallel(lambda *xs: {name: case(*xs) for name, case in OURS.items()})
    for name, result in step(*inputs(rows)).items():
        assert_matches(name, result, inputs(rows))


def test_with_a_batch_of_unknown_size():
    dpt.enable_static()
    variables = declare_inputs()
    results = [case(*variables) for case in OURS.values()]
    for rows in (5, 2):
        feed = dict(zip("xyv", inputs(rows), strict=True))
        fetched = dpt.static.Executor().run(feed=feed, fetch_list=results)
        for name, array in zip(OURS, fetched, strict=True):
            assert_matches(name, array, inputs(rows))


def gradients(x, y, v):
    """For each case, of a weighting of its result that differs from element to element."""
    tensors = [dpt.to_tensor(item, stop_gradient=False) for item in (x, y, v)]
    losses = [(case(*tensors) * 0.01).astype("float64").sin().sum() for case in OURS.values()]
    found = [dpt.grad(loss, tensors, allow_unused=True) for loss in losses]
    return [gradient for three in found for gradient in three if gradient is not None]


@pytest.mark.parametrize("rows", [5, 2])
def test_gradients_on_three_workers_with_a_batch_of_unknown_size(monkeypatch, rows):
    monkeypatch.setenv("CPU_NUM", "3")
    expected = gradients(*inputs(rows))
    dpt.enable_static()
    results = gradients(*declare_inputs())
    program = dpt.static.CompiledProgram(dpt.static.default_main_program()).with_data_parallel()
    fetched = dpt.static.Executor().run(
        program, dict(zip("xyv", inputs(rows), strict=True)), results
    )
    dpt.disable_static()
    for actual, gradient in zip(fetched, expected, strict=True):
        np.testing.assert_allclose(actual, gradient.numpy(), 1e-12, 1e-13, strict=True)


def test_one_number_may_be_reduced_along_axis_0():
    x = dpt.to_tensor(2.0)
    results = [x.sum(0), x.max(-1), x.mean(0), x.cumsum(0), x.squeeze(0), x.argmax(0), F.softmax(x)]
    assert [result.tolist() for result in results] == [2, 2, 2, 2, 2, 0, 1]


def test_the_variance_of_one_element_is_zero():
    assert dpt.var([2.0]).item() == 0


def test_special_values_are_recognised():
    x = np.array([0, np.nan, np.inf, -np.inf])
    for name in ("isnan", "isinf", "isfinite"):
        assert getattr(dpt, name)(x).tolist() == getattr(np, name)(x).tolist()


def test_special_values_are_close_as_in_numpy():
    x = np.array([0, 1, 1 + 1e-6, np.nan, np.inf, -np.inf])
    for equal_nan in (False, True):
        expected = np.isclose(x, x[:, None], equal_nan=equal_nan)
        assert dpt.isclose(x, x[:, None], equal_nan=equal_nan).tolist() == expected.tolist()
        assert dpt.allclose(x, x, equal_nan=equal_nan).item() is equal_nan
    assert [dpt.equal_all([1, 1], y).item() for y in ([1, 1], [1, 2], [1])] == [True, False, False]


def test_large_integers_are_told_apart():
    assert dpt.isclose([10**9, 5], [10**9 + 2, 6], rtol=0, atol=1).tolist() == [False, True]


def test_fed_shapes_that_differ_are_not_equal():
    dpt.enable_static()
    same = dpt.equal_all(*(dpt.static.data(name, [-1, -1]) for name in "xy"))
    x = np.ones((2, 3), "float32")
    for y in (x, 2 * x, x.T, x[:1]):
        (found,) = dpt.static.Executor().run(feed={"x": x, "y": y}, fetch_list=[same])
        assert found == (y is x)


def test_only_the_result_of_dot_has_to_fit_half_precision():
    result = dpt.dot(np.float16([300, -300, 1]), np.float16([300, 300, 2]))
    assert (result.item(), result.dtype) == (2, "float16")


def test_halves_are_rounded_away_from_zero():
    x = np.float32([0.5, 2.5, -0.5, 0.49999997, 2**23 + 1, -np.inf])
    assert dpt.round(x).tolist() == [1, 3, -1, 0, 2**23 + 1, -np.inf]
    assert dpt.round([2**53 + 1]).tolist() == [2**53 + 1]


def test_integer_arithmetic_is_exact_and_rounds_down():
    x = np.array([-7, 7, 2**53 + 1])

    def body(x):
        return x // 2, x % 2, x + 1, x[:2] ** 5, x.sum(), x[:2] @ x[:2], abs(x), x.max()

    for function in (body, dpt.data_parallel(body)):
        assert [r.tolist() for r in function(dpt.to_tensor(x))] == [r.tolist() for r in body(x)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + x.T, r"add: shapes \[2, 3\] and \[3, 2\]"),
        (lambda x: x @ x, r"matmul: shapes \[2, 3\] and \[2, 3\]"),
        (lambda x: x.sum(2), "Axis 2 is out of range"),
        (lambda x: x.sum().sum(1), "Axis 1 is out of range"),
        (lambda x: x.sum([1, -1]), "twice"),
        (lambda x: x[:0].max(0), "no elements"),
        (lambda x: x.reshape([4, -1]), r"\[2, 3\] cannot become \[4, -1\]"),
        (lambda x: x.reshape([-1, -1]), "more than one -1"),
        (lambda x: x.transpose([0, 0]), "each of the 2 axes once"),
        (lambda x: x[None].t(), "at most 2 dimensions"),
        (lambda x: x.flatten(1, 0), "comes after"),
        (lambda x: x.expand([2, 4]), "cannot be stretched"),
        (lambda x: x.split(2, 1), "cannot give 2"),
        (lambda x: x.split([1, 1], 1), r"cannot give \[1, 1\]"),
        (lambda x: x.roll([1, 1], 0), "one shift for each axis"),
        (lambda x: x.dot(x.T), "use matmul"),
        (lambda x: x.bmm(x.T), r"not \[2, 3\] and \[3, 2\]"),
        (lambda x: x.clip(1, 0), "min <= max"),
        (lambda x: dpt.concat([x, x.T]), "may differ only on axis 0"),
        (lambda x: dpt.concat([]), "at least one"),
        (lambda x: dpt.stack([x, x[:1]]), r"stack needs .* \[\[2, 3\], \[1, 3\]\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(dpt.ones([2, 3]))


def test_unknown_sizes_are_checked_once_they_are_fed():
    dpt.enable_static()
    x, y = (dpt.static.data(name, [-1, 3]) for name in "xy")
    assert (x + y).shape == [-1, 3]
    feed = {"x": np.ones((3, 3), "float32"), "y": np.ones((1, 3), "float32")}
    for result, message in [
        (x + y, "must agree"),
        (x.reshape([-1, 2]), "cannot become"),
        (x.split(2)[0], "cannot become"),
        (x[3], "outside axis 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            dpt.static.Executor().run(feed=feed, fetch_list=[result])
    with pytest.raises(ValueError, match=r"dpt\.shape\(x\)"):
        dpt.zeros(x.shape)
