"""Measures the CPU time of single ops on images, forward and backward, on one thread.

OPENBLAS_NUM_THREADS=1 python benchmarks/image_ops.py {step,eager,torch}
"""

import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

RANDOM = np.random.default_rng(0)


def noise(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, dtype="float32")


def workloads(F: Any, conv2d_transpose: Any) -> dict[str, tuple[Any, ...]]:
    """For each, a function and its inputs."""
    images, line = noise(16, 64, 128, 128), np.linspace(-1, 1, 128, dtype="float32")
    grid = np.stack(np.meshgrid(line, line), -1) + 0.03 * noise(16, 128, 128, 2)
    return {
        "interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), images),
        "conv2d_transpose": (
            lambda x, w: conv2d_transpose(x, w, stride=2),
            noise(16, 128, 64, 64),
            noise(128, 64, 2, 2),
        ),
        "conv3d": (
            lambda x, w: F.conv3d(x, w, padding=1),
            noise(2, 32, 32, 64, 64),
            noise(32, 32, 3, 3, 3),
        ),
        "grid_sample": (lambda x, at: F.grid_sample(x, at, align_corners=True), images, grid),
    }


def seconds(function: Any, inputs: list[Any], grad: Any, decorate: Callable[[Any], Any]) -> float:
    """The least of three calls, since the first one compiles."""

    @decorate
    def step(*inputs: Any) -> list[Any]:
        for x in inputs:
            x.requires_grad = True
        y = function(*inputs)
        return [slope.sum() for slope in grad((y * y).sum(), list(inputs))]

    return min(timeit.repeat(lambda: step(*inputs), timer=time.process_time, repeat=3, number=1))


def main(system: str) -> None:
    if system == "torch":
        import torch

        torch.set_num_threads(1)
        cases = workloads(torch.nn.functional, torch.nn.functional.conv_transpose2d)
        tensor, grad = torch.tensor, torch.autograd.grad
    else:
        import dpt

        cases = workloads(dpt.nn.functional, dpt.nn.functional.conv2d_transpose)
        tensor, grad = dpt.to_tensor, dpt.grad
    decorate = dpt.data_parallel if system == "step" else lambda step: step
    for name, (function, *arrays) in cases.items():
        taken = seconds(function, [*map(tensor, arrays)], grad, decorate)
        print(f"{name:18}{taken * 1e3:6.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
