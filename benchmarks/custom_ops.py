"""Measures how long `load` takes, and what a custom op adds to a compiled step."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

SOURCE = Path(__file__).resolve().parent.parent / "examples/custom_op/relu2.cc"
FIRST_LOAD = """
import sys, time, dpt
began = time.perf_counter()
dpt.cpp_extension.load("relu2", sys.argv[1:])
print(time.perf_counter() - began)
"""


def seconds_to_load(cache: str) -> float:
    """In a fresh process, the import of `dpt.cpp_extension` included."""
    env = {**os.environ, "DPT_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", FIRST_LOAD, SOURCE], env=env))


def forward_step(activation: Callable) -> Callable[[], object]:
    """So small that only the cost of the call is left."""
    step, x = dpt.data_parallel(lambda x: activation(x + 1)), np.ones((4, 4), "float32")
    return lambda: step(x)


def mlp_step(activation: Callable) -> Callable[[], object]:
    first, second = nn.Linear(784, 128), nn.Linear(128, 10)
    optimizer = dpt.optimizer.Momentum(0.01, parameters=[*first.parameters(), *second.parameters()])

    @dpt.data_parallel
    def step(x, labels):
        loss = F.cross_entropy(second(activation(first(x))), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    rng = np.random.default_rng(0)
    batch = rng.random((64, 784), "float32"), rng.integers(0, 10, 64)
    return lambda: step(*batch)


def compare(label: str, custom: Callable, plain: Callable, number: int) -> None:
    """They take turns, so that a drift in the machine's speed cancels."""
    pairs = [
        [timeit.timeit(step, number=number) / number * 1e6 for step in (custom, plain)]
        for _ in range(101)
    ][1:]
    added = statistics.median(ours - theirs for ours, theirs in pairs)
    print(f"{label}: {added:+.1f} us on {statistics.median(x for _, x in pairs):.1f} us")


def main() -> None:
    cold, cached = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(seconds_to_load(cache))
            cached.append(seconds_to_load(cache))
    print(f"cold load: {statistics.median(cold):.2f} s")
    print(f"cached load: {statistics.median(cached) * 1e3:.1f} ms")

    relu2 = dpt.cpp_extension.load("relu2", [SOURCE]).relu2
    compare("one op more in a step", forward_step(relu2), forward_step(lambda x: x), 100)
    compare("mlp, forward and backward, against relu", mlp_step(relu2), mlp_step(F.relu), 10)


if __name__ == "__main__":
    main()
