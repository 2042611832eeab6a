import functools
import json
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.io import BatchSampler, DataLoader
from tests import jobs


@functools.cache
def ranks(workers, shards=""):
    script = Path(__file__).with_name("sampler_job.py")
    return json.loads(jobs.run([script], workers, env={"DPT_BITWISE_SHARDS": shards}).stdout)


@pytest.mark.parametrize("job", [(1,), (2,), (3,), (2, "4")], ids=str)
def test_samplers_and_collate_functions_see_the_whole_batch(job):
    for seen in ranks(*job):
        assert seen["sampled"] == [[4, 0, 2, 1], [3], [1, 1, 5]]
        assert seen["padded"] == [[48, 40, 44, 42], [36], [52, 52, 60]]
        assert seen["ragged"] == [[44, 0, 22, 11], [33], [11, 11, 55]]
        assert "gave index 6, but the data set has 6 samples" in seen["outside"]


def test_with_a_sampler_alone_a_worker_reads_its_own_rows_and_the_audit():
    audit = [4, 0, 2, 1]
    assert [seen["read"] for seen in ranks(2)] == [[4, 0, *audit, 3, 1, 1], [2, 1, *audit, 3, 5]]


def test_bitwise_mode_reads_each_row_once():
    assert [seen["read"] for seen in ranks(2, "4")] == [[4, 0, 2, 1, 3, 1, 1, 5]] * 2


@pytest.mark.parametrize("workers", [2, 3])
def test_samplers_that_differ_are_an_error_on_every_rank(workers):
    for seen in ranks(workers):
        for error in seen["errors"]:
            assert "DataLoader" in error and "seed" in error


def test_a_ragged_field_stays_the_list_of_arrays():
    texts = [np.arange(2), np.arange(3)]
    ((field, labels),) = DataLoader(texts, batch_size=2, collate_fn=lambda x: (x, np.arange(2)))
    assert type(field) is list and field[0] is texts[0] and field[1] is texts[1]
    assert isinstance(labels, dpt.Tensor)


@pytest.mark.parametrize(("drop_last", "batches"), [(False, [[5, 3], [1]]), (True, [[5, 3]])])
def test_a_batch_sampler_groups_a_sampler(drop_last, batches):
    sampler = BatchSampler(sampler=[5, 3, 1], batch_size=2, drop_last=drop_last)
    assert list(sampler) == list(sampler) == batches
    assert len(DataLoader(range(6), batch_sampler=sampler)) == len(batches)


def test_a_batch_sampler_shuffles_as_a_loader_does():
    batches = list(BatchSampler(range(9), shuffle=True, batch_size=4))
    dpt.seed(0)
    assert [x.tolist() for x in DataLoader(range(9), batch_size=4, shuffle=True)] == batches


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (BatchSampler, "either a dataset or a sampler"),
        (lambda: BatchSampler([1], [0]), "either a dataset or a sampler"),
        (lambda: BatchSampler(sampler=[0], shuffle=True), "leave shuffle out"),
        (lambda: DataLoader([1], batch_sampler=[[0]], batch_size=2), "leave out batch_size"),
        (lambda: DataLoader([1], batch_sampler=iter([[0]])), "empty after one epoch"),
        (lambda: DataLoader([1], collate_fn="pad"), "must be a function"),
        (lambda: list(DataLoader([1], batch_sampler=[0])), "lists of one or more integers"),
        (lambda: list(DataLoader([1], batch_sampler=[[]])), "lists of one or more integers"),
        (lambda: dpt.io.local([np.ones(2), np.ones(2)]), "not a ragged batch"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
