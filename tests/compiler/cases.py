"""Training runs that every way of running must agree on. Run as a script, it checks them."""

import functools
import hashlib
import sys

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.static import BuildStrategy, ExecutionStrategy

REDUCE = BuildStrategy(reduce_strategy=BuildStrategy.ReduceStrategy.Reduce)
SHARDED = BuildStrategy(shard_parameters=True)
SETTINGS = {
    "plain": {},
    "reduce": {"build_strategy": REDUCE},
    "sharded": {"build_strategy": SHARDED},
    "no reuse": {"build_strategy": BuildStrategy(memory_optimize=False, bucket_size_mb=0)},
    "reference": {"exec_strategy": ExecutionStrategy(num_threads=1, use_compiled_plan=False)},
    "micro": {"micro_batches": 3},
    "micro reduce": {"micro_batches": 2, "build_strategy": REDUCE},
}
ROWS = (7, 7, 1, 7)


def table(rows, width):
    return dpt.create_parameter([rows, width], dpt.get_default_dtype())


def ragged(rng, rows, high):
    return [rng.integers(0, high, rng.integers(0, 6)) for _ in range(rows)]


def masked_tokens(rng):
    """Each row has a different number of real tokens, and some have none."""
    words, head = table(12, 5), nn.Linear(5, 12)

    def batch(rows):
        is_real = np.arange(4) < rng.integers(0, 5, (rows, 1))
        return rng.integers(0, 12, (rows, 4)), np.where(
            is_real, rng.integers(0, 12, (rows, 4)), -100
        )

    def loss(x, y):
        return F.cross_entropy(head(dpt.tanh(F.embedding(x, words))), y) + 0.1 * (words**2).sum()

    return [words, *head.parameters()], batch, loss


def pooled_words(rng, sparse=True):
    words, inner, head = table(30, 4), nn.Linear(4, 4), nn.Linear(28, 3)

    def loss(x, y):
        vectors = F.embedding(x, words, sparse=sparse)
        kinds = ("sum", "average", "sqrt", "max", "first", "last")
        pooled = [F.sequence_pool(dpt.tanh(inner(vectors)), kind) for kind in kinds]
        pooled.append(F.sequence_pool(F.embedding(x, words, sparse=sparse), "sum"))
        return F.cross_entropy(head(dpt.concat(pooled, 1)), y) + (vectors**2).sum() / 50

    def batch(rows):
        return ragged(rng, rows, 30), rng.integers(0, 3, rows)

    return [words, *inner.parameters(), *head.parameters()], batch, loss


def bag_of_words(rng):
    words, head = table(40, 6), nn.Linear(6, 2)

    def loss(x, y):
        bags = F.sequence_pool(F.embedding(x, words, sparse=True), "sum")
        return F.cross_entropy(head(dpt.tanh(bags)), y)

    return [words, *head.parameters()], lambda n: (ragged(rng, n, 40), rng.integers(0, 2, n)), loss


def contrastive(rng):
    left, right = nn.Linear(3, 4), nn.Linear(3, 4)

    def loss(a, b):
        scores = dpt.matmul(left(a), right(b), transpose_y=True)
        labels = dpt.arange(a.shape[0])
        return F.cross_entropy(scores, labels) + F.softmax(left(a), axis=0)[::2].mean()

    return left.parameters() + right.parameters(), lambda n: tuple(rng.normal(size=(2, n, 3))), loss


def time_major(rng):
    cell = nn.Linear(3, 3)

    def loss(x, y):
        state = dpt.zeros_like(y)
        for inputs in x.transpose((1, 0, 2)):
            state = dpt.tanh(cell(state) + inputs)
        return F.mse_loss(state, y)

    return cell.parameters(), lambda n: (rng.normal(size=(n, 4, 3)), rng.normal(size=(n, 3))), loss


MODELS = {
    "masked tokens": masked_tokens,
    "pooled words": pooled_words,
    "pooled words, dense": functools.partial(pooled_words, sparse=False),
    "bag of words": bag_of_words,
    "contrastive": contrastive,
    "time-major": time_major,
}


def train(model, decorate, rows=ROWS):
    """The losses, then the final weights."""
    dpt.seed(3)
    parameters, batch, loss_of = model(np.random.default_rng(0))
    optimizer = dpt.optimizer.Adagrad(0.1, parameters=parameters, initial_accumulator_value=0.1)

    @decorate
    def step(*inputs):
        loss = loss_of(*inputs)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return [step(*batch(count)).numpy() for count in rows] + [x.numpy() for x in parameters]


def check(name, **settings):
    dpt.set_default_dtype("float64")
    expected = train(MODELS[name], lambda step: step)
    found = train(MODELS[name], dpt.data_parallel(**settings))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=1e-9, atol=1e-12, err_msg=f"{name} {settings}"
        )


def checksum(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


if __name__ == "__main__":
    for name in MODELS:
        for settings in ({}, SETTINGS["reduce"], SETTINGS["sharded"], {"trace": False}):
            check(name, **settings)
        if name != "contrastive":
            check(name, **SETTINGS["micro"])
    print("agreed", file=sys.stderr)
