"""Batches must not depend on the worker count. Every rank of a job runs the cases in turn."""

import collections
import itertools
import random
import types
import warnings

import numpy as np
import pytest

import dpt
from dpt import distributed
from dpt.io import DataLoader
from tests.io.streams import Computed, Numbers, listed

RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
CASES = []


def case(function):
    CASES.append(function)
    return function


def copying():
    return dpt.data_parallel(lambda x: x)


@case
def the_type_is_the_whole_batchs():
    for odd, step in itertools.product(([0, 1, 0.5, 0.25], [True, True, 2, 3]), (copying(), None)):
        rows = [[0, 1, 2, 3], odd, odd[::-1], [4, 5, 6, 7]]
        for first in (0, 1):
            loader = DataLoader([x for row in rows[first:] for x in row], batch_size=4)
            for batch, row in zip(loader, rows[first:], strict=True):
                result = step(batch) if step else batch
                assert result.dtype == batch.dtype == np.array(row).dtype
                assert result.tolist() == row


def raising(index):
    raise OSError("unreadable")


FAULTS = {
    "is None": lambda index: None,
    r"at \[0\], is None": lambda index: (None, index),
    r"at \[0\], has shape \(3,\)": lambda index: (np.ones(3), index),
    r"at \[1\], is text": lambda index: (np.ones(2), "one"),
    r"at \[1\], holds no numbers": lambda index: (np.ones(2), object()),
    "has 3 fields": lambda index: (np.ones(2), index, index),
    "is a mapping": lambda index: {"x": np.ones(2)},
    "unreadable": raising,
}


@case
def a_bad_sample_is_named_on_every_rank():
    step = dpt.data_parallel(lambda x, y: x @ np.ones(2) + y)

    def eager(x, y):
        return x.sum(1) + y

    for (message, fault), bad, use in itertools.product(FAULTS.items(), (1, 3, 5), (step, eager)):
        data = Computed(lambda i: fault(i) if i == bad else (np.ones(2), i), 6)  # noqa: B023
        loader, done = DataLoader(data, batch_size=3, num_workers=bad % 3), []
        with pytest.raises((ValueError, OSError), match=message) as caught:
            for x, y in loader:
                done += use(x, y).tolist()
        text = " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
        assert f"Sample {bad}" in text or f"reading sample {bad}" in text
        assert done == ([2, 3, 4] if bad > 2 else [])


@case
def a_sample_that_one_rank_cannot_read_stops_all():
    data = Computed(lambda index: raising(index) if (RANK, index) == (SIZE - 1, 5) else index, 6)
    with pytest.raises((ValueError, OSError), match=r"(?s)unreadable.*sample 5"):
        listed(map(copying(), DataLoader(data, batch_size=3)))


@case
def missing_text_and_the_order_of_keys_are_those_of_the_whole_batch():
    for missing in (None, float("nan")):
        texts = ["a", "b", missing, "c"]
        for order in (texts, texts[::-1], [missing, missing, missing, "c"]):
            assert list(DataLoader(order, batch_size=4)) == [order]
    samples = [{"a": 1, "b": 2}, {"b": 2, "a": 1}] * 2
    step = dpt.data_parallel(lambda batch: batch["a"] - batch["b"])
    assert listed(map(step, DataLoader(samples, batch_size=2))) == [[-1, -1]] * 2


@case
def local_streams_agree_on_types_and_errors():
    def batches(last, **options):
        stream = Numbers([0, 1, 2, last if RANK == SIZE - 1 else 3])
        return listed(
            map(copying(), DataLoader(stream, batch_size=2 * SIZE, local=True, **options))
        )

    assert batches(0.5) == [[0, 1] * SIZE, [2, 3] * (SIZE - 1) + [2, 0.5]]
    with pytest.raises(ValueError, match=r"Sample 3 .*is None"):
        batches(None)
    with pytest.raises((ValueError, TypeError), match=r"(?s)NoneType.*sample 3"):
        batches(None, transform=lambda x, rng: x + 1)


class Holder:
    def __init__(self, x):
        self.x = x


def refilling():
    """Functions that fill one buffer, each with the way to find it in their result."""
    array, tensor, entries = np.zeros(1), dpt.zeros([1]), collections.UserDict()

    def filled(index):
        array[:] = index
        return array

    yield filled, lambda x: x
    yield lambda i: (types.SimpleNamespace(x=filled(i)[:1]),), lambda x: x[0].x
    yield lambda i: entries.update(x=[i]) or entries, lambda x: x["x"][0].reshape([-1, 1])
    yield lambda i: (tensor.set_value([float(i)]), tensor)[1], lambda x: x


@case
def a_refilled_buffer_gives_each_samples_own_values():
    expected, step = [[[0], [1], [2], [3]], [[4], [5], [6], [7]]], copying()
    for (fill, find), threads in itertools.product(refilling(), (0, 1, 3)):
        for loader in (
            DataLoader(Computed(fill, 8), batch_size=4, num_workers=threads),
            DataLoader(range(8), batch_size=4, num_workers=threads, transform=lambda i, _: fill(i)),  # noqa: B023
        ):
            assert listed(step(find(x)) for x in loader) == expected
            assert listed(map(find, loader)) == expected
    fill, _ = next(refilling())
    data = Computed(lambda index: Holder(fill(index)), 8)
    out = np.zeros((4, 1))
    loader = DataLoader(
        data, batch_size=4, collate_fn=lambda s: np.stack([x.x for x in s], out=out)
    )
    assert listed(list(loader)) == expected


def draws(index):
    return np.array([index, np.random.rand(), np.random.randn(), random.gauss(), dpt.rand([])])


def drawn_epochs(step, **options):
    """What two epochs drew for each sample, and what the loop drew meanwhile."""
    for seed in (np.random.seed, random.seed, dpt.seed):
        seed(0)
    rows, own = [], []
    options = {"dataset": Computed(draws, 8), "batch_size": 4, **options}
    loader = DataLoader(**options)
    with warnings.catch_warnings(action="ignore"):
        for batch in itertools.chain(loader, loader):
            rows += step(batch).tolist()
            own.append(draws(0).tolist())
    return sorted(rows[:8]) + sorted(rows[8:]), own


@case
def global_draws_go_by_the_sample_and_leave_the_loops_alone():
    # A batch of one has one reader, at any worker count.
    alone, _ = drawn_epochs(lambda batch: batch, batch_size=1)
    assert len(np.unique(np.array(alone)[:, 1:])) == 16 * 4
    _, own = drawn_epochs(copying(), dataset=range(8), transform=lambda i, _: np.ones(1))
    for options in (
        {},
        {"num_workers": 2, "shuffle": True},
        {"collate_fn": np.stack},
        {"dataset": Numbers(range(8)), "transform": lambda index, rng: draws(index)},
    ):
        assert drawn_epochs(copying(), **options) == (alone, own)
    rows, loops = drawn_epochs(copying(), collate_fn=lambda x: np.stack(x) + np.random.rand())
    assert loops == own and rows == distributed.broadcast_object(rows)
    assert len(np.unique((np.array(rows) - alone).round(6))) == 4


@case
def an_index_that_comes_again_draws_anew():
    def epoch(size, **options):
        sampler = dpt.io.BatchSampler(sampler=[2, 0, 2, 2, 1, 0, 2], batch_size=size)
        return DataLoader(Computed(draws, 3), batch_sampler=sampler, **options)

    def rows_of(batches):
        return [row for batch in batches for row in step(batch).tolist()]

    step = copying()
    rows = rows_of(epoch(1))
    assert len(np.unique(np.array(rows)[:, 1:])) == 7 * 4
    assert [rows[1], rows[4], rows[0]] == rows_of(DataLoader(Computed(draws, 3)))
    assert rows_of(epoch(4)) == rows_of(epoch(4, collate_fn=np.stack)) == rows
    next(batches := iter(first := epoch(4)))
    (resumed := epoch(4)).set_state_dict(first.state_dict())
    assert rows_of(resumed) == rows_of(batches) == rows[4:]
    for options in (
        {"transform": lambda row, rng: rng.random(1)},
        {"collate_fn": lambda samples: np.random.rand(1, 1)},
    ):
        assert len(np.unique(rows_of(epoch(1, **options)))) == 7


@case
def a_generator_that_the_data_set_holds_is_named_once():
    data = Computed(lambda index: data.rng.random(), 8)
    data.rng = np.random.default_rng(0)
    loader = DataLoader(data, batch_size=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(loader), list(loader)
    assert ["draw from dataset.rng" in str(x.message) for x in caught] == [True] * (RANK == 0)


if __name__ == "__main__":
    for function in CASES:
        function()
        distributed.barrier()
        if RANK == 0:
            print("passed", function.__name__, flush=True)
