"""A run's arrays are freed when it ends, and not when the cycle collector next comes by."""

import gc
import tracemalloc

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.runtime.execution import binding

X = np.ones((2**14, 16), "float32")


@pytest.fixture
def traced_bytes():
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


def untraced_step(folder):
    layer = nn.Linear(16, 16)
    return dpt.data_parallel(lambda x: layer(x).sum(), trace=False)


def loaded_layer(folder):
    dpt.jit.save(nn.Linear(16, 16), str(folder / "model"), [static.InputSpec([None, 16])])
    return dpt.jit.load(str(folder / "model"))


def program(folder):
    dpt.enable_static()
    result, executor = static.data("x", [-1, 16]) * 2, static.Executor()
    return lambda x: executor.run(feed={"x": x}, fetch_list=[result])


@pytest.mark.parametrize("build", [untraced_step, loaded_layer, program])
def test_a_run_keeps_no_values(build, tmp_path, traced_bytes):
    run = build(tmp_path)
    run(X)
    before = traced_bytes()
    run(X)
    assert traced_bytes() - before < X.nbytes / 2


def test_scratch_memory_that_is_outgrown_is_freed(traced_bytes):
    binding._scratch.cache_clear()  # other tests may have left more than enough
    step, larger = dpt.data_parallel(lambda x: x.sum()), np.concatenate([X] * 4)
    step(X[:1])
    before = traced_bytes()
    step(X)
    step(larger)
    assert traced_bytes() - before == pytest.approx(larger.nbytes, abs=X.nbytes / 2)
