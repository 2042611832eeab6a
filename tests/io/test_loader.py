import functools
import json
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.io import DataLoader, TensorDataset
from tests import jobs

WORKERS = pytest.mark.parametrize("workers", [1, 2, 3])


@functools.cache
def ranks(workers):
    return json.loads(jobs.run([Path(__file__).with_name("loader_job.py")], workers).stdout)


def test_each_epoch_has_each_id_once_in_a_new_order():
    ids = np.concatenate(ranks(1)[0]["batches"]).reshape(3, 13)
    assert (np.sort(ids) == np.arange(13)).all()
    assert len(np.unique(ids, axis=0)) == 3


@pytest.mark.parametrize("workers", [2, 3])
def test_batches_do_not_depend_on_the_worker_count(workers):
    assert [seen["batches"] for seen in ranks(workers)] == [ranks(1)[0]["batches"]] * workers


@pytest.mark.parametrize("workers", [2, 3])
def test_a_worker_reads_its_own_rows_and_the_audit(workers):
    for rank, seen in enumerate(ranks(workers)):
        for step, (batch, read) in enumerate(zip(seen["batches"], seen["read"], strict=True)):
            own = np.array_split(batch, workers)[rank].tolist() or batch[:1]
            audit = batch if step == 0 else batch[:1] if step % 4 == 0 else []
            assert read == own + audit


@WORKERS
def test_a_batch_is_whole_outside_a_step(workers):
    for seen in ranks(workers):
        assert seen["eager"] == [[0, -1, -2, -3], [-4]]
        assert seen["static"] == [6, 4, 6, 4]


@WORKERS
def test_one_rank_may_go_through_a_loader_alone_within_an_epoch(workers):
    assert ranks(workers)[-1]["interrupted"] == list(range(8))


def test_local_rows_are_joined_in_rank_order():
    assert [seen["local"] for seen in ranks(3)] == [[0, 1, 1, 2, 2, 2]] * 3


@pytest.mark.parametrize("workers", [2, 3])
def test_loaders_over_differing_data_are_an_error_on_every_rank(workers):
    for seen in ranks(workers):
        for error in seen["errors"]:
            assert "DataLoader" in error and "seed" in error


def test_the_seed_decides_the_order():
    def order(seed):
        dpt.seed(seed)
        return next(iter(DataLoader(range(20), batch_size=20, shuffle=True))).tolist()

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [3, 3, 1]), (True, [3, 3])])
def test_the_last_batch(drop_last, sizes):
    data = TensorDataset([np.zeros((7, 2)), dpt.arange(7)])
    loader = DataLoader(data, batch_size=3, drop_last=drop_last)
    assert len(loader) == len(sizes)
    assert [(x.shape, y.shape) for x, y in loader] == [([n, 2], [n]) for n in sizes]


def test_a_subclass_transforms_one_sample_at_a_time():
    class Centred(TensorDataset):
        def __getitem__(self, index):
            (row,) = super().__getitem__(index)
            return row - row.mean(), f"row {index}"

    ((rows, names),) = DataLoader(Centred([np.array([[0.0, 2], [10, 14]])]), batch_size=2)
    assert (rows.tolist(), names) == ([[-1, 1], [-2, 2]], ["row 0", "row 1"])


def test_random_split_deals_each_sample_once():
    first, second = map(list, dpt.io.random_split(range(10), [7, 3]))
    assert len(second) == 3 and sorted(first + second) == list(range(10)) != first + second


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DataLoader([1], batch_size=0), "batch_size must be at least 1"),
        (lambda: DataLoader(iter([1])), "__getitem__ and __len__"),
        (lambda: list(DataLoader([np.ones(1), np.ones(2)], batch_size=2)), "pad them"),
        (lambda: list(DataLoader([{"a": 1}, {"a": 1, "b": 2}], batch_size=2)), "same keys"),
        (lambda: list(DataLoader([[4, 9], [7]], batch_size=2)), "an array with np.array"),
        (lambda: DataLoader({"x": np.ones(2), "y": np.ones(2)}), "dict of columns"),
        (lambda: dpt.io.random_split(range(3), 0.8), "list each part"),
        (lambda: TensorDataset([np.ones(2), np.ones(3)]), "equal numbers of rows"),
        (lambda: TensorDataset(np.ones((2, 2))), "takes a list"),
        (lambda: dpt.io.random_split(range(3), [1, 1]), "add up to the 3 samples"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_random_split_takes_fractions():
    parts = dpt.io.random_split(range(11), [0.7, 0.2, 0.1])
    assert [len(part) for part in parts] == [8, 2, 1]
    assert sorted(x for part in parts for x in part) == list(range(11))
    with pytest.raises(ValueError, match="as fractions to 1"):
        dpt.io.random_split(range(11), [0.7, 0.2])
