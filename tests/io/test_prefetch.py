import itertools
import random
import threading
import warnings

import numpy as np
import pytest

import dpt
from dpt.io import DataLoader, prefetch
from tests.io.streams import Computed, Numbers, Seekable, listed

PATIENCE = 60


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "dpt-loader"]


@pytest.fixture(autouse=True)
def no_thread_is_left(monkeypatch):
    monkeypatch.setattr(prefetch, "GRACE_SECONDS", PATIENCE)
    yield
    assert not readers()


def test_without_num_workers_all_reading_is_the_callers():
    (batch,) = DataLoader(Computed(lambda index: threading.current_thread().name, 1))
    assert batch == [threading.current_thread().name]


def test_threads_read_a_memory_map_but_not_arrays_in_memory(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(9))
    for mmap_mode, threads in ((None, 0), ("r", 2)):
        data = dpt.io.TensorDataset([np.load(tmp_path / "rows.npy", mmap_mode)[1:]])
        for (rows,) in DataLoader(data, batch_size=8, num_workers=2):
            assert (rows.tolist(), len(readers())) == (list(range(1, 9)), threads)


def test_it_reads_so_far_ahead_and_no_further():
    read, is_full = [], threading.Event()

    def compute(index):
        read.append(index)
        if index == 3:
            is_full.set()
        return index

    for _ in DataLoader(Computed(compute), num_workers=1, prefetch_factor=3):
        assert is_full.wait(PATIENCE)
        break
    assert read == [0, 1, 2, 3]


def test_the_order_holds_when_a_later_batch_is_ready_first():
    is_overtaken = threading.Event()

    def compute(index):
        if index == 3:
            is_overtaken.set()
        assert index != 1 or is_overtaken.wait(PATIENCE)
        return index

    assert listed(DataLoader(Computed(compute), num_workers=2)) == [[x] for x in range(20)]


def failing_at_5(index):
    if index == 5:
        raise OSError("unreadable")
    return index


class Sampler:
    def __iter__(self):
        return ([failing_at_5(first), failing_at_5(first + 1)] for first in range(0, 20, 2))


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Computed(failing_at_5), batch_size=2, num_workers=2),
        lambda: DataLoader(Numbers(map(failing_at_5, range(20))), batch_size=2, num_workers=2),
        lambda: DataLoader(range(20), batch_sampler=Sampler(), num_workers=2),
    ],
)
def test_an_error_comes_at_its_batch_with_its_traceback(build):
    batches = iter(build())
    assert listed(itertools.islice(batches, 2)) == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="unreadable") as caught:
        next(batches)
    assert caught.traceback[-1].name == "failing_at_5"


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: float(dpt.rand([]))])
def test_global_randomness_gives_the_same_with_threads(draw):
    def run(threads):
        for seed in (random.seed, np.random.seed, dpt.seed):
            seed(1)
        loader = DataLoader(Computed(lambda index: draw()), batch_size=2, num_workers=threads)
        return [(batch.tolist(), draw()) for batch in loader]

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert run(2) == run(0)
    # Each thread has dpt's generator to itself, so those draws are no reason to wait.
    expected = [True] if draw in (random.random, np.random.rand) else []
    assert ["does not read ahead" in str(x.message) for x in caught] == expected


def test_a_data_sets_ops_stay_out_of_the_step_that_is_being_traced():
    is_tracing, has_read = threading.Event(), threading.Event()

    def compute(index):
        assert index == 0 or is_tracing.wait(PATIENCE)
        sample = dpt.to_tensor(index) * 2
        if index:
            has_read.set()
        return sample

    @dpt.data_parallel
    def step(x):
        is_tracing.set()
        assert has_read.wait(PATIENCE)
        return x + 1

    assert listed(map(step, DataLoader(Computed(compute, 3), num_workers=1))) == [[1], [3], [5]]


@pytest.mark.parametrize("threads", [0, 2])
def test_a_stream_with_a_state_loses_nothing_when_the_loop_is_left(threads):
    loader = DataLoader(Seekable(range(12)), batch_size=2, num_workers=threads)
    batches = [listed(itertools.islice(loader, 2)) for _ in range(3)]
    assert np.ravel(batches).tolist() == list(range(12))
