"""Ops with several results, whose gradients come from one rule."""

import numpy as np
import pytest

import dpt
from dpt.ir.op import Cut, Op, Type
from dpt.ir.placement import PARTIAL
from dpt.tensor.dispatch import apply_all
from tests import jobs
from tests.ops.checkers import check_derivatives


def pullback(gs, results, x):
    squares, _, totals = (0 if g is None else g for g in gs)
    return [2 * x * squares + totals]


@pytest.fixture
def trio():
    op = declare()
    yield op
    del dpt.ir.op.REGISTRY[op.name]


def declare():
    """Squares and signs by row, and totals over the rows."""
    return Op(
        "trio",
        lambda x: [
            Type(x.shape, x.dtype),
            Type(x.shape, np.dtype(bool)),
            Type(x.shape[1:], x.dtype),
        ],
        lambda xp, x: [x * x, x > 0, x.sum(0)],
        cuts=lambda results, x: [Cut((0,), (0, 0, PARTIAL))],
        several=True,
        pullback=pullback,
    )


X = np.arange(15.0).reshape(5, 3) - 6


@pytest.mark.parametrize("pick", [lambda r: r[0], lambda r: r[2], lambda r: r[0] * r[2] * r[1]])
def test_gradients_through_some_or_all_results(trio, pick):
    check_derivatives(lambda x: pick(apply_all(trio, x)), [X], [0])


def check_step(op):
    @dpt.data_parallel
    def step(x):
        x.stop_gradient = False
        squares, signs, totals = apply_all(op, x)
        return signs, totals, dpt.grad(squares.sum() + (totals * totals).sum(), x)[0]

    signs, totals, gradient = step(X)
    np.testing.assert_array_equal(signs, X > 0)
    np.testing.assert_array_equal(totals, X.sum(0))
    np.testing.assert_array_equal(gradient, 2 * X + 2 * X.sum(0))
    return step.explain()


def test_each_result_has_its_own_placement():
    script = f"from {__name__} import check_step, declare; check_step(declare())"
    job = jobs.run(["-c", script], workers=2, way="mpiexec")
    assert "rows dealt 3 + 2" in job.stdout
    assert "all_reduce" in job.stdout


def test_each_result_has_a_gradient_in_a_static_program(trio):
    dpt.enable_static()
    x = dpt.static.data("x", [-1, 3], "float64")
    x.stop_gradient = False
    _, _, totals = apply_all(trio, x)
    dpt.static.append_backward((3 * totals).sum())
    fetched = dpt.static.Executor().run(None, {"x": X}, ["x@GRAD", f"{totals.name}@GRAD"])
    assert [gradient.tolist() for gradient in fetched] == [[[3] * 3] * 5, [3] * 3]
