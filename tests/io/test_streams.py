import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.io import DataLoader, TensorDataset
from tests import jobs
from tests.io import stream_cases
from tests.io.streams import Numbers, Seekable, listed, noisy

JOBS = {"shm": (3, ""), "mpi": (2, "4"), "cpu_num": (2, "")}


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    root, (workers, shards) = tmp_path_factory.mktemp("streams"), JOBS[request.param]
    dpt.save(stream_cases.random_epochs(lambda batch: batch), root / "alone")
    program, env = [stream_cases.__file__, root], {"DPT_BITWISE_SHARDS": shards}
    return jobs.run(program, workers, request.param, env, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [case.__name__ for case in stream_cases.CASES])
def test_case(job, name):
    assert f"passed {name}\n" in job.stdout and "Warning" not in job.stderr, job.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_memory_stays_flat_and_a_stuck_read_does_not_hold_up_the_exit(tmp_path):
    job = jobs.run([Path(__file__).with_name("large_job.py"), tmp_path / "hole"], 2)
    assert job.stdout.count("the limit holds") == 2


@pytest.mark.parametrize(("drop_last", "rest"), [(False, [[6]]), (True, [])])
def test_a_stream_is_cut_into_batches_each_epoch(drop_last, rest):
    class Sized(Numbers):
        def __len__(self):
            return 7

    loader = DataLoader(Sized(range(7)), batch_size=3, drop_last=drop_last)
    assert listed(loader) == listed(loader) == [[0, 1, 2], [3, 4, 5], *rest]
    assert len(loader) == 2 + len(rest)


def test_a_shuffle_buffer_gives_each_sample_once_in_a_new_order():
    def epoch():
        loader = DataLoader(Numbers(range(50)), batch_size=4, shuffle_buffer=18)
        return np.concatenate(listed(loader)).tolist()

    first, second = epoch(), epoch()
    assert sorted(first[:20]) == list(range(20)) and sorted(first) == list(range(50)) != first
    dpt.seed(0)
    assert epoch() == first != second


def test_a_stream_may_be_endless_and_refill_one_array():
    class Refilled(dpt.io.IterableDataset):
        def __iter__(self):
            row = np.zeros(1)
            for row[0] in itertools.count():
                yield row

    assert next(iter(DataLoader(Refilled(), batch_size=2))).tolist() == [[0], [1]]


def test_a_transforms_randomness_goes_by_seed_epoch_and_sample():
    def epochs(seed, **options):
        dpt.seed(seed)
        loader = DataLoader(range(8), transform=noisy, **options)
        return np.sort([np.concatenate(listed(loader)) for _ in range(2)])

    noise = epochs(1) - np.arange(8)
    assert len(np.unique([noise, epochs(-1) - np.arange(8)])) == 32
    assert (epochs(1, batch_size=3, shuffle=True, num_workers=2) == epochs(1)).all()


def test_a_transform_may_write_to_its_sample():
    def double(sample, rng):
        return np.multiply(sample[0], 2, out=sample[0])

    loader = DataLoader(TensorDataset([np.ones((1, 1))]), transform=double)
    assert listed(loader) == listed(loader) == [[[2]]]


@pytest.mark.parametrize("done", [0, 1, 4, 5, 8])
@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("kind", [list, Numbers, Seekable])
def test_a_loader_resumes_after_the_batches_that_it_handed_over(tmp_path, kind, threads, done):
    def build(seed):
        dpt.seed(seed)
        order = {"shuffle_buffer": 6} if kind is not list else {}
        data = kind(range(23))
        loader = DataLoader(data, batch_size=3, transform=noisy, num_workers=threads, **order)
        return loader, dpt.Checkpointer(tmp_path, loader=loader)

    loader, checkpointer = build(1)
    listed(loader)
    listed(itertools.islice(batches := iter(loader), done))
    checkpointer.save()
    expected = listed(batches), listed(loader)
    loader, checkpointer = build(2)
    assert checkpointer.restore() and (listed(loader), listed(loader)) == expected
    if kind is Seekable:
        assert loader.dataset.read[0] == max(done - 1, 0) // 2 * 6


def test_a_stream_that_has_changed_warns_on_resuming():
    loader = DataLoader(Numbers(range(6)), batch_size=2)
    next(batches := iter(loader))
    other = DataLoader(Numbers(range(1, 7)), batch_size=2)
    other.set_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="may repeat or skip"):
        assert len(list(other)) == len(list(batches))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DataLoader(Numbers([]), shuffle=True), "shuffle_buffer=10_000"),
        (lambda: DataLoader(Numbers([]), batch_sampler=[[0]]), "no batch_sampler"),
        (lambda: DataLoader(Numbers([]), batch_size=0), "batch_size must be at least 1"),
        (lambda: DataLoader(Numbers([]), shuffle_buffer=0), "shuffle_buffer must be at least 1"),
        (lambda: DataLoader([1], local=True), "for an IterableDataset"),
        (lambda: DataLoader([1], num_workers=-1), "num_workers must be at least 0"),
        (lambda: DataLoader([1], transform="flip"), "transform must be a function"),
        (lambda: DataLoader(x for x in [1]), "derive from dpt.io.IterableDataset"),
        (lambda: len(DataLoader(Numbers([]), local=True)), "no length"),
        (lambda: list(DataLoader(dpt.io.IterableDataset())), "needs an __iter__"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        mistake()
