import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from tests.ops.checkers import check_derivatives

SIZES = {"b": 5, "h": 2, "q": 3, "k": 4, "d": 2, "A": 3, "1": 1, "0": 0}
# An operand's shape is that of its term, unless it is given after the equation.
BY_ROW = [
    "bqhd,bkhd->bhqk",
    "bhqk, bkhd -> bqhd",
    "dk,bqd->bqk",
    "hdk,bhd,kq->bhq",
    "bqd,bqk->dk",
    "bq,bk->bqk",
    "bq,bq,bq->",
    "bqq->bq",
    "bqk->kb",
    "...qd,...dk->...qk bhqd,hdk",
    "bqd,bdk->bk bq1,bdk",
]
OTHERS = [
    "qq",
    "qA",
    "qk,kd",
    "qkq,k",
    ",q->q",
    "q...,...->... q1h,kh",
    "qk,kd q0,0d",
    "qk,qk->kq 1k,q1",
]


def case(text, dtype="float64"):
    equation, *given = text.replace(", ", ",").replace(" -> ", "->").split()
    terms = (given or equation.split("->"))[0].split(",")
    random = np.random.default_rng(0)
    arrays = [np.asarray(random.uniform(-3, 3, [SIZES[a] for a in term]), dtype) for term in terms]
    return text.removesuffix("".join(given)), arrays


@pytest.mark.parametrize("text", BY_ROW + OTHERS)
def test_values_match_numpy(text):
    equation, arrays = case(text)
    expected = np.einsum(equation, *arrays)
    assert_allclose(dpt.einsum(equation, *arrays).numpy(), expected, 1e-12, strict=True)
    equation, arrays = case(text, "int32")
    expected = np.einsum(equation, *arrays)
    assert_array_equal(dpt.einsum(equation, *arrays).numpy(), expected, strict=True)


def test_gradients_match_finite_differences():
    equation, arrays = case("qdq,dk,k->q")
    check_derivatives(lambda *xs: dpt.einsum(equation, *xs), arrays, [0, 1, 2])


def test_rows_stay_with_their_workers_in_both_passes(monkeypatch):
    cases = list(map(case, BY_ROW))

    def body(batches):
        found = []
        for (equation, arrays), batch in zip(cases, batches, strict=True):
            dealt = iter(batch)
            xs = [next(dealt) if len(x) == SIZES["b"] else x for x in arrays]
            xs = [dpt.to_tensor(x, stop_gradient=False) for x in xs]
            loss = dpt.einsum(equation, *xs).sin().sum()
            found += [loss, *(g.square().sum() for g in dpt.grad(loss, xs))]
        return found

    monkeypatch.setenv("CPU_NUM", "3")
    batches = [tuple(x for x in arrays if len(x) == SIZES["b"]) for _, arrays in cases]
    step = dpt.data_parallel(body)
    assert_allclose(step(batches), body(batches), 1e-11)
    assert "2 + 2 + 1" in step.explain()
    assert "gather" not in step.explain()


def test_the_order_of_operands_does_not_decide_the_memory():
    x = np.ones((2000, 2))
    tracemalloc.start()
    total = dpt.einsum("ia,jb,ij->ab", x, x, np.ones((1, 2000)))
    chain = dpt.einsum("ia,ja,jb->ib", x, x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total[0, 0].item(), chain[0, 0].item()) == (2000**2, 4000)
    assert peak < 2000**2


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk->ik", r"j has the sizes 3 and 2. The shapes are \[\[2, 3\], \[2, 3\]\]"),
        ("ii,jk", "i has the sizes 2 and 3"),
        ("ij", "a term for each operand"),
        ("i,jk", "a letter for each axis"),
        ("ijk...,jk", "a letter for each axis"),
        ("ij,i1", "must be letters"),
        ("ij,ij->i->j", "must be letters"),
        ("ij,ij->k", "only its operands' letters"),
        ("ij,ij->ii", "once each"),
        ("...j,ij->j", "needs a '...' too"),
    ],
)
def test_a_bad_equation_is_explained(equation, message):
    with pytest.raises(ValueError, match=message):
        dpt.einsum(equation, np.ones((2, 3)), np.ones((2, 3)))


@pytest.mark.parametrize("equation", ["ij,ij->", "ii,jk->k"])
def test_fed_sizes_are_compared_label_by_label(equation):
    dpt.enable_static()
    result = dpt.einsum(equation, *(dpt.static.data(name, [-1, -1]) for name in "xy"))

    def run(*shapes):
        feed = {name: np.ones(shape, "float32") for name, shape in zip("xy", shapes, strict=True)}
        return dpt.static.Executor().run(feed=feed, fetch_list=[result])[0]

    assert_array_equal(run((2, 2), (2, 2)), np.einsum(equation, *np.ones((2, 2, 2))))
    with pytest.raises(ValueError, match="do not fit"):
        run((2, 3), (3, 2))
