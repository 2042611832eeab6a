"""The kernels for embedding bags and sparse gradients, bit for bit against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.sparse import bags, distinct
from dpt.ops.sequences import BAG, UNBAG

RANDOM = np.random.default_rng(0)


def run(call, *inputs, shape, dtype, **attrs):
    """The result, once it is known that nothing beside it was written."""
    padded = np.full((shape[0] + 2, *shape[1:]), 7, dtype)
    make(call(*inputs, padded[1:-1], **attrs))
    assert (padded[[0, -1]] == 7).all()
    return padded[1:-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 31, 32, 33, 64, 100, 128])
@pytest.mark.parametrize("rows", [1, 9, 500])
def test_sums_follow_the_order_of_the_tokens_and_skip_bad_ids(rows, width, dtype):
    lengths = np.array([0, 70, 1, 0, 45, 3])
    ids = RANDOM.integers(0, rows, lengths.sum())
    ids[[3, 71, -1]] = -1, rows, 2**62
    is_good = (ids >= 0) & (ids < rows)
    used, samples = ids[is_good], np.repeat(np.arange(6), lengths)[is_good]
    table, pooled = (RANDOM.normal(size=(n, width)).astype(dtype) for n in (rows, 6))
    sums, gradient = np.zeros_like(pooled), np.zeros_like(table)
    np.add.at(sums, samples, table[used])
    np.add.at(gradient, used, pooled[samples])

    wrong = np.array([-5, 70, 1, 0, 45, 2**62])
    for given in (lengths, wrong):
        found = run(bags.NATIVE[BAG], table, ids, given, shape=sums.shape, dtype=dtype)
        assert_array_equal(found, sums)
        reverse = bags.NATIVE[UNBAG]
        found = run(reverse, pooled, ids, given, shape=table.shape, dtype=dtype, rows=rows)
        assert_array_equal(found, gradient)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rows", "width"), [(3, 3), (3, 100), (30_000, 3), (30_000, 64)])
def test_long_sums_do_not_drift(rows, width, dtype):
    lengths = np.array([2, 20_000, 0, 513, 9])
    ids = RANDOM.integers(0, 3, lengths.sum())
    ids[700] = rows
    samples = np.repeat(np.arange(5), lengths)
    uses = np.zeros((5, rows + 1), np.longdouble)
    np.add.at(uses, (samples, ids), 1)
    table, pooled = (RANDOM.uniform(1, 2, (n, width)).astype(dtype) for n in (rows, 5))
    limit = 40 * np.finfo(dtype).eps
    found = run(bags.NATIVE[BAG], table, ids, lengths, shape=pooled.shape, dtype=dtype)
    assert_allclose(found, uses[:, :3] @ table[:3], limit)
    found = run(bags.NATIVE[UNBAG], pooled, ids, lengths, shape=table.shape, dtype=dtype, rows=rows)
    assert_allclose(found[:3], uses[:, :3].T @ pooled, limit)
    assert not found[3:].any()


def test_the_bags_of_an_empty_table_are_zero():
    ids, lengths = np.zeros(0, int), np.zeros(2, int)
    assert not run(bags.NATIVE[BAG], np.ones((0, 3)), ids, lengths, shape=(2, 3), dtype="d").any()


@pytest.mark.parametrize("count", [0, 1, 2, 300])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 200), (60, 9000), (0, 2**62), (-9, 9)])
def test_ids_are_listed_and_ranked_at_any_table_size(count, low, high):
    ids = RANDOM.integers(low, high, count)
    expected = np.unique(ids)
    found = distinct.distinct_of(ids)
    if count == 300:
        assert (found is None) == (low < 0 or high > 9000)
    if found is not None:
        assert_array_equal(found, expected)
    asked = np.concatenate([ids, ids + 1, [-(2**63), 2**63 - 1]])
    ranks = run(distinct.rank_call, asked, expected, shape=asked.shape, dtype="int64")
    assert_array_equal(ranks, np.searchsorted(expected, asked))
