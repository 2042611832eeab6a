"""How long the first step of `gpt` takes to trace and compile, by the number of layers.

python benchmarks/compile_time.py [LAYERS ...]

Each is from a fresh process with an empty cache of kernels: its first step, less a later one.
"""

import argparse
import dataclasses
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

sys.path.append(str(Path(__file__).with_name("systems")))


def clocks() -> np.ndarray:
    """The wall's, this process's, and that of the C compilers which it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.monotonic(), time.process_time(), children.ru_utime + children.ru_stime])


def measure(layers: int) -> None:
    from dpt_models import build

    import dpt

    workload = dataclasses.replace(WORKLOADS["gpt"], blocks=layers)
    (model, optimizer), batch = build(workload), workload.batches()[0]

    @dpt.data_parallel
    def step(inputs, labels):
        dpt.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    readings = [clocks()]
    for _ in range(3):
        step(*batch)
        readings.append(clocks())
    first, second, third = np.diff(readings, axis=0)
    wall, python, compilers = first + second - 2 * third  # in case the second step traces again
    print(f"| {layers} | {wall:.1f} s | {python:.1f} s | {compilers:.1f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[4, 40])
    parser.add_argument("--here", action="store_true", help="in this process, with its cache")
    options = parser.parse_args()
    if options.here:
        measure(*options.layers)
        return
    print("| Layers | Cold compile | Processor time: dpt | C compiler |")
    print("| ---: | ---: | ---: | ---: |", flush=True)
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as cache:
            variables = os.environ | {"DPT_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
            subprocess.run(
                [sys.executable, __file__, "--here", str(layers)], env=variables, check=True
            )


if __name__ == "__main__":
    main()
