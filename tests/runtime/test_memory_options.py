"""No way of saving memory changes a result, and a checkpoint moves between any two of them."""

import itertools

import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.static import BuildStrategy
from tests.compiler import test_random_programs
from tests.sharded.training import SHARDED, Run

pytestmark = pytest.mark.slow

STRATEGIES = {
    "private": None,
    "shared": None,
    "sharded": SHARDED,
    "reduce": BuildStrategy(reduce_strategy=BuildStrategy.ReduceStrategy.Reduce),
    "deferred": BuildStrategy(defer_gradient_sync=True),
    "recomputed": None,
}


def choose(option, workers, monkeypatch):
    monkeypatch.setenv("CPU_NUM", str(workers))
    monkeypatch.setenv("DPT_SHARE_FROM_MB", "0" if option == "shared" else "inf")


def run_with(option, workers, monkeypatch):
    choose(option, workers, monkeypatch)
    run = Run(STRATEGIES[option], "adamw")
    if option == "recomputed":
        forward = run.model.forward
        run.model.forward = lambda *inputs: dpt.recompute(forward, *inputs)
    return run


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
@pytest.mark.parametrize("option", ["shared", "sharded", "deferred", "recomputed"])
def test_random_programs_agree_with_eager_code(option, workers, monkeypatch):
    choose(option, workers, monkeypatch)
    decorate = dpt.data_parallel(build_strategy=STRATEGIES[option])
    call = dpt.recompute if option == "recomputed" else None
    for seed in range(workers - 1, 40, 4):
        expected = test_random_programs.train(seed, lambda step: step)
        found = test_random_programs.train(seed, decorate, call)
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("first", STRATEGIES)
def test_a_checkpoint_moves_between_any_two(first, tmp_path, monkeypatch):
    dpt.set_default_dtype("float64")
    saved = run_with(first, 2, monkeypatch)
    saved.train(range(2))
    saved.checkpointer(tmp_path).save()
    losses, weights = saved.train(range(2, 4)), saved.weights()
    for second, workers in zip(STRATEGIES, itertools.cycle([3, 4]), strict=False):
        resumed = run_with(second, workers, monkeypatch)
        assert resumed.checkpointer(tmp_path).restore()
        assert_allclose(resumed.train(range(2, 4)), losses, rtol=1e-9, err_msg=second)
        assert_allclose(resumed.weights(), weights, rtol=1e-9, err_msg=second)
