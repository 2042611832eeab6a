"""Labels and indices that are out of range, and other bad input to losses."""

import functools

import numpy as np
import pytest

import dpt
from dpt.nn import functional as F

USES = {
    "label": (lambda table, ids: F.cross_entropy(dpt.ones([5, 1]) * table, ids), "Label"),
    "one_hot": (lambda table, ids: F.one_hot(ids, 3) * table, "Label"),
    "index": (lambda table, ids: table[ids], "Index"),
}


@pytest.mark.parametrize("workers", [0, 1, 3], ids=["eager", "compiled", "sharded"])
@pytest.mark.parametrize("use", USES)
def test_a_value_out_of_range_is_named_and_changes_nothing(monkeypatch, workers, use):
    function, noun = USES[use]
    table = dpt.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)

    def update(ids):
        (gradient,) = dpt.grad(function(table, ids), table)
        table.set_value(table - gradient)

    if workers:
        monkeypatch.setenv("CPU_NUM", str(workers))
        update = dpt.data_parallel(update)
    for bad in (3, -4, 2**40):
        with pytest.raises(ValueError, match=f"{noun} {bad} is out"):
            update(np.array([0, 1, 2, 0, bad]))
        assert table.tolist() == [1, 2, 3]
    update(np.array([0, 1, 2, 0, 0]))
    assert table.tolist() != [1, 2, 3]


@pytest.mark.parametrize(
    ("label", "options", "error", "message"),
    [
        ([0, 1, 2], {}, ValueError, r"labels of shape \[2\], not \[3\]"),
        ([[0, 1, 0], [1, 0, 0]], {}, ValueError, r"labels of shape \[2, 1\]"),
        ([0.0, 1.0], {}, TypeError, "soft_label=True"),
        ([0, 1], {"soft_label": True}, ValueError, r"labels of shape \[2, 3\]"),
        ([0, 1], {"weight": [1.0, 2.0]}, ValueError, "each of the 3 classes"),
        ([0, 1], {"reduction": "average"}, ValueError, "'average'"),
    ],
)
def test_cross_entropy_names_bad_arguments(label, options, error, message):
    with pytest.raises(error, match=message):
        F.cross_entropy(dpt.zeros([2, 3]), label, **options)


def test_a_column_is_not_compared_with_a_row():
    with pytest.raises(ValueError, match="every row with every other"):
        F.mse_loss(dpt.zeros([4, 1]), dpt.zeros([4]))
    dpt.enable_static()
    with pytest.raises(ValueError, match="every row with every other"):
        F.mse_loss(dpt.static.data("x", [-1, 1]), dpt.static.data("y", [-1]))


@pytest.mark.parametrize("reduce", [dpt.max, dpt.min, dpt.median])
def test_a_fed_axis_that_turns_out_empty_has_no_extreme(reduce):
    dpt.enable_static()
    with dpt.static.program_guard(main := dpt.static.Program()):
        result = reduce(dpt.static.data("x", [-1, 2]), 0)
    for program in (main, dpt.static.CompiledProgram(main)):
        run = functools.partial(dpt.static.Executor().run, program, fetch_list=[result])
        assert run({"x": np.float32([[1, 2]])})[0].tolist() == [1, 2]
        with pytest.raises(ValueError, match=r"no elements on that axis.*test_checks\.py"):
            run({"x": np.zeros((0, 2), "float32")})
