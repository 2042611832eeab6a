"""Runs one of memory.py's cases. A case gets its arguments as strings, and calls `settled` once."""

import contextlib
import sys
import warnings

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

CASES = {}
rng = np.random.default_rng(0)


def case(function):
    CASES[function.__name__] = function


def settled():
    """Wait to be measured. Call it while the model and its steps still hold their memory."""
    wait_for_all()
    if dpt.distributed.get_rank() == 0:
        print(flush=True)
        sys.stdin.readline()
    wait_for_all()


def wait_for_all():
    if dpt.distributed.get_world_size() > 1:
        dpt.distributed.barrier()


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
    settled()


@case
def deep(lazy=""):
    with dpt.LazyGuard() if lazy else contextlib.nullcontext():
        model = network(2000, 2000, 15)
    train(model, [batch(64, 2000)] * 3, "Adam")


@case
def lengths(which):
    warnings.filterwarnings("ignore", ".* is retraced often")
    sizes = range(57, 257) if which == "all" else [256] * 200
    train(network(4, 32, 6), (batch(128, length, 4) for length in sizes))


@case
def micro_batches(count):
    train(network(16, 128, 12), [batch(32_768, 16)] * 2, micro_batches=int(count))


@case
def checkpoints(depth, folder, action, strategy="AllReduce"):
    """`action` is "train", "save", or "resume", which also saves."""
    model, build = network(1000, 1000, int(depth) - 1), dpt.static.BuildStrategy()
    build.reduce_strategy = build.ReduceStrategy[strategy]
    optimizer = dpt.optimizer.Adam(0.001, parameters=model.parameters())
    checkpointer = dpt.Checkpointer(folder, keep=1, model=model, optimizer=optimizer)

    @dpt.data_parallel(build_strategy=build)
    def step(inputs, labels):
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    if action == "resume":
        assert checkpointer.restore()
    for _ in range(2):
        step(*batch(16, 1000))
        if action != "train":
            checkpointer.save()
    settled()


@case
def fine_tune(name, blocks):
    model = dpt.models.from_pretrained(name).train()
    if blocks == "recompute":
        model.gradient_checkpointing_enable()
    optimizer = dpt.optimizer.AdamW(1e-5, parameters=model.parameters())

    @dpt.data_parallel
    def step(ids):
        loss = F.cross_entropy(model(ids)[:, :-1], ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    for ids in rng.integers(10_000, size=(2, 2, 512)):
        step(ids)
    settled()


if len(sys.argv) < 2:
    sys.exit("Run benchmarks/memory.py instead.")
CASES[sys.argv[1]](*sys.argv[2:])
