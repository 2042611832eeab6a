"""An LSTM of 2 layers on a batch of 32: its first step and its later ones, by length.

python benchmarks/recurrent.py [LENGTH ...] [--width 256] [--torch PYTHON]

Times are the processor's, on one thread, and include the C compiler's. Each length has a fresh
process with an empty cache of kernels.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

BATCH_SIZE, LAYERS, LATER_STEPS = 32, 2, 9


def dpt_step(width):
    import dpt

    lstm = dpt.nn.LSTM(width, width, LAYERS)
    optimizer = dpt.optimizer.SGD(0.1, parameters=lstm.parameters())

    @dpt.data_parallel
    def step(x):
        lstm(x)[0].square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def torch_step(width):
    import torch

    lstm = torch.nn.LSTM(width, width, LAYERS, batch_first=True)
    optimizer = torch.optim.SGD(lstm.parameters(), 0.1)

    def step(x):
        lstm(torch.from_numpy(x))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def clocks() -> np.ndarray:
    """This process's, and that of the C compilers which it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.process_time(), children.ru_utime + children.ru_stime])


def measure(system: str, width: int, length: int) -> None:
    step = {"dpt": dpt_step, "torch": torch_step}[system](width)
    x = np.random.default_rng(0).normal(size=(BATCH_SIZE, length, width)).astype("float32")
    readings = [clocks()]
    for _ in range(1 + LATER_STEPS):
        step(x)
        readings.append(clocks())
    first, *later = np.diff(readings, axis=0)
    times = sum(first), first[1], statistics.median(map(sum, later))
    cells = " | ".join(f"{seconds * 1000:,.1f} ms" for seconds in times)
    print(f"| {system} | {width} | {length:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[10, 1000])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--here", choices=["dpt", "torch"], help="in this process, with its cache")
    options = parser.parse_args()
    if options.here:
        measure(options.here, options.width, *options.lengths)
        return
    print("| System | Width | Length | First step | Of that, the C compiler | A later step |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    systems = {"dpt": sys.executable} | ({"torch": options.torch} if options.torch else {})
    for length in options.lengths:
        for system, python in systems.items():
            with tempfile.TemporaryDirectory() as cache:
                threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
                variables = os.environ | threads | {"DPT_CACHE_DIR": cache}
                arguments = ["--here", system, "--width", str(options.width), str(length)]
                subprocess.run([python, __file__, *arguments], env=variables, check=True)


if __name__ == "__main__":
    main()
