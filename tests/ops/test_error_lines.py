"""However an op is run, bad input to it leads to the user's line, and changes no state."""

import traceback

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.nn import functional as F

X, IDS = np.random.default_rng(0).random((5, 4), np.float32), np.array([0, 1, 2, 1, 9])
PLAIN = static.ExecutionStrategy(use_compiled_plan=False)
CASES = {
    "rows": (lambda x, ids: x[ids, 0], r"Index 9 is outside .* shape \[(5|-1), 4\]"),
    "write": (lambda x, ids: x.__setitem__((0, ids), 1.0) or x, r"Index 9 .* \[(5|-1), 4\]"),
    "position": (lambda x, ids: x[1, 7], r"Index 7 is outside axis 1 of shape \[(5|-1), 4\]"),
    "along": (lambda x, ids: x.take_along_axis(ids[:, None], 1), "Index 9"),
    "id": (lambda x, ids: F.embedding(ids, dpt.ones([3, 2])) * x.sum(), "Id 9"),
    "label": (lambda x, ids: F.cross_entropy(x, ids), "Label 9"),
    "repeats": (lambda x, ids: x.tile([ids[4] - 20, 1]), "must not be negative"),
    "broadcast": (lambda x, ids: x + dpt.ones([3, 4]), "do not broadcast"),
    "empty": (lambda x, ids: x[7:].argmax(0) * x.sum(), "no elements"),
}
WAYS = ["eager", "step", "shards", "untraced", "pool", "static", "compiled"]


@pytest.mark.parametrize("way", WAYS)
def test_the_line_is_named(way, monkeypatch):
    if way in ("shards", "compiled"):
        monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    if way == "pool":
        monkeypatch.setenv("CPU_NUM", "3")
    if is_static := way in ("static", "compiled"):
        dpt.enable_static()
    norm = nn.BatchNorm1D(4)
    optimizer = dpt.optimizer.SGD(0.1, parameters=norm.parameters())
    if is_static:
        static.Executor().run(static.default_startup_program())

    def train(function, x, ids):
        optimizer.minimize(function(norm(x), ids).sum())

    def run(function):
        if way == "eager":
            return function(dpt.to_tensor(X), dpt.to_tensor(IDS))
        if not is_static:
            options = {"trace": False} if way == "untraced" else {"exec_strategy": PLAIN}
            return dpt.data_parallel(train, **options)(function, X, IDS)
        with static.program_guard(program := static.Program()):
            x, ids = static.data("x", [-1, 4]), static.data("ids", [-1], "int64")
            result = function(norm(x), ids)
        if way == "compiled":
            program = static.CompiledProgram(program).with_data_parallel(exec_strategy=PLAIN)
        return static.Executor().run(program, {"x": X, "ids": IDS}, [result])

    before = [x.tolist() for x in norm.state_dict().values()]
    for function, message in CASES.values():
        with pytest.raises((ValueError, IndexError), match=message) as caught:
            run(function)
        frames = [f"{x.filename}:{x.lineno})" for x in traceback.extract_tb(caught.tb)]
        line = f"{__file__}:{function.__code__.co_firstlineno})"
        assert line in frames or str(caught.value).count(line) == 1, message
        assert [x.tolist() for x in norm.state_dict().values()] == before
