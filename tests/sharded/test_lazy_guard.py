"""Under `LazyGuard` weights take no memory, and have the values that they would have without."""

import contextlib
import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from dpt import nn
from dpt.nn import initializer


class Scaled(initializer.Initializer):
    def forward(self, param):
        param.set_value(dpt.rand(param.shape) * 3 - dpt.arange(param.shape[1]))


def with_and_without(build):
    """Each result comes with the next random number."""
    for block in (dpt.LazyGuard, contextlib.nullcontext):
        dpt.seed(5)
        with block():
            built = build()
        yield built, float(dpt.rand([]))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("dpt.tensor.lazy._BLOCK_ELEMENTS", 100)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    ("fill", "stays_lazy"),
    [
        (initializer.XavierUniform(), True),
        (initializer.KaimingNormal(), True),
        (initializer.TruncatedNormal(1, 0.1), True),
        (Scaled(), True),
        (initializer.Orthogonal(), False),
        (initializer.Constant(2), False),
    ],
)
def test_first_values_have_the_same_bits(fill, stays_lazy, dtype):
    runs = with_and_without(lambda: dpt.create_parameter([23, 23], dtype, attr=fill))
    (lazy, after_lazy), (eager, after_eager) = runs
    assert bool(lazy._storage().lazy) == stays_lazy
    assert_array_equal(lazy._storage().rows(slice(5, 12)), eager.numpy()[5:12], strict=True)
    assert_array_equal(lazy.numpy(), eager.numpy(), strict=True)
    assert after_lazy == after_eager


def test_layers_that_are_changed_copied_and_cast():
    def build():
        words, filters = nn.Embedding(40, 7, padding_idx=3), nn.Conv2D(3, 9, 3)
        with dpt.no_grad():
            filters.weight.scale_(0.5)
        twin = copy.deepcopy(filters)
        initializer.Normal()(filters.weight)
        return nn.Sequential(words, filters, twin, nn.TransformerEncoderLayer(8, 2, 20))

    (lazy, _), (eager, _) = with_and_without(build)
    lazy, eager = lazy.astype("float64"), eager.astype("float64")
    assert all(x._storage().lazy for x in lazy.parameters() if x.ndim > 1)
    for ours, theirs in zip(lazy.parameters(), eager.parameters(), strict=True):
        assert_array_equal(pickle.loads(pickle.dumps(ours)), theirs)
        ours.initialize()
        assert not ours._storage().lazy
        assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_gradients_work_inside_the_block():
    def gradient():
        layer = nn.Linear(4, 3)
        (layer(dpt.rand([5, 4])) * layer.weight[0]).square().sum().backward()
        return layer.weight.grad

    (lazy, _), (eager, _) = with_and_without(gradient)
    assert_array_equal(lazy, eager)


def test_a_huge_table_takes_no_memory():
    tracemalloc.start()
    try:
        with dpt.LazyGuard():
            table = nn.Embedding(10**9, 256, padding_idx=-1, sparse=True)
        last_rows = table.weight._storage().rows(slice(10**9 - 2, 10**9))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
    assert np.count_nonzero(last_rows, axis=1).tolist() == [256, 0]
