"""Rows that are shared out by their tokens."""

import itertools

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.runtime.balancing import balanced, split_by_cost
from dpt.runtime.step import WHOLE_FEEDS
from dpt.runtime.tracing.arguments import Arguments
from tests import jobs

SKEWED = [40, 30, 2, 0, 1, 3, 2, 2]


def ragged(lengths):
    return [np.arange(n) % 11 for n in lengths]


def padded(lengths, width=41):
    return np.where(np.arange(width) < np.array(lengths)[:, None], np.arange(width) % 10 + 1, 0)


def split_of(function, batch, workers=2, **options):
    step = dpt.data_parallel(function, **options)
    step(batch)
    traced = step._traces.latest
    feeds = traced.feeds(Arguments((batch,), {}, step._usage))
    found = balanced(traced.step, feeds, workers).presplit.get(WHOLE_FEEDS)
    return found and found.split


def test_no_split_within_the_bounds_is_better():
    rng = np.random.default_rng(0)
    for rows, workers in itertools.product(range(5, 10), (2, 3, 4)):
        costs = (rng.integers(0, 9, rows) ** 2).tolist()
        counts = range(1, int(1.5 * np.ceil(rows / workers)) + 1)
        allowed = {
            split: np.add.reduceat(costs, np.cumsum([0, *split[:-1]])).max()
            for split in itertools.product(counts, repeat=workers)
            if sum(split) == rows
        }
        assert allowed[split_by_cost(costs, workers)] == min(allowed.values())


def test_rows_move_only_where_that_spares_work(monkeypatch):
    table, wide = dpt.randn([11, 512]), dpt.randn([512, 2048])

    def pooled(ids, weight=wide):
        return F.sequence_pool(F.embedding(ids, table) @ weight, "sum")

    def masked(ids):
        return pooled(F.sequence_unpad(ids, ids != 0))

    def with_padded_head(ids):
        return masked(ids).sum() + (F.embedding(ids, table) @ wide.tile([1, 16])).sum()

    def by_weights(ids):
        return pooled(F.sequence_unpad(ids, F.embedding(ids, table)[:, :, 0] > 0))

    assert split_of(pooled, ragged(SKEWED)) == (2, 6)
    assert split_of(pooled, ragged(SKEWED), workers=3) == (1, 4, 3)
    assert split_of(masked, padded(SKEWED[::-1])) == (6, 2)
    assert split_of(pooled, ragged([9] * 8)) == (4, 4)
    assert split_of(lambda ids: pooled(ids, wide[:, :2]), ragged(SKEWED)) is None
    assert split_of(with_padded_head, padded(SKEWED)) == (4, 4)
    assert split_of(by_weights, padded(SKEWED)) is None
    assert split_of(pooled, ragged(SKEWED), micro_batches=2) is None
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "2")
    assert split_of(pooled, ragged(SKEWED)) is None


def trainer():
    dpt.seed(3)
    words, head = nn.Embedding(11, 8, sparse=True), nn.Linear(8, 3)
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2)
    weights = nn.LayerList([words, block, head]).parameters()
    optimizer = dpt.optimizer.Momentum(0.1, parameters=weights)

    def train(ids, labels):
        ids = F.sequence_unpad(ids, ids != 0) if getattr(ids, "ndim", 1) == 2 else ids
        logits = head(F.dropout(F.sequence_pool(block(words(ids)), "average"), 0.2))
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.clear_grad()
        return logits

    return train


WORKERS = """
import dpt, numpy as np
from dpt.runtime import balancing, driver
from tests.runtime.test_balancing import SKEWED, padded, ragged, trainer

balancing._PLAN_FLOPS, balancing._MOST_STEPS, splits, execute = 0, 2, set(), driver.execute
driver.execute = lambda *x: splits.update(x[1].presplit.values()) or execute(*x)
lengths = [SKEWED, [9, 1, 8, 2, 1, 3, 1, 1], [0] * 6 + [4, 4], [5] * 8, SKEWED]
batches = [*map(ragged, lengths), *(padded(n, max(n)) for n in lengths)]

def run(decorate, resumes_at=()):
    train, results = trainer(), []
    for i, x in enumerate(batches):
        step = decorate(train) if i in (0, *resumes_at) else step
        results.append(step(x, np.arange(8) % 3).numpy())
    return np.concatenate(results)

found = run(dpt.data_parallel)
assert len(splits) >= 3, splits
np.testing.assert_allclose(found, run(lambda train: train), 1e-3, 1e-4)
np.testing.assert_array_equal(run(dpt.data_parallel, resumes_at=[2, 9]), found)

# Only with a collate_fn has each worker read the rows that it may be given.
samples = list(zip(padded(SKEWED), np.arange(8) % 3))
for collate in (lambda rows: tuple(map(np.stack, zip(*rows))), None):
    splits.clear()
    (batch,) = dpt.io.DataLoader(samples, batch_size=8, collate_fn=collate)
    logits = dpt.data_parallel(trainer())(*batch).numpy()
    np.testing.assert_allclose(logits, trainer()(*batch).numpy(), 1e-3, 1e-4)
    is_uneven = any(max(x.split) - min(x.split) > 1 for x in splits)
    assert is_uneven == bool(collate or dpt.distributed.get_world_size() == 1), splits
"""


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "way"), [(3, "shm"), (2, "cpu_num")])
def test_the_result_is_one_workers_and_its_bits_follow_from_the_data(workers, way, tmp_path):
    (tmp_path / "check.py").write_text(WORKERS)
    jobs.run(["check.py"], workers, way, cwd=tmp_path)
