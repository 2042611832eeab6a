"""Trains one of memory.py's cases, and prints each worker's memory."""

import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np

import collectives
import dpt
from dpt import nn
from dpt.nn import functional as F

rng = np.random.default_rng(0)


def network(inputs, width, depth):
    layers = [nn.Linear(inputs, width), nn.Tanh()]
    for _ in range(depth):
        layers += [nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def batch(*shape):
    return rng.random(shape, np.float32), rng.integers(0, 10, shape[:-1])


def train(model, batches, optimizer_name="SGD", **options):
    optimizer = getattr(dpt.optimizer, optimizer_name)(0.001, parameters=model.parameters())

    @dpt.data_parallel(**options)
    def step(inputs, labels):
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    for inputs, labels in batches:
        step(inputs, labels)
    report()  # while the step and the optimizer still hold their memory


def report():
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    own = {"private": int(status["RssAnon"]) * 1024e-6, "peak": int(status["VmHWM"]) * 1024e-6}
    workers = collectives.init().all_gather_object(own)
    if dpt.distributed.get_rank() == 0:
        print(json.dumps(workers))


match sys.argv[1:]:
    case ["optimizer", name, strategy]:
        build = dpt.static.BuildStrategy()
        build.reduce_strategy = build.ReduceStrategy[strategy]
        train(network(16, 2048, 8), [batch(16, 16)] * 3, name, build_strategy=build)
    case ["lengths", which]:
        warnings.filterwarnings("ignore", ".* is retraced often")
        lengths = range(57, 257) if which == "all" else [256] * 200
        train(network(4, 32, 6), (batch(128, length, 4) for length in lengths))
    case ["micro_batches", count]:
        train(network(16, 128, 12), [batch(32_768, 16)] * 2, micro_batches=int(count))
    case _:
        sys.exit("Run benchmarks/memory.py instead.")
