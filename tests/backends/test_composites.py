"""The kernels for float32, against their definitions run eagerly in float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt.backends.cpu.composites.calls import for_kernels
from dpt.compiler.slices import join_slices
from dpt.ir.dims import Symbol
from dpt.ir.structural import FETCH
from dpt.nn import functional as F
from dpt.ops.attention import ATTENTION
from dpt.ops.embedding import DISTINCT, take_rows
from dpt.runtime.execution.threads import blas_threads
from dpt.tensor.dispatch import apply


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def with_gradients(function, count):
    def run(*inputs):
        for x in inputs[:count]:
            x.stop_gradient = False
        y = function(*inputs)
        return y, *dpt.grad(y, inputs[:count], dpt.sin(y.detach() * 2))

    return run


def check(function, inputs, count=3, tolerance=1e-5):
    run = with_gradients(function, count)
    expected = run(*(dpt.to_tensor(x, "float64") for x in inputs))
    for found, truth in zip(dpt.data_parallel(run)(*inputs), expected, strict=True):
        assert found.dtype == dpt.float32
        assert_allclose(found.numpy(), truth.numpy(), tolerance, tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width", "value_width"),
    [
        (32, 32, 32, 32),
        (37, 21, 19, 9),
        (17, 50, 8, 40),
        (1, 1, 1, 1),
        (3, 0, 2, 2),
        (0, 3, 2, 2),
        (530, 520, 2, 67),
    ],
)
def test_attention(queries, keys, width, value_width, causal):
    q, k = normal(2, queries, 3, width), normal(2, keys, 3, width)[::-1]
    v, one = normal(2, keys, 3, value_width), np.ones((1, 1, 1, 1), "float32")
    bias, kept = normal(2, 1, queries, keys), normal(2, 3, queries, keys) > 0
    bias[bias < -1] = -np.inf
    for extras in [(one * 0, one), (bias, kept * one * 2), (normal(1, 3, 1, keys), one * 0.5)]:
        check(lambda *xs: apply(ATTENTION, *xs, causal=causal), [q, k, v, *extras])


@pytest.mark.parametrize("width", [1, 7, 8, 43, 128])
def test_norms(width):
    inputs = [normal(3, 5, width) + 4, normal(width), normal(width)[::-1] * 2]
    check(lambda x, *others: F.layer_norm(x, width, *others, 0.01), inputs)
    check(lambda x, weight, bias: F.rms_norm(x[:, ::2], width, weight) + bias, inputs)
    check(lambda x: F.layer_norm(x.transpose([2, 0, 1]), [3, 5]), [inputs[0]], 1)


def test_a_sample_has_the_same_bits_in_any_batch():
    def block(x):
        return F.layer_norm(F.scaled_dot_product_attention(x, x, x, is_causal=True), 11)

    step, x = dpt.data_parallel(with_gradients(block, 1)), normal(5, 19, 2, 11)
    for whole, part in zip(step(x), step(x[3:]), strict=True):
        assert_array_equal(whole.numpy()[3:], part.numpy())


def test_threads_do_not_change_a_bit():
    def block(x, weight):
        dpt.seed(1)
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, is_causal=True)
        return F.layer_norm(y, 40, weight, weight)

    step, found = dpt.data_parallel(with_gradients(block, 2)), []
    for threads in (1, 3):
        with blas_threads(threads):
            found.append([x.numpy() for x in step(normal(5, 150, 3, 40), normal(40))])
    for alone, shared in zip(*found, strict=True):
        assert_array_equal(alone, shared)


def test_a_nan_is_not_hidden():
    q, x = normal(1, 4, 1, 3), normal(1, 4, 1, 3)
    q[0, 2, 0, 1] = np.nan
    y = dpt.data_parallel(F.scaled_dot_product_attention)(q, x, x).numpy()
    assert np.isnan(y).all((0, 2, 3)).tolist() == [False, False, True, False]


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (20, 40), (40, 20)])
def test_causal_attention_shows_each_nan_that_eager_code_does(queries, keys):
    def run(q, k, v, g):
        for x in (q, k, v):
            x.stop_gradient = False
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return y, *dpt.grad(y, [q, k, v], g)

    step = dpt.data_parallel(run)
    for operand, row, number in itertools.product(range(4), (0, 17, -1), (np.nan, np.inf)):
        arrays = [normal(1, n, 2, 3) for n in (queries, keys, keys, queries)]
        arrays[operand][0, row, 1, 2] = number
        for found, truth in zip(step(*arrays), run(*map(dpt.to_tensor, arrays)), strict=True):
            assert_allclose(found.numpy(), truth.numpy(), 1e-4, 1e-5)


def test_sizes_that_a_run_finds_are_compared_before_c_sees_them():
    @dpt.data_parallel
    def step(x, times):
        return F.scaled_dot_product_attention(x, dpt.tile(x, [1, times, 1, 1]), x)

    x = normal(1, 4, 1, 3)
    assert_allclose(step(x, np.array([1])).numpy(), F.scaled_dot_product_attention(x, x, x), 1e-5)
    with pytest.raises(ValueError, match=r"a key of \[1, 36, 1, 3\] and a value of \[1, 4, 1, 3"):
        step(x, np.array([9]))


def test_so_are_sizes_that_no_measure_announces():
    """As a model file can have them."""

    @dpt.data_parallel
    def step(x, ids):
        keys = take_rows(x[0], apply(DISTINCT, ids, count=Symbol("count")))
        return F.scaled_dot_product_attention(x, keys.unsqueeze(0), x)

    x, expected = normal(1, 4, 1, 3), F.scaled_dot_product_attention
    assert_allclose(step(x, np.array([3, 1, 0, 2])).numpy(), expected(x, x, x), 1e-5)
    with pytest.raises(ValueError, match=r"a key of \[1, 2, 1, 3\] and a value of \[1, 4, 1, 3"):
        step(x, np.array([3, 1, 1, 3]))


def by_unbind(x):
    return x.reshape([0, 0, 3, 2, 4]).unbind(2)


def by_split(x):
    return [part.reshape([0, 0, 2, 4]) for part in x.split(3, -1)]


def overlapping(x):
    return [x[..., start : start + 8].reshape([0, 0, 2, 4]) for start in (0, 6, 16)]


@pytest.mark.parametrize("split", [by_unbind, by_split, overlapping])
def test_a_split_projection_is_read_where_it_lies(split):
    def attend(x):
        return F.scaled_dot_product_attention(*split(x))

    check(attend, [normal(2, 5, 24)], 1)
    dpt.enable_static()
    try:
        with dpt.static.program_guard(main := dpt.static.Program()):
            results = with_gradients(attend, 1)(dpt.static.data("x", [2, 5, 24]))
    finally:
        dpt.disable_static()
    program = main._recorder.program
    for result in results:
        program.add(FETCH, [result._data])
    program = for_kernels(join_slices(program))
    program.verify()
    assert "unslice" not in [x.type for x in program]
    (attention,) = program.of(ATTENTION)
    sources = [program.producers()[x].type for x in attention.inputs[:3]]
    assert sources == ["slice", "reshape" if split is overlapping else "slice", "slice"]


def test_erf_and_gelu_over_their_range():
    sizes = np.float32([*np.linspace(0, 6, 6001), *np.geomspace(1e-30, 1e30, 200)])
    x = np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan])
    erf, gelu = dpt.data_parallel(lambda x: (dpt.erf(x), F.gelu(x)))(x)
    assert_allclose(erf.numpy(), dpt.erf(x.astype("float64")).numpy(), 4e-7)
    assert np.nanmax(np.abs(erf.numpy())) == 1
    assert_allclose(gelu.numpy(), F.gelu(x.astype("float64")).numpy(), 1e-6, 1e-6)
