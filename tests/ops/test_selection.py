import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt.ops.checks import DataError

WEIGHTS = np.array([0, 1, 0, 2, 5, 0, 2, 0], "float32")


def test_topk_keeps_ties_in_order_and_takes_nan_for_the_largest():
    x = dpt.to_tensor([1.0, 3, np.nan, 3, 1])
    assert x.topk(4)[1].tolist() == [2, 1, 3, 0]
    assert x.topk(4, largest=False)[1].tolist() == [0, 4, 1, 3]
    assert dpt.topk(np.uint8([0, 200, 7]), 2)[0].tolist() == [200, 7]
    assert [y.tolist() for y in dpt.topk(2.5, 1)] == [2.5, 0]


def test_sorting_treats_ties_and_nan_alike():
    x = dpt.to_tensor([1.0, 3, np.nan, 3, 1])
    assert x.argsort().tolist() == [0, 4, 1, 3, 2]
    assert x.argsort(descending=True).tolist() == [2, 1, 3, 0, 4]
    assert (dpt.sort(2.5).tolist(), dpt.sort(np.ones((2, 0))).shape) == (2.5, [2, 0])


def test_gather_along_a_later_axis():
    x = dpt.to_tensor(np.arange(6.0).reshape(2, 3), stop_gradient=False)
    picked = x.gather([2, 0, 2], 1)
    assert picked.tolist() == [[2, 0, 2], [5, 3, 5]]
    assert dpt.grad(picked, x, picked.detach())[0].tolist() == [[0, 0, 4], [3, 0, 10]]


def test_triangles_keep_their_type():
    for x in (np.ones((2, 3), bool), np.full((4, 2, 3), np.inf), np.ones((3, 2), "int8")):
        assert_array_equal(dpt.tril(x, 1).numpy(), np.tril(x, 1), strict=True)
        assert_array_equal(dpt.triu(x, -1).numpy(), np.triu(x, -1), strict=True)


def shares(samples):
    return np.bincount(samples.reshape(-1), minlength=len(WEIGHTS)) / samples.size


def test_multinomial_follows_the_weights():
    dpt.seed(0)
    rows, chances = np.tile(WEIGHTS, (20_000, 1)), WEIGHTS / WEIGHTS.sum()
    ordered = dpt.multinomial(rows, 4).numpy()
    assert (np.sort(ordered) == np.flatnonzero(WEIGHTS)).all()
    odds = chances / (1 - chances)
    assert_allclose(shares(ordered[:, 1]), chances * (odds.sum() - odds), 0.06)
    for drawn in (dpt.multinomial(WEIGHTS, 20_000, True), dpt.multinomial(rows), ordered[:, 0]):
        assert_allclose(shares(np.asarray(drawn)), chances, 0.06)  # and 0 is exactly 0


def test_randperm_and_bernoulli_are_fair():
    dpt.seed(0)
    order = dpt.randperm(8000, "int16").numpy()
    assert_array_equal(np.sort(order), np.arange(8000, dtype="int16"), strict=True)
    assert_allclose(shares(order[:4000] // 1000), 1 / 8, 0.1)
    tosses = dpt.bernoulli(np.tile(WEIGHTS / 5, (20_000, 1)))
    assert_allclose(tosses.mean(0), WEIGHTS / 5, 0.06)


@pytest.mark.parametrize("rows", [2, 7])
def test_three_workers_draw_the_same_in_their_own_rows(monkeypatch, rows):
    def draw(weights):
        dpt.seed(5)
        drawn = [dpt.multinomial(weights, *how) for how in [(1,), (3,), (9, True)]]
        drawn.append(dpt.bernoulli(weights / 5))
        return [(x * dpt.arange(x.size).reshape(x.shape)).sum() for x in drawn]

    monkeypatch.setenv("CPU_NUM", "3")
    weights, step = np.tile(WEIGHTS, (rows, 1)), dpt.data_parallel(draw)
    assert [x.item() for x in step(weights)] == [x.item() for x in draw(weights)]
    assert "gather" not in step.explain()


def test_three_workers_shuffle_the_whole_batch(monkeypatch):
    def shuffled(x):
        dpt.seed(5)
        return dpt.gather(x, dpt.randperm(x.shape[0]))

    monkeypatch.setenv("CPU_NUM", "3")
    x = np.arange(7)
    assert dpt.data_parallel(shuffled)(x).tolist() == shuffled(x).tolist() != x.tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dpt.multinomial([1.0, -2]), DataError, "a weight is -2"),
        (lambda: dpt.multinomial([1.0, np.nan]), DataError, "a weight is nan"),
        (lambda: dpt.multinomial([[1.0, 1], [0, 0]]), DataError, "has 0 weights above 0"),
        (lambda: dpt.multinomial(WEIGHTS, 5), DataError, "has 4 weights .* needs 5"),
        (lambda: dpt.multinomial(np.ones((1, 2, 3))), ValueError, r"not shape \[1, 2, 3\]"),
        (lambda: dpt.bernoulli([0.5, 2]), DataError, "the chance 2"),
        (lambda: dpt.randperm(129, "int8"), ValueError, "holds 0 to 128, not int8"),
        (lambda: dpt.randperm(2050, "float16"), ValueError, "holds 0 to 2049"),
        (lambda: dpt.topk(WEIGHTS, 9), ValueError, r"of \[8\], not 9"),
        (lambda: dpt.gather(WEIGHTS, [8]), DataError, "Index 8 is outside"),
        (lambda: dpt.gather(WEIGHTS, [[0, 1]]), ValueError, r"\[1, 2\] into \[8\]"),
        (lambda: dpt.take_along_axis(WEIGHTS, [-9], 0), DataError, "Index -9 is outside"),
        (lambda: dpt.take_along_axis(np.eye(3), [[0], [1]], 1), ValueError, r"\[2, 1\].*\[3, 3\]"),
        (lambda: dpt.tril(WEIGHTS), ValueError, r"shape \[8\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
