"""Times steps with and without overlap on a slow link, fits a model, and projects from it.

    sudo .venv/bin/python benchmarks/overlap.py

The two hosts are network namespaces of this machine, with one worker each. docs/scaling.md explains
the model.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collectives.cores import THREAD_VARIABLES

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from tests.two_hosts import two_hosts  # noqa: E402

WIDTH, DEPTH, ROWS = 512, 8, 1024
BUCKET_BYTES = 4 * (WIDTH + 1) * WIDTH  # by default, each layer fills one
MEGABITS = (250, 500, 1000, 2000)
SIZES = (2**12, 2**21, 2**22, 2**23)  # the limiter lets bursts of 256 KiB pass at any speed
FORWARD_SHARE = 1 / 3  # a layer has one matrix product forward, and two backward
ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")

WORKERS_A_HOST = 8
WORKERS = (16, 32, 64, 128, 256, 512)
NETWORKS = {"1 Gbit/s": 1000, "10 Gbit/s": 10_000, "25 Gbit/s": 25_000}


class Model(NamedTuple):
    compute: float
    """Seconds for a step of one worker alone."""
    latency: float
    """Seconds for an all-reduce of nothing between two hosts."""
    goodput: float
    """The share of a link's nominal rate that an all-reduce gets."""

    def all_reduce(self, nbytes: int, megabits: int, hosts: int) -> float:
        sent = 2 * (hosts - 1) / hosts * nbytes
        return self.latency * math.log2(hosts) + sent * 8e-6 / (self.goodput * megabits)

    def serial(self, megabits: int, hosts: int = 2) -> float:
        return self.compute + self.all_reduce(DEPTH * BUCKET_BYTES, megabits, hosts)

    def overlapped(self, megabits: int, hosts: int = 2) -> float:
        """A bucket leaves once it is ready and the one before it has arrived."""
        arrival = 0.0
        for done in range(1, DEPTH + 1):
            ready = self.compute * (FORWARD_SHARE + (1 - FORWARD_SHARE) * done / DEPTH)
            arrival = max(arrival, ready) + self.all_reduce(BUCKET_BYTES, megabits, hosts)
        return arrival


def measure(rounds: int) -> tuple[float, dict[int, dict[str, list[float]]]]:
    """The time of a step alone, and what the workers found at each rate."""
    job = [str(x) for x in (HERE / "systems/overlap_job.py", WIDTH, DEPTH, ROWS, rounds, *SIZES)]
    alone = subprocess.check_output([sys.executable, *job], env={**os.environ, **ONE_THREAD})
    runs = {}
    with two_hosts() as cluster:
        for megabits in MEGABITS:
            cluster.limit_rate(f"{megabits}mbit")
            runs[megabits] = json.loads(cluster.mpiexec(job, env=ONE_THREAD).stdout)
    return statistics.median(json.loads(alone)["serial"]), runs


def fit(compute: float, runs: dict[int, dict[str, list[float]]]) -> Model:
    """Least squares on the all-reduces' relative errors. The steps are left to test the model."""
    terms = [
        [1 / seconds, nbytes * 8e-6 / megabits / seconds]
        for megabits, run in runs.items()
        for nbytes, seconds in zip(SIZES, run["sums"], strict=True)
    ]
    latency, slowness = np.linalg.lstsq(terms, np.ones(len(terms)))[0]
    return Model(compute, latency, 1 / slowness)


def table(heads: list[str], rows: list[list[str]]) -> None:
    print()
    for cells in (heads, ["---:"] * len(heads), *rows):
        print(f"| {' | '.join(cells)} |")


def beside(measured: float, modelled: float) -> str:
    return "{:g} ({:g})".format(*(float(f"{x * 1000:.3g}") for x in (measured, modelled)))


def report(model: Model, runs: dict[int, dict[str, list[float]]]) -> None:
    print(
        f"Fitted: latency {model.latency * 1e6:.0f} µs, goodput {model.goodput:.2f}. "
        f"One worker alone takes {model.compute * 1000:.0f} ms a step.\n"
        "Times are in milliseconds, with the model's in brackets."
    )
    sums, steps = [], []
    for megabits, run in runs.items():
        link, serial, overlapped = f"{megabits} Mbit/s", run["serial"], run["overlapped"]
        modelled = [model.all_reduce(nbytes, megabits, 2) for nbytes in SIZES]
        sums.append([link, *map(beside, run["sums"], modelled)])
        gain = statistics.median(a / b for a, b in zip(serial, overlapped, strict=True))
        without = beside(statistics.median(serial), model.serial(megabits))
        with_ = beside(statistics.median(overlapped), model.overlapped(megabits))
        steps.append([link, without, with_, f"{gain:.2f}"])
    table(["Link", *(f"All-reduce of {nbytes >> 10} KiB" for nbytes in SIZES)], sums)
    table(["Link", "Step without overlap", "Step with overlap", "Speed-up"], steps)


def project(model: Model) -> None:
    def efficiency(megabits: int, workers: int) -> str:
        hosts = workers // WORKERS_A_HOST
        times = model.overlapped(megabits, hosts), model.serial(megabits, hosts)
        return "{:.0%} ({:.0%})".format(*(model.compute / seconds for seconds in times))

    print(
        f"\nProjected efficiency with {WORKERS_A_HOST} workers a host, "
        "and in brackets without overlap:"
    )
    rows = [[str(n), *(efficiency(rate, n) for rate in NETWORKS.values())] for n in WORKERS]
    table(["Workers", *NETWORKS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time steps with and without overlap.")
    parser.add_argument("--rounds", type=int, default=7)
    compute, runs = measure(parser.parse_args().rounds)
    model = fit(compute, runs)
    report(model, runs)
    project(model)


if __name__ == "__main__":
    main()
