"""`shard_parameters` changes where weights lie, and nothing that a step gives."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.ir.structural import ALL_GATHER, LOOKUP, REDUCE_SCATTER
from dpt.runtime.state import state_store
from tests import jobs, plans
from tests.cuda.machines import STANDIN
from tests.sharded.training import OPTIMIZERS, SHARDED, Run


@pytest.mark.parametrize(
    "optimizer",
    [
        "lazy adam",
        pytest.param("adamw", marks=pytest.mark.slow),
        pytest.param("lamb", marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_result_of_eager_code(optimizer, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    dpt.set_default_dtype("float64")
    eager = Run(None, optimizer)
    eager.step = eager.eager_step
    losses, run = eager.train(), Run(SHARDED, optimizer)
    assert_allclose(run.train(), losses, rtol=1e-9)
    assert_allclose(run.weights(), eager.weights(), rtol=1e-9)

    program = plans.plan_of(run.step).program
    assert len(program.of(LOOKUP)) == 1
    assert not [x for step in program for x in step.outputs if x.shape == (23, 6)]
    matrices = [x for x in [*run.model.parameters(), *run.optimizer._slots.values()] if x.ndim > 1]
    for storage in (x._storage() for x in matrices):
        assert not storage._buffers and not storage._snapshots
        (shard,) = state_store._entries[storage].shards.values()
        assert shard.shape[0] == -(-storage.shape[0] // 3)


@pytest.mark.parametrize("optimizer", [pytest.param(x, marks=pytest.mark.slow) for x in OPTIMIZERS])
def test_bitwise_mode_gives_the_bits_that_it_does_without(optimizer, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "4")
    plain = Run(None, optimizer)
    losses = plain.train()
    for workers in "13":
        monkeypatch.setenv("CPU_NUM", workers)
        run = Run(SHARDED, optimizer)
        assert run.train() == losses
        assert_array_equal(run.weights(), plain.weights())


def test_few_layers_are_ever_whole_at_once(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    blank = nn.initializer.Constant()
    model = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(1100, 1100, blank), nn.ReLU())))
    optimizer = dpt.optimizer.SGD(0.1, model.parameters())

    @dpt.data_parallel(build_strategy=SHARDED)
    def step(x):
        optimizer.minimize(model(x).mean())
        optimizer.clear_grad()

    step(np.ones((2, 1100), "float32"))
    with pytest.warns(RuntimeWarning, match="39 MB of gradients, which every worker then has"):
        dpt.data_parallel(lambda x: model(x).mean().backward(), build_strategy=SHARDED)(
            np.ones((2, 1100), "float32")
        )
    plan, layer_bytes = plans.plan_of(step), 1100 * 1100 * 4
    assert len(plan.program.of(REDUCE_SCATTER)) == 8
    assert len(plan.program.of(ALL_GATHER)) == 8 + 6  # the last is at hand, the first not needed
    assert plan.memory.bucket_bytes < layer_bytes
    assert plan.memory.scratch_bytes < (8 / 2 + 2) * layer_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("way", "workers"), [("mpi", 2), ("shm", 3)])
def test_launched_workers(way, workers, tmp_path):
    job = jobs.run([Path(__file__).with_name("launched_cases.py")], workers, way, cwd=tmp_path)
    assert job.stderr.count("passed") == workers


@pytest.mark.slow
def test_on_gpus():
    job = jobs.run(
        [Path(__file__).with_name("gpu_job.py")],
        2,
        "nccl",
        STANDIN.env(DPT_DEVICE="gpu"),
        timeout=600,
    )
    assert job.stderr.count("passed") == 2


@pytest.mark.slow
def test_a_pool_resumes_what_one_worker_saved(monkeypatch, tmp_path):
    dpt.set_default_dtype("float64")
    losses, first = Run().train(range(4)), Run()
    checkpointer = first.checkpointer(tmp_path)
    first.train(range(2))
    checkpointer.save()
    del checkpointer
    monkeypatch.setenv("CPU_NUM", "3")
    run = Run(SHARDED)
    checkpointer = run.checkpointer(tmp_path)
    for _ in range(2):
        assert checkpointer.restore()
        assert run.model.items.weight._storage().lazy
        assert_allclose(run.train(range(2, 4)), losses[2:], rtol=1e-9)
