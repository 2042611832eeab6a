import itertools
from collections import Counter

import numpy as np
import pytest

import dpt
from dpt.io import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequenceSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

RANDOM = {
    "permuted": lambda: RandomSampler(range(20)),
    "replaced": lambda: RandomSampler(range(20), True, 13),
    "subset": lambda: SubsetRandomSampler(range(3, 17)),
    "weighted": lambda: WeightedRandomSampler(np.arange(20), 14),
    "distinct": lambda: WeightedRandomSampler(dpt.arange(20), 14, replacement=False),
}


class Noisy(dpt.io.Dataset):
    def __getitem__(self, index):
        return index + dpt.io.get_rng().random()

    def __len__(self):
        return 20


def loader_of(kind):
    return DataLoader(Noisy(), batch_sampler=BatchSampler(sampler=RANDOM[kind](), batch_size=4))


def test_samplers_yield_their_indices():
    assert list(SequenceSampler("abc")) == [0, 1, 2]
    assert sorted(RANDOM["permuted"]()) == list(range(20))
    assert sorted(RANDOM["subset"]()) == list(range(3, 17))
    assert len(set(RANDOM["distinct"]()) - {0}) == 14
    assert set(RandomSampler("abc", True, 60)) == {0, 1, 2}


def test_weights_are_the_odds():
    counts = np.bincount(list(WeightedRandomSampler([1e308, 0, 1e308, 0.5e308], 20_000)))
    np.testing.assert_allclose(counts / 20_000, [0.4, 0, 0.4, 0.2], atol=0.01)
    sampler = WeightedRandomSampler([6, 3, 1], 2, replacement=False)
    pairs = Counter(tuple(sampler) for _ in range(2000))
    for first, second in itertools.permutations(range(3), 2):
        odds = sampler.weights[first] / 10 * sampler.weights[second] / (10 - sampler.weights[first])
        assert pairs[first, second] / 2000 == pytest.approx(odds, abs=0.03)


@pytest.mark.parametrize("kind", RANDOM)
def test_the_seed_alone_decides_each_epoch(kind):
    sampler = RANDOM[kind]()
    first, second = list(sampler), list(sampler)
    assert first != second and len(first) == len(sampler) and type(first[0]) is int
    dpt.seed(0)
    dpt.rand([3]), np.random.rand()
    assert [list(RANDOM[kind]()), list(RANDOM[kind]())] == [first, second]
    dpt.seed(1)
    assert list(sampler) != first


@pytest.mark.parametrize("kind", RANDOM)
@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.filterwarnings("error")
def test_a_loader_resumes_with_the_same_indices_and_draws(kind, done):
    loader = loader_of(kind)
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, done))
    state = loader.state_dict()
    rest = [batch.tolist() for batch in (*batches, *loader)]
    dpt.seed(0)
    (resumed := loader_of(kind)).set_state_dict(state)
    assert [batch.tolist() for batch in (*resumed, *resumed)] == rest


def test_a_weight_for_each_class_is_warned_of():
    with pytest.warns(RuntimeWarning, match="2 weights"):
        DataLoader(range(9), batch_sampler=BatchSampler(sampler=WeightedRandomSampler([1, 5], 9)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: RandomSampler([]), "empty"),
        (lambda: RandomSampler([1], num_samples=3), "needs replacement=True"),
        (lambda: RandomSampler([1], 5), "True or False"),
        (lambda: SubsetRandomSampler([True, False]), "integers"),
        (lambda: WeightedRandomSampler([1, np.nan], 1), "weight 1 is nan"),
        (lambda: WeightedRandomSampler([1, -2], 1), "weight 1 is -2"),
        (lambda: WeightedRandomSampler([1, 0], 2, False), "need at least 2"),
        (lambda: WeightedRandomSampler([[1]], 1), r"shape \[samples\]"),
        (lambda: WeightedRandomSampler([1], 0), "at least 1"),
        (lambda: DataLoader([1], batch_sampler=RandomSampler([1])), "Group them"),
        (lambda: dpt.data_parallel(lambda: dpt.io.get_rng())(), "use dpt.rand"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()
