"""How long tracing and compiling take: for the first step, and for each new size of input.

python benchmarks/compile_time.py [LAYERS ...]
python benchmarks/compile_time.py --widths       # or under dpt-launch, or with CPU_NUM

The first is for `gpt`, in a fresh process with an empty cache of kernels: its first step, less a
later one. The second fine-tunes MiniLM on padded widths in random order. It gives the time from
a call with a new width until its prepared calls start, less that of a second call.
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


def text_classifier(is_own: bool):
    """MiniLM from `dpt.models`, which leaves padding out, or its shapes as a user writes them."""
    import dpt
    from dpt import nn

    if not is_own:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        return dpt.models.from_pretrained(name, task="text-classification", num_labels=2).train()

    class Classifier(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.positions = nn.Embedding(30522, 384), nn.Embedding(512, 384)
            block = nn.TransformerEncoderLayer(384, 12, 1536, dropout=0.1, activation="gelu")
            self.encoder, self.head = nn.TransformerEncoder(block, 6), nn.Linear(384, 2)

        def forward(self, ids, attention_mask):
            x = self.words(ids) + self.positions(dpt.arange(ids.shape[1]))
            return self.head(self.encoder(x, attention_mask.unsqueeze([1, 2]))[:, 0])

    return Classifier()


def measure_widths(is_own: bool, rows: int, count: int) -> None:
    import dpt
    from dpt.runtime import driver

    model = text_classifier(is_own)
    clip = dpt.nn.ClipGradByGlobalNorm(1.0)
    optimizer = dpt.optimizer.AdamW(1e-5, parameters=model.parameters(), grad_clip=clip)

    @dpt.data_parallel
    def step(ids, mask, labels):
        dpt.nn.functional.cross_entropy(model(ids, attention_mask=mask), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    # The run itself varies by more than all the rest takes.
    run, starts = driver.run, []
    driver.run = lambda *given: starts.append(time.perf_counter()) or run(*given)

    def delay(*batch: np.ndarray) -> float:
        called = time.perf_counter()
        step(*batch)
        return starts[-1] - called

    generator, costs = np.random.default_rng(0), []
    for width in generator.permutation(range(16, 16 + count)).tolist():
        mask = np.arange(width) < generator.integers(1, width + 1, (rows, 1))
        batch = generator.integers(1, 9999, mask.shape) * mask, mask, generator.integers(0, 2, rows)
        costs.append(1000 * (delay(*batch) - delay(*batch)))
    if dpt.distributed.get_rank() == 0:
        first, second, *later = costs
        print("| First width | Second | Later ones: median | Mean | Most |")
        print("| ---: | ---: | ---: | ---: | ---: |")
        figures = first, second, np.median(later), np.mean(later), max(later)
        print("|", " | ".join(f"{x:,.0f} ms" for x in figures), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[4, 40])
    parser.add_argument("--here", action="store_true", help="in this process, with its cache")
    parser.add_argument("--widths", type=int, nargs="?", const=40, help="how many (default: 40)")
    parser.add_argument("--own", action="store_true", help="on dpt.nn's layers, with --widths")
    parser.add_argument("--rows", type=int, default=16, help="of each batch, with --widths")
    options = parser.parse_args()
    if options.widths:
        measure_widths(options.own, options.rows, options.widths)
        return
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
