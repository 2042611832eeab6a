"""Measures what the Reduce strategy, varying lengths and micro-batches do to a worker's memory.

    python benchmarks/memory.py [optimizer] [lengths] [micro_batches]

Each figure comes from a fresh job of 2 workers. Linux only.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

JOB = Path(__file__).resolve().parent / "systems/memory_job.py"


def megabytes(field: str, *case: object) -> np.ndarray:
    """Of each worker. `field` is "private", after the last step, or "peak"."""
    command = [sys.executable, "-m", "launch", "-n", "2", str(JOB), *map(str, case)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return np.array([worker[field] for worker in json.loads(output)])


def table(title: str, rows: dict[str, np.ndarray]) -> None:
    """The last two rows are also compared."""
    print(f"\n| {title} | rank 0 | rank 1 |\n| --- | ---: | ---: |")
    for name, (first, second) in rows.items():
        print(f"| {name} | {first:.0f} | {second:.0f} |")
    *_, before, after = rows.values()
    print("| The last over the one before | {:.2f} | {:.2f} |".format(*(after / before)))


def optimizer() -> None:
    strategies = "AllReduce", "Reduce"
    rows = {
        f"{name}, {strategy}": megabytes("private", "optimizer", name, strategy)
        for name in ("SGD", "Adam")
        for strategy in strategies
    }
    for strategy in strategies:  # SGD keeps no state, and needs all else that Adam does
        state = rows[f"Adam, {strategy}"] - rows[f"SGD, {strategy}"]
        rows[f"Adam's state (Adam less SGD), {strategy}"] = state
    table("Private resident MB with 134 MB of weights", rows)


def lengths() -> None:
    cases = {"The longest alone": "longest", "200 lengths, shortest first": "all"}
    rows = {name: megabytes("peak", "lengths", case) for name, case in cases.items()}
    table("Peak MB over 200 padded batches", rows)


def micro_batches() -> None:
    rows = {f"micro_batches={k}": megabytes("peak", "micro_batches", k) for k in (1, 8)}
    table("Peak MB with a batch of 32,768", rows)


def main() -> None:
    reports = {report.__name__: report for report in (optimizer, lengths, micro_batches)}
    parser = argparse.ArgumentParser(description="Measure the memory of each of 2 workers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(reports)}")
    names = parser.parse_args().names or list(reports)
    if unknown := set(names) - set(reports):
        parser.error(f"there is no measurement named {unknown.pop()}")
    for name in names:
        reports[name]()


if __name__ == "__main__":
    main()
