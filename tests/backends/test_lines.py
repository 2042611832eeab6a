"""The kernels for ops along one axis give the bits of their array kernels."""

import itertools

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import dpt
from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.lines.calls import NATIVE
from dpt.ir.op import REGISTRY
from tests.plans import plan_of

RANDOM = np.random.default_rng(0)
LAYOUTS = [
    ((700, 3), lambda x: x),
    ((5, 19, 37), lambda x: x),
    ((3, 1300), lambda x: x[::-1]),
    ((2100, 1), lambda x: x),
    ((4, 70, 34), lambda x: x.transpose(2, 0, 1)[::2, :, ::-1]),
    ((600,), lambda x: np.broadcast_to(x, (4, 600))),
]
DTYPES = ["float32", "float64", "int32", "int64"]


def with_ties(shape, dtype):
    """Also with the type's extremes, and in order along some lines."""
    if dtype.startswith("int"):
        specials = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    else:
        specials = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]
    x = (RANDOM.normal(size=shape) * RANDOM.choice([3, 1e6], shape)).round(1).astype(dtype)
    x.flat[RANDOM.integers(0, x.size, 60)] = RANDOM.choice(np.array(specials, dtype), 60)
    x[:1] = np.sort(x[:1])
    return x


def lines(dtype, draw=with_ties):
    for shape, view in LAYOUTS:
        x = view(draw(shape, dtype))
        yield from ((x, axis) for axis in range(x.ndim))


def check(name, *inputs, **attrs):
    op = REGISTRY[name]
    shape, dtype = op.result_type(inputs, attrs)
    padded = np.full(np.prod(shape) + 2, 77, dtype)
    make(NATIVE[op](*inputs, found := padded[1:-1].reshape(shape), **attrs))
    assert_array_equal(found, op.evaluate(inputs, attrs, dtype), str(attrs), strict=True)
    assert padded[0] == padded[-1] == 77


@pytest.mark.parametrize("dtype", DTYPES)
def test_ranking(dtype):
    for x, axis in lines(dtype):
        check("argmax", x, axis=axis)
        check("argmin", x, axis=axis)
        n = x.shape[axis]
        counts = {min(k, n) for k in (1, 2, 9, 17, 33, n // 2 + 1, n // 3 + 1, n)}
        for k, largest in itertools.product(counts, (True, False)):
            check("topk", x, k=k, axis=axis, largest=largest)


@pytest.mark.parametrize("dtype", DTYPES)
def test_searching(dtype):
    for (x, _), right in itertools.product(lines(dtype), (True, False)):
        check("searchsorted", np.sort(x), x, right=right)
        check("searchsorted", np.sort(x, None)[::29].copy(), x, right=right)


def plain(shape, dtype):
    return RANDOM.uniform(-2.7, 2.7, shape).astype(dtype)


@pytest.mark.parametrize("draw", [plain, with_ties])
@pytest.mark.parametrize("dtype", DTYPES)
def test_running_and_indexing(dtype, draw):
    for x, axis in lines(dtype, draw):
        check("cumsum", x, axis=axis, reverse=False)
        check("cumsum", x, axis=axis, reverse=True)
        check("cumprod", x, axis=axis)
        index = RANDOM.integers(0, x.shape[axis], x.shape)
        check("take_along", x, index.take([0, 0], axis), axis=axis)
        check("take_along", x, np.asfortranarray(index), axis=axis)
        for name in ("add_along", "max_along", "multiply_along"):
            check(name, x, index // 2, axis=axis, size=x.shape[axis] + 1)
            check(f"wrapping_{name}", x, index - 2, axis=axis, size=x.shape[axis] + 1)
        check("wrapping_take_along", x, index - 2, axis=axis)
        check("put_along", x, index - 2, np.flip(x), axis=axis)


def test_threads_have_scratch_memory_of_their_own():
    x = with_ties((700, 300), "float32")
    with threadpoolctl.threadpool_limits(3):
        check("topk", x, k=100, axis=0, largest=True)


def test_an_index_outside_its_axis_touches_no_other_memory():
    x, index = np.ones((2, 2048), "float32"), np.full((2, 2048), 2**40)
    index[1] = -3
    make(NATIVE[REGISTRY["add_along"]](x, index, table := np.empty((2, 2), "f4"), axis=1, size=2))
    assert table.tolist() == [[2048, 0]] * 2


@pytest.mark.parametrize("axis", [0, 1])
def test_a_step_gives_its_kernels_the_index_as_it_came(axis):
    def run(x, index):
        doubled = 2 * x
        added = x.put_along_axis(index, doubled, axis, "add")
        return x.take_along_axis(index, axis), x.put_along_axis(index, doubled, axis), added

    x, index = plain((300, 300), "float32"), RANDOM.integers(-300, 300, (300, 300))
    step = dpt.data_parallel(run)
    for found, truth in zip(step(x, index), run(*map(dpt.to_tensor, (x, index))), strict=True):
        assert_array_equal(found.numpy(), truth.numpy(), strict=True)
    ops = {operation.type for operation in plan_of(step).program}
    assert {"wrapping_take_along", "put_along", "wrapping_add_along"} <= ops
    index[7, 7] = -301
    with pytest.raises(IndexError, match="Index -301 is outside"):
        step(x, index)
