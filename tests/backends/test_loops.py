"""The driver's tiling, on shapes around the size of a tile."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import dpt
from dpt.backends.cpu import lowering
from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.loops.calls import in_sequences, loop_call
from dpt.backends.cpu.loops.codegen import COPYING

SHAPES = [(3, 1, 1), (2, 700, 3), (2, 3, 1024), (2, 3, 2051), (3, 33, 40), (0, 2, 2)]
SHAPES += [(515, 2, 3), (3, 1031, 2), (1, 1, 530_001), (300, 2, 1025)]  # whose sums are halved


def views_and_reductions(x, fold):
    column, row = x[:, :, :1], x[:, :1]
    return [
        x * column + row,
        x.transpose([2, 0, 1]) * 2,
        x[::-1, ::2, ::-3] + 1,
        *(fold(x + row, axis) for axis in (0, 1, 2, (0, 2), None)),
    ]


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_strides_and_sums(dtype):
    for shape in SHAPES:
        step = dpt.data_parallel(lambda x: views_and_reductions(x, dpt.sum))
        x = np.random.default_rng(0).integers(-5, 5, shape).astype(dtype)
        for found, expected in zip(step(x), views_and_reductions(x, np.sum), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("position", [0, 17, 99])
def test_a_maximum_keeps_nan(position):
    x = np.random.default_rng(0).normal(size=(3, 100)).astype("float32")
    x[1, position] = np.nan
    by_row, by_column = dpt.data_parallel(lambda x: (x.max(1), x.min(0)))(x)
    np.testing.assert_array_equal(by_row, x.max(1))
    np.testing.assert_array_equal(by_column, x.min(0))


def several_reductions(x, xp):
    """Each axis gives one loop, with results of three types."""
    shifted = x + x[:, :1]
    wide, flags = shifted.astype("float64"), (shifted > 0).astype("int64")
    return [
        result
        for axis in (0, 1, 2, (0, 1), (0, 2), None)
        for result in (xp.sum(shifted, axis), xp.max(wide * wide, axis), xp.sum(flags, axis))
    ]


def test_several_reductions_in_a_loop():
    step = dpt.data_parallel(lambda x: several_reductions(x, dpt))
    for shape in [(3, 5, 1), (2, 700, 3), (70, 9, 24), (2, 600, 300)]:
        x = np.random.default_rng(0).integers(-5, 5, shape).astype("float32")
        for found, expected in zip(step(x), several_reductions(x, np), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("shape", [(1, 1, 300_001), (9, 1500, 24), (2, 90, 1400), (700, 3, 70)])
def test_threads_change_no_bit(shape):
    def results(x):
        return [*views_and_reductions(x, dpt.sum), *several_reductions(x, dpt)]

    step, x = dpt.jit.compile(results), np.random.default_rng(0).standard_normal(shape, "float32")
    with threadpool_limits(1, "blas"):
        alone = step(x)
    with threadpool_limits(3, "blas"):
        for found, expected in zip(step(x), alone, strict=True):
            np.testing.assert_array_equal(found.numpy(), expected.numpy())


@pytest.mark.parametrize("shape", [(2, 16, 16), (3, 45, 1100), (1, 700, 37), (2, 100, 300)])
def test_transposed_inputs(shape):
    def results(x, y):
        a, b = (z.transpose([0, 2, 1]) for z in (x, y))
        sums = [(a * a[:1, :1]).sum(axis) for axis in (0, 1, 2, (0, 1), (1, 2))]
        return a * b + a[:, :1], a[:, 1:] - a.reshape(a.shape)[:, ::-1][:, 1:], *sums, b.max(2)

    x, y = np.random.default_rng(0).integers(-5, 5, (2, *shape)).astype("float32")
    for found, expected in zip(dpt.data_parallel(results)(x, y), results(x, y), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(37, 2, 5003), (1031, 3, 100), (16, 1100, 20)])
def test_bands_change_no_bit(shape, threads, monkeypatch):
    def run(x):
        weights = dpt.nn.functional.softmax(x, 1) + dpt.nn.functional.log_softmax(x, 2)
        return weights / weights.sum([1, 2], keepdim=True), weights - weights.sum(0)

    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    with threadpool_limits(threads):
        banded = [y.numpy() for y in dpt.data_parallel(run)(x)]
    monkeypatch.setattr(lowering, "in_sequences", list)
    np.testing.assert_array_equal(banded, [y.numpy() for y in dpt.data_parallel(run)(x)])


@pytest.mark.parametrize("shift", [0, 1, 2**17])
def test_a_band_overwrites_nothing_that_a_later_band_reads(shift):
    memory, between = np.arange(2**20, dtype="float32"), np.empty(2**19, "float32")
    source, target = memory[: 2**19], memory[shift:][: 2**19]
    copies = [loop_call(COPYING, [source], [between]), loop_call(COPYING, [between], [target])]
    make(*in_sequences(copies))
    np.testing.assert_array_equal(target, np.arange(2**19))
