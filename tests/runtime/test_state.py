"""Optimizer state that a step has sharded comes back whole wherever a user can reach it."""

import copy

import numpy as np
import pytest

import dpt
from dpt import static

X = np.arange(12, dtype="float32").reshape(3, 4)
REDUCE = static.BuildStrategy(reduce_strategy=static.BuildStrategy.ReduceStrategy.Reduce)


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")


def trained():
    weight = dpt.to_tensor(np.zeros(4, "float32"), stop_gradient=False)
    optimizer = dpt.optimizer.Momentum(0.1, 0.5, [weight])
    dpt.data_parallel(lambda x: optimizer.minimize((x @ weight).sum()), build_strategy=REDUCE)(X)
    return optimizer


def test_a_read_starts_no_collective():
    (velocity,) = trained()._slots.values()
    with pytest.raises(AssertionError, match="gathered before it is read"):
        velocity._storage().read()


@pytest.mark.parametrize("through", [lambda optimizer: optimizer, copy.deepcopy])
def test_an_optimizer_gathers_its_state(through):
    (entry,) = through(trained()).state_dict()["parameters"]
    assert entry["state"]["velocity"].tolist() == X.sum(0).tolist()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.numpy(),
        lambda x: (x * 1).numpy(),
        lambda x: np.array(static.global_scope().find_var(x.name).get_tensor()),
    ],
)
def test_a_program_gathers_its_state(read):
    dpt.enable_static()
    loss = static.nn.fc(static.data("x", [-1, 4]), 1, bias_attr=False).sum()
    dpt.optimizer.Momentum(0.1, 0.5).minimize(loss)
    program, executor = static.default_main_program(), static.Executor()
    executor.run(static.default_startup_program())
    executor.run(static.CompiledProgram(program, REDUCE), {"x": X})
    (name,) = (name for name in program.state_dict("param"))
    velocity = program.block(0).var(f"{name}_velocity_0")
    dpt.disable_static()
    assert read(velocity).ravel().tolist() == X.sum(0).tolist()
