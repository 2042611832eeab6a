"""Strategies, micro-batches and trace=False change how a step runs, and not what it gives."""

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.runtime.state import state_store
from dpt.static import BuildStrategy, ExecutionStrategy
from tests import jobs, plans
from tests.compiler import cases
from tests.compiler.programs import named


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("setting", cases.SETTINGS)
@pytest.mark.parametrize("model", cases.MODELS)
def test_agrees_with_eager_code(model, setting, workers, monkeypatch):
    monkeypatch.setenv("CPU_NUM", str(workers))
    if model == "contrastive" and "micro" in setting:
        with pytest.raises(ValueError, match=r"cases.py:\d+: .*Remove micro_batches"):
            cases.check(model, **cases.SETTINGS[setting])
    else:
        cases.check(model, **cases.SETTINGS[setting])


@pytest.mark.slow
@pytest.mark.parametrize(("way", "workers"), [("shm", 3), ("mpi", 2)])
def test_launched_workers_agree_with_eager_code(way, workers):
    assert jobs.run([cases.__file__], workers, way).stderr.count("agreed") == workers


def deep_step(**settings):
    model = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(32, 32), nn.Tanh())))
    optimizer = dpt.optimizer.Momentum(0.1, parameters=model.parameters())

    def step(x):
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return dpt.data_parallel(step, **settings), step, model


def plan_of(**settings):
    step = deep_step(**settings)[0]
    step(np.ones((4096, 32), "float32"))
    return plans.plan_of(step), plans.step_of(step)


def test_each_choice_changes_the_plan(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    plain, _ = plan_of()
    wasteful, _ = plan_of(build_strategy=BuildStrategy(memory_optimize=False))
    micro, _ = plan_of(micro_batches=8)
    small, _ = plan_of(build_strategy=BuildStrategy(bucket_size_mb=4096 / 2**20))
    reference, _ = plan_of(exec_strategy=ExecutionStrategy(use_compiled_plan=False))
    assert wasteful.memory.scratch_bytes > 2 * plain.memory.scratch_bytes
    assert micro.memory.scratch_bytes < plain.memory.scratch_bytes / 2.5
    assert len(named(plain.program, "all_reduce")) == 1 < len(named(small.program, "all_reduce"))
    assert named(plain.program, "fused")
    assert not named(reference.program, "fused")


def test_reduce_keeps_half_of_the_optimizer_state_on_each_of_two_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    _, step = plan_of(build_strategy=cases.REDUCE)
    assert len(step.sharded_state) == 8
    for storage in map(step.state.get, step.sharded_state):
        assert not storage._buffers and not storage._snapshots
        (part,) = state_store._entries[storage].shards.values()
        assert part.buffer().size == np.prod(storage.shape) / 2


def test_scattered_state_comes_back_for_other_ways_of_running(monkeypatch):
    x = np.linspace(-1, 1, 5 * 32).reshape(5, 32)
    dpt.set_default_dtype("float64")
    results = []
    for is_mixed in (False, True):
        dpt.seed(0)
        reduced, eager, model = deep_step(build_strategy=cases.REDUCE)
        replicated = dpt.data_parallel(eager)
        runs = [reduced, eager, reduced, replicated, reduced, reduced, reduced, replicated]
        for run, workers in zip(runs, "22222312", strict=True):
            monkeypatch.setenv("CPU_NUM", workers)
            (run if is_mixed else eager)(x)
        results.append(model[0].weight.numpy())
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_micro_batches_weigh_tokens_and_not_pieces():
    scores = np.log(np.full((4, 3, 2), [1.0, 0.0]) + 1e-300)
    scores[0, 0] = np.log([np.exp(-4), 1 - np.exp(-4)])
    labels = np.array([[0, -100, -100], [0, 0, 0], [-100] * 3, [-100] * 3])
    step = dpt.data_parallel(F.cross_entropy, micro_batches=4)
    assert float(step(scores, labels)) == pytest.approx(1)


def test_an_untraced_step_follows_its_data():
    weight = dpt.to_tensor([1.0], stop_gradient=False)
    optimizer = dpt.optimizer.SGD(1.0, parameters=[weight])

    @dpt.data_parallel(trace=False)
    def step(x, scale):
        y = (weight * x)[x > 0]
        loss = y.sum() if y.mean() > 2 and scale > 0 else -y.sum()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        F.one_hot(x.astype("int64").abs(), 10)
        return loss

    assert float(step(np.array([-1, 3, 5.0]), 0.5)) == 8
    assert float(step(np.array([1, 1, 0.0]), 0.5)) == 14
    assert float(weight) == -5
    with pytest.raises(ValueError, match="Label 11"):
        step(np.array([11.0]), 0.5)
    assert float(weight) == -5
    assert weight.grad.tolist() == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batches": 0}, "at least 1"),
        ({"micro_batches": 2, "trace": False}, "need a trace"),
        ({"build_strategy": BuildStrategy(reduce_strategy="Reduce")}, "ReduceStrategy"),
        ({"build_strategy": BuildStrategy(bucket_size_mb=-1)}, "negative"),
        ({"build_strategy": cases.SHARDED, "micro_batches": 2}, "one or the other"),
        ({"exec_strategy": BuildStrategy()}, "ExecutionStrategy"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dpt.data_parallel(**settings)


def test_an_unknown_strategy_field_is_refused():
    with pytest.raises(AttributeError):
        BuildStrategy().fuse_all_reduce_ops = True


def test_untraced_workers_with_different_programs_change_nothing(tmp_path):
    script = tmp_path / "differ.py"
    script.write_text(
        "import numpy as np, pytest, dpt\n"
        "w = dpt.to_tensor([1.0], stop_gradient=False)\n"
        "sgd = dpt.optimizer.SGD(0.1, [w], weight_decay=1 + dpt.distributed.get_rank())\n"
        "step = dpt.data_parallel(lambda x: sgd.minimize((w * x).sum()), trace=False)\n"
        "with pytest.raises(ValueError, match='steps differ'):\n"
        "    step(np.ones(4))\n"
        "print('weight', float(w))\n"
    )
    assert jobs.run([script], 2).stdout.count("weight 1.0") == 2


def test_a_sparse_update_is_one_loop_over_the_rows_in_place():
    words = nn.Embedding(1000, 8, sparse=True)
    optimizer = dpt.optimizer.Adagrad(0.1, parameters=words.parameters())
    step = dpt.data_parallel(
        lambda ids: optimizer.minimize(words(ids).sum()) and optimizer.clear_grad()
    )
    step(np.array([3, 5, 3]))
    plan = plans.plan_of(step)
    (update,) = (operation for operation in plan.program if "tables" in operation.attrs)
    assert [value in plan.memory.state for value in update.outputs] == [True, True]
    assert plan.memory.scratch_bytes < 1000 * 8
