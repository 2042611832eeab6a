"""Steps near the limit of a control group, whose free memory is made up."""

import re
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from collectives.free_memory import Limit
from dpt import nn
from dpt.runtime.execution import binding, needs

X = np.ones((1024, 1000), "float32")


def training():
    layer = nn.Linear(1000, 1000, bias_attr=False)
    optimizer = dpt.optimizer.Adam(parameters=layer.parameters())

    @dpt.data_parallel
    def step(x):
        layer(x).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return layer, step


def having(megabytes, inode=1):
    limits = {Limit("the host"): 1e12, Limit("the control group", inode): megabytes * 1e6}
    return mock.patch.object(needs, "free_by_limit", lambda: limits)


def refusal(step, megabytes, inode=1):
    with having(megabytes, inode), pytest.raises(MemoryError, match="cannot fit") as caught:
        step(X)
    return str(caught.value)


def wanted_in(message):
    return float(re.search(r"needs ([\d.]+) MB more", message)[1])


def check_alone():
    binding._scratch.cache_clear()
    tracemalloc.start()
    try:
        layer, step = training()
        before, message = layer.weight.numpy(), refusal(step, 1)
        assert_array_equal(layer.weight.numpy(), before)
        assert "weights 4.0 MB, optimizer state 8.0 MB, activations" in message
        assert "recompute" in message and "shard_parameters" not in message
        assert step.explain().splitlines()[-1] in message
        held = tracemalloc.get_traced_memory()[0]
        with having(wanted_in(message) + 0.1):
            step(X)
        taken = (tracemalloc.get_traced_memory()[0] - held) / 1e6
    finally:
        tracemalloc.stop()
    assert wanted_in(message) - 0.1 <= taken < 1.2 * wanted_in(message)
    with having(0):  # it has its memory now
        step(X)
        step(X[:100])


def check_together():
    """Rank 1 alone is short, and then both are, but only because they share a group."""
    rank, (_, step) = dpt.distributed.get_rank(), training()
    message = refusal(step, 1 if rank else 1000, inode=rank)
    assert "more for rank 1, and the control group of rank 1 has 1.0 MB left" in message
    assert "shard_parameters=True" in message
    enough_for_one = 1.5 * wanted_in(message)
    assert "more for 2 workers" in refusal(step, enough_for_one)
    with having(enough_for_one, inode=rank):
        step(X)


if __name__ == "__main__":
    check_together()
