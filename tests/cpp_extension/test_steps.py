"""Custom ops in steps: with helper processes, launched, and in the examples."""

import json
import os
import runpy

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import dpt
from dpt.cpp_extension.library import _LibraryOp
from dpt.static import ExecutionStrategy
from tests import jobs, plans
from tests.cpp_extension import cases
from tests.cpp_extension.declared import EXAMPLES, in_cpp


@pytest.mark.parametrize("case", cases.CASES)
def test_with_helper_processes(ops, case, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    case(ops)


@pytest.mark.parametrize(
    "settings",
    [{"micro_batches": 2}, {"exec_strategy": ExecutionStrategy(use_compiled_plan=False)}],
    ids=["micro-batches", "array kernels"],
)
def test_other_ways_to_run(ops, settings, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    cases.row_wise_ops_stay_sharded(ops, **settings)
    cases.a_failure_in_one_shard_stops_the_step_everywhere(ops, **settings)


def test_bitwise_mode(ops, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "8")
    cases.row_wise_ops_stay_sharded(ops)
    cases.a_failure_in_one_shard_stops_the_step_everywhere(ops)


@pytest.mark.slow
def test_launched():
    assert jobs.run([cases.__file__], 2, "mpi").stdout.count("all hold") >= 1


def test_a_compiled_step_calls_the_kernel_without_python(monkeypatch):
    monkeypatch.setattr(_LibraryOp, "_run", None)
    step = dpt.data_parallel(lambda x: in_cpp().relu2(x.t()))
    np.testing.assert_array_equal(step(cases.X), np.maximum(cases.X.T, 0))


def test_a_step_is_traced_once(ops):
    traces = []
    step = dpt.data_parallel(lambda x: traces.append(1) or ops.relu2(x))
    for _ in range(3):
        step(cases.X)
    assert len(traces) == 1


def test_ops_pass_the_public_checks(ops):
    inputs = [cases.X, cases.X[0]]
    dpt.testing.check_grad(lambda x, w: ops.weigh(x, w, 0.5)[:2], inputs)


SCRIPT = """
import numpy as np
import dpt

factor = 2

@dpt.cpp_extension.python_op("(x) -> y", row_wise=True)
def times(xp, x):
    return factor * x

step = dpt.data_parallel(lambda x: times(x))
print(step(np.arange(4.0)).tolist())
factor = 3
print(step(np.arange(4.0)).tolist())
"""


def test_helpers_learn_an_op_of_the_main_script_and_what_it_reads():
    job = jobs.run(["-c", SCRIPT], 2, "cpu_num")
    assert job.stdout.splitlines() == ["[0.0, 2.0, 4.0, 6.0]", "[0.0, 3.0, 6.0, 9.0]"]


def test_helpers_learn_an_op_of_a_notebook_and_its_edited_cell(tmp_path):
    variables = {"CPU_NUM": "2", "PYTHONPATH": str(jobs.ROOT), "IPYTHONDIR": str(tmp_path)}
    manager, client = start_new_kernel(env=os.environ | variables, cwd=tmp_path)
    printed = []
    try:
        for cell in (SCRIPT, SCRIPT.replace("factor * x", "factor + x")):
            client.execute_interactive(
                cell, output_hook=lambda x: printed.append(x["content"].get("text", "")), timeout=60
            )
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    lines = [json.loads(line) for line in "".join(printed).splitlines()]
    assert lines == [[0, 2, 4, 6], [0, 3, 6, 9], [2, 3, 4, 5], [3, 4, 5, 6]]


def test_relu2_gives_exactly_the_built_in_losses_on_mnist():
    lines = jobs.run([EXAMPLES / "relu2_mnist.py"], 2, "cpu_num").stdout.splitlines()
    custom, built_in = ([float(x.split()[i].rstrip(",")) for x in lines] for i in (3, 5))
    assert len(custom) == 20
    assert custom == built_in
    assert custom[-1] < custom[0] / 2


def test_the_example_with_optional_inputs(capsys):
    runpy.run_path(EXAMPLES / "optional_add.py")
    assert capsys.readouterr().out.splitlines() == [
        "custom_add(x) = [2.0, 4.0], with gradient [2.0, 2.0]",
        "custom_add(x, y) = [11.0, 22.0], with gradient [1.0, 1.0]",
        "custom_add_vec(x) = [2.0, 4.0], with gradient [2.0, 2.0]",
        "custom_add_vec(x, [y, y]) = [21.0, 42.0], with gradient [1.0, 1.0]",
    ]


def test_the_check_on_an_op_does_not_make_micro_batches_keep_their_activations(ops):
    layers = [dpt.nn.Linear(32, 32) for _ in range(4)]
    optimizer = dpt.optimizer.SGD(0.1, [x for layer in layers for x in layer.parameters()])

    def train(x, labels):
        for layer in layers:
            x = ops.relu2(layer(x))
        optimizer.minimize(dpt.nn.functional.cross_entropy(x, labels))
        optimizer.clear_grad()

    def scratch_bytes(micro_batches):
        step = dpt.data_parallel(train, micro_batches=micro_batches)
        step(np.ones((4096, 32), "float32"), np.zeros(4096, "int64"))
        return plans.plan_of(step).memory.scratch_bytes

    assert scratch_bytes(8) < scratch_bytes(1) / 2.5
