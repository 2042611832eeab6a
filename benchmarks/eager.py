"""Eager training and evaluation, beside eager PyTorch on one thread.

    python benchmarks/eager.py [WORKLOAD ...] [--evaluate] [--torch PYTHON]

Each system has a fresh process. Times are the processor's: that of the first step, with the C
compiler's, and the median of those after the second.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

from architectures import ARCHITECTURES


def dpt_steps(workload):
    """One that trains, one that evaluates, and the model."""
    import dpt_architectures

    import dpt

    model, optimizer = dpt_architectures.build(workload)

    def loss_of(*batch):
        return dpt.nn.functional.cross_entropy(model(*batch[:-1]), batch[-1])

    def train(*batch):
        loss_of(*batch).backward()
        optimizer.step()
        optimizer.clear_grad()

    return train, dpt.no_grad()(loss_of), model


def torch_steps(workload):
    import torch
    import torch_architectures
    import torch_models

    model, optimizers = torch_architectures.build(workload)
    loss_of = torch_models.WithLoss(model)
    return (
        lambda *batch: torch_models.train(loss_of, optimizers, *map(torch.from_numpy, batch)),
        torch.no_grad()(lambda *batch: loss_of(*map(torch.from_numpy, batch))),
        model,
    )


def clock():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(options):
    workload, seconds = ARCHITECTURES[options.workloads[0]], []
    train, evaluate, model = {"dpt": dpt_steps, "torch": torch_steps}[options.here](workload)
    if options.evaluate:
        model.eval()
    for batch in itertools.islice(itertools.cycle(workload.batches()), options.steps):
        start = clock()
        (evaluate if options.evaluate else train)(*batch)
        seconds.append(clock() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([seconds[0], statistics.median(seconds[2:]), megabytes]))


def compare(options):
    variables = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    paths = [str(Path(__file__).parent / "systems"), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    settings = ["--steps", str(options.steps), *["--evaluate"] * options.evaluate]

    def run(python, system, workload):
        command = [python, __file__, workload, *settings, "--here", system]
        output = subprocess.check_output(command, env=os.environ | variables)
        return json.loads(output.splitlines()[-1])

    columns = ["First step", "Later steps", "PyTorch", "Ratio", "Peak memory", "PyTorch's"]
    print(f"| Workload | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for workload in options.workloads:
        first, later, memory = run(sys.executable, "dpt", workload)
        _, peer, peer_memory = run(options.torch, "torch", workload)
        times = " | ".join(f"{x * 1000:,.0f} ms" for x in (first, later, peer))
        peaks = f"{memory:,.0f} MB | {peer_memory:,.0f} MB"
        print(f"| {workload} | {times} | {later / peer:.2f} | {peaks} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=ARCHITECTURES, metavar="WORKLOAD")
    parser.add_argument("--evaluate", action="store_true", help="in place of training")
    parser.add_argument("--torch", default=sys.executable, metavar="PYTHON", help="that has it")
    parser.add_argument("--steps", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (measure if options.here else compare)(options)
