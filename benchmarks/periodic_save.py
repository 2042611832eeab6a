"""Measures how long `save()` and a save of `save_every` stop the training loop.

    python benchmarks/periodic_save.py [--millions 100] [--folder FOLDER]

It runs under dpt-launch too. The folder's disk decides much of the time that `save()` takes.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

import dpt
from dpt import nn

WIDTH, ROUNDS = 1000, 3


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(millions: int, folder: str) -> None:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(millions)))
    optimizer = dpt.optimizer.Adam(parameters=model.parameters())
    checkpointer = dpt.Checkpointer(folder, keep=1, model=model, optimizer=optimizer)
    checkpointer.save_every(iterations=1)
    inputs = np.ones((16, WIDTH), np.float32)

    @dpt.data_parallel
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    saves, pauses = [], []
    for _ in range(ROUNDS):
        step(inputs)
        saves.append(seconds(checkpointer.save))
        step(inputs)
        pauses.append(seconds(checkpointer.save_if_signalled))
        step(inputs)
        checkpointer.save()  # it waits for the write, which the next round must not
    if dpt.distributed.get_rank() == 0:
        save, pause = statistics.median(saves), statistics.median(pauses)
        print(f"{millions}M parameters under Adam, the median of {ROUNDS}")
        print(f"save(): {save:.2f} s; a periodic save: {pause:.2f} s, or {pause / save:.0%}")
        print(f"The first periodic save, which has to get its memory: {pauses[0]:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure how long saving stops training.")
    parser.add_argument("--millions", type=int, default=100, help="of parameters")
    parser.add_argument("--folder", help="where to make a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        measure(options.millions, temporary)
