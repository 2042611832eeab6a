"""Times the predictor beside ONNX Runtime, on one thread each.

    python benchmarks/inference.py [--workload mlp] [BATCH...]

The two take turns, so drift in the machine's speed hits them alike. A ratio is the median, over the
rounds, of dpt's time over ONNX Runtime's in that round.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import threadpoolctl
from workloads import WORKLOADS, Dense

import dpt
from dpt import nn

ROUND_SECONDS = 0.01


def build(workload: Dense) -> nn.Layer:
    layers: list[nn.Layer] = []
    for (weight, bias), has_relu in zip(workload.layers(), workload.relu_after, strict=True):
        linear = nn.Linear(*weight.shape)
        linear.set_state_dict({"weight": weight, "bias": bias})
        layers += [linear, nn.ReLU()] if has_relu else [linear]
    return nn.Sequential(*layers)


def seconds_each(call: Callable[[], object], count: int) -> float:
    call()  # the other system has had the caches
    start = time.process_time()
    for _ in range(count):
        call()
    return (time.process_time() - start) / count


def compare(calls: list[Callable[[], list[np.ndarray]]], rounds: int) -> str:
    np.testing.assert_allclose(calls[0]()[0], calls[1]()[0], rtol=1e-5, atol=1e-5)
    count = max(1, round(ROUND_SECONDS / seconds_each(calls[1], 20)))
    times: list[list[float]] = [[], []]
    for turn in range(rounds):
        for system in (turn % 2, 1 - turn % 2):
            times[system].append(seconds_each(calls[system], count))
    ours, theirs = (1e6 * statistics.median(column) for column in times)
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(*times, strict=True)])
    return f"{ours:.1f} | {theirs:.1f} | {ratio:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("batches", nargs="*", type=int, default=[1, 8, 64, 1024])
    dense = [name for name, workload in WORKLOADS.items() if isinstance(workload, Dense)]
    parser.add_argument("--workload", choices=dense, default="mlp")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()

    workload = WORKLOADS[arguments.workload]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    threadpoolctl.threadpool_limits(1)
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "model")
        spec = dpt.static.InputSpec([None, workload.widths[0]], name="x")
        dpt.jit.save(build(workload), prefix, [spec])
        dpt.onnx.convert(prefix, prefix)
        predictor = dpt.inference.create_predictor(dpt.inference.Config(prefix))
        session = onnxruntime.InferenceSession(f"{prefix}.onnx", options)

    print("| Batch | dpt, µs | ONNX Runtime, µs | Ratio (quartiles) |\n| --- | --- | --- | --- |")
    for batch in arguments.batches:
        x = np.random.default_rng(0).random((batch, workload.widths[0]), np.float32)
        calls = [lambda x=x: predictor.run([x]), lambda x=x: session.run(None, {"x": x})]
        print(f"| {batch} | {compare(calls, arguments.rounds)} |")


if __name__ == "__main__":
    main()
