"""A step that cannot fit says so before it starts, and one that can is left alone."""

import numpy as np
import pytest

import dpt
from tests import jobs
from tests.runtime import room_cases


def test_a_step_is_refused_only_for_memory_that_it_would_take():
    room_cases.check_alone()


@pytest.mark.slow
def test_all_ranks_hear_of_a_limit_that_any_is_under():
    jobs.run([room_cases.__file__], 2)


@pytest.mark.parametrize("workers", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_no_host_has_room_for_a_petabyte(workers, monkeypatch):
    monkeypatch.setenv("CPU_NUM", workers)

    @dpt.data_parallel(exec_strategy=dpt.static.ExecutionStrategy(use_compiled_plan=False))
    def step(x, width):
        return dpt.cumsum(x.expand([4, width]), 1).mean()

    x = np.ones((4, 1), "float32")
    with pytest.raises(MemoryError, match=r"activations and gradients \d{3},\d{3},\d{3}\.\d MB"):
        step(x, 2**45)
    assert step(x, 3).item() == 2
