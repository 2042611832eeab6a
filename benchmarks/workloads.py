"""The models and data that every system trains, and the loop that times them."""

import itertools
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

LEARNING_RATE = 0.01
MOMENTUM = 0.9
BATCHES = 16


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...]
    relu_after: tuple[bool, ...]
    batch_size: int

    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Initial (weight, bias) pairs; a weight is (inputs, outputs)."""
        rng = np.random.default_rng(0)
        return [
            (rng.standard_normal((m, n), np.float32) * m**-0.5, np.zeros(n, np.float32))
            for m, n in itertools.pairwise(self.widths)
        ]

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        return [
            (
                rng.random((self.batch_size, self.widths[0]), np.float32),
                rng.integers(0, self.widths[-1], self.batch_size),
            )
            for _ in range(BATCHES)
        ]


WORKLOADS = {
    "mlp": Workload((784, 128, 128, 10), (True, False, False), 64),
    "wide": Workload((784, 1024, 1024, 10), (True, True, False), 1024),
}


def serve(
    step: Callable[..., float],
    batches: list[Any],
    rank: int = 0,
    share: Callable[[int], int] = lambda count: count,
    whole_loss: Callable[[float], float] = lambda loss: loss,
) -> None:
    """Run as many steps as each line of input asks for, and answer with their time and loss.

    Rank 0 reads the count and `share` hands it to the other ranks. Zero ends the service.
    """
    stream = itertools.cycle(batches)
    while count := share(int(sys.stdin.readline() or 0) if rank == 0 else 0):
        start = time.perf_counter()
        for batch in itertools.islice(stream, count):
            loss = step(*batch)
        seconds = (time.perf_counter() - start) / count
        loss = whole_loss(loss)
        if rank == 0:
            print(json.dumps({"seconds": seconds, "loss": loss}), flush=True)
