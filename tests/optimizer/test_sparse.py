import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.compiler.specialize import prune
from tests.optimizer import tables

PADDLE = json.loads(Path(__file__).with_name("paddle_tables.json").read_text())


def lazy_adam():
    """Paddle's sparse Adam corrects the bias one update ahead of its dense one, so is no oracle."""
    table, (mean, square) = np.sin(np.arange(14)).reshape(7, 2), np.zeros((2, 7, 2))
    for t, ids in enumerate(tables.BATCHES, 1):
        for row, count in zip(*np.unique(ids, return_counts=True), strict=True):
            gradient = count * (table[row] - 2) / len(ids)
            mean[row] = 0.9 * mean[row] + 0.1 * gradient
            square[row] = 0.999 * square[row] + 0.001 * gradient**2
            table[row] -= 0.1 * mean[row] / (1 - 0.9**t) / np.sqrt(square[row] / (1 - 0.999**t))
    return table.ravel()


def static_program(case):
    dpt.enable_static()
    table, optimizer, loss_of = tables.build(dpt, case, sparse=True)
    optimizer.minimize(loss_of(dpt.static.data("ids", [-1], "int64")))
    return table, dpt.static.default_main_program()


def static(case, reduce="AllReduce"):
    table, program = static_program(case)
    strategy, executor = dpt.static.BuildStrategy(), dpt.static.Executor()
    strategy.reduce_strategy = getattr(strategy.ReduceStrategy, reduce)
    executor.run(dpt.static.default_startup_program())
    compiled = dpt.static.CompiledProgram(program, strategy)
    for ids in tables.BATCHES:
        executor.run(compiled, {"ids": ids})
    return table.weight.numpy().ravel()


WAYS = {
    "eager": lambda case: tables.train(dpt, case, sparse=True),
    "decorated": lambda case: tables.train(dpt, case, dpt.data_parallel, sparse=True),
    "static": static,
    "reduce": lambda case: static(case, "Reduce"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", tables.CASES)
def test_tables_match_paddle(case, way, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    expected = lazy_adam() if case == "lazy_adam" else PADDLE[case]
    assert_allclose(WAYS[way](case), expected, rtol=1e-5)


@pytest.mark.parametrize("case", tables.CASES)
def test_only_dense_updates_compute_on_the_whole_table(case):
    _, program = static_program(case)
    operations = prune(program._recorder.program)
    whole = {x.type for x in operations if x.outputs and x.output.shape == (7, 2)}
    assert (whole == {"load", "put_rows"}) != case.startswith("dense")


def test_the_padding_row_starts_and_stays_at_zero():
    table = dpt.nn.Embedding(3, 2, padding_idx=-1, sparse=True)
    before = table.weight.numpy()
    dpt.optimizer.SGD(1, table.parameters()).minimize(table(np.array([0, 2])).sum())
    assert_allclose(table.weight.numpy(), [before[0] - 1, before[1], [0, 0]])


def test_a_step_can_overwrite_a_sparse_gradient_that_it_captured():
    table = dpt.nn.Embedding(4, 2, sparse=True)
    table(np.array([1, 1])).sum().backward()
    gradient, before = table.weight.grad, table.weight.numpy()
    dpt.data_parallel(lambda: gradient.scale_(0.25))()
    dpt.optimizer.SGD(1.0, parameters=table.parameters()).step()
    np.testing.assert_allclose((before - table.weight.numpy())[:, 0], [0, 0.5, 0, 0], 1e-6)
