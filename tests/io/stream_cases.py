"""Cases that every rank of a job runs in turn."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt import distributed, nn
from dpt.io import DataLoader
from dpt.nn import functional as F
from dpt.runtime.driver import one_step_at_a_time
from dpt.testing import runs
from tests.io.streams import Numbers, Seekable, listed, noisy

RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
LENGTHS = {1: [7], 2: [0, 7], 3: [0, 7, 3]}[SIZE]
STREAMS = [range(10 * rank, 10 * rank + length) for rank, length in enumerate(LENGTHS)]
JOINED = [[x for stream in STREAMS for x in stream[i : i + 2]] for i in range(0, 7, 2)]

copy = dpt.data_parallel(lambda x: x + 0)


def random_loaders():
    dpt.seed(3)
    options = {"batch_size": 4, "transform": noisy}
    yield DataLoader(range(9), **options, shuffle=True, num_workers=2)
    yield DataLoader(Numbers(range(9)), **options, shuffle_buffer=8, num_workers=1)
    yield DataLoader(Numbers(range(9)), **options, collate_fn=np.stack)


def random_epochs(step):
    return [listed(map(step, loader)) for loader in random_loaders() for _ in range(2)]


def transforms_and_shuffles_are_those_of_one_worker(folder):
    expected = dpt.load(folder.with_name("alone"))
    assert random_epochs(copy) == expected
    if RANK == SIZE - 1:  # the other ranks' rows, read on demand
        assert random_epochs(lambda batch: batch) == expected


def no_sample_is_read_under_the_lock_that_a_predictor_needs(folder):
    def transform(sample, rng):
        assert not one_step_at_a_time._is_owned()
        return sample

    loader = DataLoader(range(4), batch_size=4, transform=transform, num_workers=1)
    assert listed(map(copy, loader)) == [[0, 1, 2, 3]]


def streams_that_differ_are_refused(folder):
    loader = DataLoader(Numbers([0, 1, 2, 3, 4 + RANK, 5]), batch_size=2)
    if SIZE > 1:
        with pytest.raises(ValueError, match="seed"):
            listed(map(copy, loader))


def local_streams_train_as_one_worker_does_on_the_joined_batches(folder):
    def sample(number, rng=None):
        return {"x": np.float32([number, 1, -number]) / 20, "y": number % 2, "name": str(number)}

    def train(decorate, batches):
        dpt.seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 2))
        optimizer = dpt.optimizer.SGD(0.1, parameters=model.parameters())

        @decorate
        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        return [float(step(batch["x"], batch["y"])) for batch in batches]

    options = {"batch_size": 2 * SIZE, "local": True, "transform": sample, "num_workers": 1}
    batches = list(DataLoader(Numbers(STREAMS[RANK]), **options))
    assert [x for batch in batches for x in batch["name"]] == list(map(str, STREAMS[RANK]))
    whole = [{key: np.array([sample(x)[key] for x in row]) for key in "xy"} for row in JOINED]
    expected = train(lambda step: step, whole)
    np.testing.assert_allclose(train(dpt.data_parallel, batches), expected, rtol=1e-5)


def local_streams_may_be_ragged_or_all_empty(folder):
    pooled = dpt.data_parallel(lambda texts: F.sequence_pool(texts, "sum"))
    texts = Numbers([np.ones(length, "f4") for length in STREAMS[RANK]])
    loader = DataLoader(texts, batch_size=2 * SIZE, local=True, collate_fn=list)
    assert listed(map(pooled, loader)) == JOINED
    assert not list(DataLoader(Numbers([]), batch_size=SIZE, local=True))


def local_streams_resume(folder):
    def build(kind):
        options = {"transform": noisy, "shuffle_buffer": 4, "num_workers": 1, "local": True}
        loader = DataLoader(kind(STREAMS[RANK]), batch_size=2 * SIZE, **options)
        return loader, dpt.Checkpointer(f"{folder}/{kind.__name__}-{done}", loader=loader)

    for kind, done in itertools.product((Numbers, Seekable), (1, 3)):
        loader, checkpointer = build(kind)
        batches = map(copy, loader)
        listed(itertools.islice(batches, done))
        checkpointer.save()
        expected = listed(batches), listed(map(copy, loader))
        loader, checkpointer = build(kind)
        assert checkpointer.restore()
        assert (listed(map(copy, loader)), listed(map(copy, loader))) == expected


def what_local_streams_cannot_do_is_refused(folder):
    if SIZE == 1:
        return
    with pytest.raises(ValueError, match=f"at least {SIZE}"):
        DataLoader(Numbers([]), local=True)
    loader = DataLoader(Numbers(range(9)), batch_size=SIZE, local=True)
    with runs.Run(1).watching(), pytest.raises(RuntimeError, match="local=False"):
        dpt.data_parallel(lambda x: x)(next(iter(loader)))
    between_epochs, _ = loader.state_dict(), next(batches := iter(loader))
    alone = DataLoader(Numbers(range(9)), batch_size=SIZE)
    with pytest.raises(ValueError, match="only between epochs"):
        alone.set_state_dict(loader.state_dict())
    alone.set_state_dict(between_epochs)
    batches.close()


CASES = [
    transforms_and_shuffles_are_those_of_one_worker,
    no_sample_is_read_under_the_lock_that_a_predictor_needs,
    streams_that_differ_are_refused,
    local_streams_train_as_one_worker_does_on_the_joined_batches,
    local_streams_may_be_ragged_or_all_empty,
    local_streams_resume,
    what_local_streams_cannot_do_is_refused,
]

if __name__ == "__main__":
    for case in CASES:
        case(Path(sys.argv[1], case.__name__))
        distributed.barrier()
        if RANK == 0:
            print("passed", case.__name__, flush=True)
