"""Measures what the compiler saves by itself on attention's dropout and on logits, and the cost.

    OPENBLAS_NUM_THREADS=1 python benchmarks/activations.py [attention] [logits]

Each step is compiled with its pass and without it. Memory is the step's scratch memory, and time is
the least CPU time of a few calls that alternate between the two.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import dpt
from dpt.compiler import pipeline
from dpt.nn import functional as F
from dpt.runtime.driver import compiled, current_workers

ROUNDS = 5


def compare(name: str, compiler_pass: str, body: Callable[..., Any], *batch: np.ndarray) -> None:
    steps = dpt.data_parallel(body), dpt.data_parallel(body)
    with mock.patch.object(pipeline, compiler_pass, lambda program, *_: program):
        steps[0](*batch)
    steps[1](*batch)
    seconds = np.zeros((ROUNDS, 2))
    for round_, side in np.ndindex(seconds.shape):
        start = time.process_time()
        steps[side](*batch)
        seconds[round_, side] = time.process_time() - start
    plans = [compiled(current_workers(), step._traces.latest.step)[0].plan for step in steps]
    figures = [*(plan.memory.scratch_bytes / 1e6 for plan in plans), *seconds.min(0) * 1e3]
    print(f"| {name} |", " | ".join(f"{figure:,.0f}" for figure in figures), "|", flush=True)


def attention() -> None:
    def body(x: dpt.Tensor) -> dpt.Tensor:
        x.stop_gradient = False
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=is_causal)
        return dpt.grad((y * y).sum(), x)[0].sum()

    for samples, length, is_causal in [(1, 4096, True), (8, 512, False), (256, 32, False)]:
        x = np.random.default_rng(0).standard_normal((samples, length, 8, 64), "float32")
        name = f"{'Causal attention' if is_causal else 'Attention'}, {samples} x {length:,}"
        compare(name, "join_attention_dropout", body, x)


def logits() -> None:
    def body(x: dpt.Tensor, ids: dpt.Tensor) -> dpt.Tensor:
        x.stop_gradient = False
        scores = dpt.matmul(x, table, transpose_y=True)
        loss = F.cross_entropy(*((scores[:, :-1], ids[:, 1:]) if shifts else (scores, ids)))
        return loss + sum(gradient.sum() for gradient in dpt.grad(loss, [x, table]))

    generator = np.random.default_rng(0)
    sizes = [(512, 576, 49152, True), (2048, 768, 16384, False), (8192, 128, 4096, False)]
    for tokens, width, classes, shifts in sizes:
        table = dpt.to_tensor(dpt.randn([classes, width]) * 0.02, stop_gradient=False)
        x = generator.standard_normal((1, tokens, width), "float32")
        name = f"Logits, {tokens:,} x {classes:,} from {width}{', shifted' * shifts}"
        compare(name, "tile_logits", body, x, generator.integers(classes, size=(1, tokens)))


def main() -> None:
    reports = {report.__name__: report for report in (attention, logits)}
    parser = argparse.ArgumentParser(description="Measure steps with and without two passes.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(reports)}")
    names = parser.parse_args().names or list(reports)
    if unknown := set(names) - set(reports):
        parser.error(f"there is no measurement named {unknown.pop()}")
    print("| | MB without | MB with | ms without | ms with |\n| --- | ---: | ---: | ---: | ---: |")
    for name in names:
        reports[name]()


if __name__ == "__main__":
    main()
