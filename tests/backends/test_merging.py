"""A sparse update that merges its own gradient gives the bits of one that is handed it merged."""

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.compiler import rows
from dpt.nn import functional as F
from tests import plans

OPTIMIZERS = {
    "adagrad": lambda weights: dpt.optimizer.Adagrad(0.1, 0.1, weights),
    "adam": lambda weights: dpt.optimizer.Adam(
        0.1, epsilon=0.1, parameters=weights, lazy_mode=True
    ),
}


def batches(kind, table_rows):
    """The commonest id has enough tokens for a pairwise sum. One batch has none, and one has 1."""
    rng = np.random.default_rng(0)
    for lengths in ([900, 0, 700, 5], [0, 0, 0, 0], [0, 0, 1, 0], [3, 40_000, 8, 8], [9, 9, 9, 9]):
        texts = [np.where(rng.random(n) < 0.4, 0, rng.integers(0, table_rows, n)) for n in lengths]
        yield np.resize(np.concatenate([*texts, [1]]), (4, 400)) if kind == "padded" else texts


def train(decorate, kind, optimizer, shape, dtype):
    dpt.seed(0)
    dpt.set_default_dtype(dtype)
    words = nn.Embedding(*shape, sparse=True)
    optimizer = OPTIMIZERS[optimizer](words.parameters())
    slopes = dpt.randn([4, shape[1]])

    @decorate
    def step(ids):
        vectors = words(ids) if kind == "bags" else dpt.sin(words(ids))
        pooled = vectors.sum(1) if kind == "padded" else F.sequence_pool(vectors, "sum")
        (pooled * slopes).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    for batch in batches(kind, shape[0]):
        step(batch)
    return step, words.weight.numpy()


@pytest.mark.parametrize(
    ("workers", "threads", "case"),
    [
        (1, 3, ("bags", "adagrad", (5000, 70), "float32")),
        (1, 1, ("padded", "adam", (2, 1), "float64")),
        (3, 1, ("bags", "adagrad", (5000, 3), "float64")),
        pytest.param(3, 2, ("tokens", "adam", (300, 33), "float64"), marks=pytest.mark.slow),
        pytest.param(2, 1, ("padded", "adagrad", (2**22, 2), "float32"), marks=pytest.mark.slow),
    ],
)
def test_merging_in_the_update_changes_no_bit(workers, threads, case, monkeypatch):
    monkeypatch.setenv("DPT_SHARE_FROM_MB", "0")
    monkeypatch.setenv("CPU_NUM", str(workers))
    decorate = dpt.data_parallel(exec_strategy=dpt.static.ExecutionStrategy(num_threads=threads))
    step, found = train(decorate, *case)
    assert any("merging" in operation.attrs for operation in plans.plan_of(step).program)
    eager = train(lambda step: step, *case)[1]
    np.testing.assert_allclose(found, eager, atol=1000 * np.finfo(found.dtype).eps)

    monkeypatch.setenv("CPU_NUM", "1")
    monkeypatch.setattr(rows, "_merge_in_updates", lambda program: program)
    np.testing.assert_array_equal(found, train(decorate, *case)[1])
