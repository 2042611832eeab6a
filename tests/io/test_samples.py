"""A sample depends on its index, the epoch and the seed alone."""

import itertools
import random
import time

import numpy as np
import pytest

import dpt
from dpt.io import DataLoader
from tests import jobs
from tests.io import sample_cases
from tests.io.streams import Computed, listed

NAMES = [case.__name__ for case in sample_cases.CASES]


@pytest.fixture(scope="module", params=[(2, "mpi"), (3, "shm"), (2, "cpu_num")], ids=str)
def job(request):
    return jobs.run([sample_cases.__file__], *request.param, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_case_in_a_job(job, name):
    assert f"passed {name}\n" in job.stdout and "Warning" not in job.stderr, job.stderr


@pytest.mark.parametrize("name", NAMES)
def test_case_alone(name):
    getattr(sample_cases, name)()


@pytest.mark.parametrize("site", ["dataset", "collate_fn"])
def test_threads_take_turns_at_one_buffer(site):
    buffer = np.zeros(1)

    def fill(index):
        buffer[:] = index
        time.sleep(0.001)  # another thread may come now
        return buffer

    options = {"dataset": range(30), site: Computed(fill, 30) if site == "dataset" else fill}
    assert np.ravel(listed(DataLoader(**options, num_workers=4))).tolist() == list(range(30))


def test_draws_are_the_same_after_resuming_and_change_with_the_seed():
    def build():
        return DataLoader(Computed(sample_cases.draws, 6), batch_size=2, shuffle=True)

    listed(loader := build())
    next(batches := iter(loader))
    state, rest = loader.state_dict(), listed(batches)
    (resumed := build()).set_state_dict(state)
    assert listed(resumed) == rest
    dpt.seed(1)
    assert not set(np.ravel(np.array(rest)[..., 1:])) & set(np.ravel(listed(build())))


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("draw", [np.random.randn, random.gauss])
@pytest.mark.parametrize("start", [2, 3, 99])
def test_draws_that_begin_late_leave_the_loops_spare_normal_alone(bits, draw, start, request):
    def run(data):
        np.random.set_bit_generator(bits(0))
        random.seed(0)
        return [(batch.item(), draw()) for batch in DataLoader(data)]

    request.addfinalizer(lambda: np.random.set_bit_generator(np.random.MT19937()))
    samples, own = zip(*run(Computed(lambda i: draw() if i >= start else 0.0, 6)), strict=True)
    assert list(own) == [x for _, x in run(range(6))]
    assert list(samples[start:]) == [x for x, _ in run(Computed(lambda i: draw(), 6))][start:]


def test_draws_that_begin_late_in_a_thread_are_read_again():
    data = Computed(lambda index: np.random.rand() if index > 8 else 0.0)
    with pytest.warns(RuntimeWarning, match="began late"):
        assert listed(DataLoader(data, num_workers=2)) == listed(DataLoader(data))


@pytest.mark.filterwarnings("error")
def test_a_loop_that_draws_does_not_stop_the_threads_or_lose_its_draws():
    np.random.seed(0)
    loader = DataLoader(Computed(float), num_workers=2)
    expected = zip(itertools.count(), np.random.RandomState(0).randn(20))
    assert [(x.item(), np.random.randn()) for x in loader] == list(expected)


def test_a_sample_may_seed_the_generators_itself():
    def sample(index):
        np.random.seed(index)
        dpt.seed(index)
        return np.random.rand(), dpt.rand([])

    expected = [[float(x) for x in sample(index)] for index in range(3)]
    dpt.seed(7)
    assert [[x.item(), y.item()] for x, y in DataLoader(Computed(sample, 3))] == expected
    after = dpt.rand([]).item()
    dpt.seed(7)
    assert after == dpt.rand([]).item()


GLOBAL_RNG = random.Random(0)


def test_a_transforms_own_generator_is_named():
    with pytest.warns(RuntimeWarning, match="draw from GLOBAL_RNG"):
        list(DataLoader(range(2), transform=lambda x, rng: GLOBAL_RNG.random()))


def test_an_array_that_cannot_be_copied_is_read_as_it_is():
    class InAFile:
        def __array__(self, dtype=None, copy=None):
            return np.ones(1)

        def __reduce__(self):
            raise TypeError("cannot be pickled")

    assert listed(DataLoader(Computed(lambda index: InAFile(), 2), batch_size=2)) == [[[1], [1]]]
