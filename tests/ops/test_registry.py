"""Walks the registry, so that a new op is covered by declaring its samples."""

import dataclasses

import numpy as np
import pytest

from dpt.ir.op import REGISTRY, Cut, Linear, Type
from dpt.ir.placement import PARTIAL
from dpt.ir.structural import CONSTANT
from tests import jobs
from tests.ops import checkers

OPS = [op for op in REGISTRY.values() if op.kernel and op is not CONSTANT]
FLOATS = ["float32", "float64", "float16"]


def every_op(condition=lambda op: True):
    return pytest.mark.parametrize("op", list(filter(condition, OPS)), ids=repr)


@every_op()
def test_inferred_type_is_the_kernels(op):
    assert op.samples
    checkers.check_type(op)


@every_op(lambda op: op.gradients or op.pullback)
def test_gradients_match_finite_differences(op):
    checkers.check_gradients(op)


@every_op(lambda op: op.cuts)
def test_pieces_of_each_cut_make_the_whole(op):
    checkers.check_cuts(op)


@every_op(lambda op: op.linear)
def test_linear_ops_are_linear(op):
    checkers.check_linearity(op)


# An effect has no result to compare; test_checks.py covers what it does.
@every_op(lambda op: not op.effect)
def test_each_mode_and_place_matches_eager(op):
    checkers.check_modes(op, FLOATS, ["eager", "static", "step"])
    checkers.check_modes(op, ["float64"], ["sharded"])


@every_op(lambda op: not op.effect)
def test_three_workers_match_eager(op, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    report = checkers.check_workers(op)
    assert report.startswith("3 workers")
    if op.elementwise:
        assert "rows dealt 2 + 2 + 1" in report


@pytest.fixture
def altered():
    """Makes a copy of an op with some rules replaced, which is registered for this test only."""

    def alter(name, **rules):
        return dataclasses.replace(REGISTRY[name], name="altered", **rules)

    yield alter
    REGISTRY.pop("altered", None)


def compiled(op):
    checkers.check_modes(op, ["float32"], ["step"])


WRONG_RULES = {
    "shape": (checkers.check_type, "exp", {"infer": lambda x: Type((*x.shape, 1), x.dtype)}),
    "dtype": (checkers.check_type, "exp", {"infer": lambda x: Type(x.shape, np.dtype("f4"))}),
    "view": (checkers.check_type, "exp", {"view": True}),
    "gradient": (checkers.check_gradients, "exp", {"gradients": [lambda g, y, x: g * y * 1.0001]}),
    "gradient without g": (checkers.check_gradients, "exp", {"gradients": [lambda g, y, x: y]}),
    "joined cut": (checkers.check_cuts, "cumsum", {"cuts": lambda *_, **__: [Cut((0,), 0)]}),
    "summed cut": (
        checkers.check_cuts,
        "max",
        {"cuts": lambda y, x, axes: [Cut((axes[0],), PARTIAL)]},
    ),
    "equal cut": (checkers.check_cuts, "sum", {"cuts": lambda y, x, axes: [Cut((axes[0],), None)]}),
    "jointly": (checkers.check_linearity, "multiply", {"linear": Linear.JOINTLY}),
    "in each": (checkers.check_linearity, "divide", {"linear": Linear.IN_EACH}),
    "in first": (checkers.check_linearity, "add", {"linear": Linear.IN_FIRST}),
    "expression": (compiled, "exp", {"expression": "exp(x) * 1.0001f"}),
}


@pytest.mark.parametrize(("check", "name", "rules"), WRONG_RULES.values(), ids=WRONG_RULES)
def test_checkers_reject_a_wrong_rule(altered, check, name, rules):
    op = altered(name, **rules)
    with pytest.raises(AssertionError):
        check(op)


def test_three_workers_expose_a_wrong_cut(tmp_path):
    """In a job of its own, since helpers know an op only by its name in their own registry."""
    script = tmp_path / "wrong.py"
    script.write_text(
        "import dataclasses\n"
        "from dpt.ir.op import REGISTRY, Cut\n"
        "from tests.ops.checkers import check_workers\n"
        "cuts = lambda *inputs, **attrs: [Cut((0,), 0)]\n"
        "wrong = dataclasses.replace(REGISTRY['cumsum'], name='wrong', cuts=cuts)\n"
        "check_workers(wrong)\n"
    )
    job = jobs.run([script], workers=3, check=False)
    assert job.returncode != 0
    assert "elements differ by more than" in job.stdout + job.stderr
