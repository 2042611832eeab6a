"""Cases that every rank of a launched job runs, one after another. Rank 0 notes those that pass."""

import contextlib
import warnings

import numpy as np
import pytest

import collectives
import dpt
from dpt import distributed, nn, static
from dpt.nn import functional as F

RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
X = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
LABELS = np.array([0, 2, 1, 1, 0, 2, 2])
CASES = []


def case(function):
    CASES.append(function)
    return function


def assert_close(found, expected):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), 1e-5, 1e-6, strict=True)


class Trainer:
    def __init__(self, seed=1, width=6):
        dpt.seed(seed)
        self.model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
        self.optimizer = dpt.optimizer.Momentum(0.1, 0.9, parameters=self.model.parameters())

    def eager(self, x, labels):
        logits = self.model(x)
        F.cross_entropy(logits, labels).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return logits

    step = dpt.data_parallel(eager)

    def weights(self):
        return np.concatenate([p.numpy().ravel() for p in self.model.parameters()])

    def assert_follows(self, oracle):
        assert_close(self.weights(), oracle.weights())
        assert len(set(collectives.init().all_gather_object(self.weights().tobytes()))) == 1

    @contextlib.contextmanager
    def refuses(self, message):
        before = self.weights()
        with pytest.raises(ValueError, match=message):
            yield
        np.testing.assert_array_equal(self.weights(), before)


@case
def ranks_know_their_place():
    assert collectives.init().all_gather_object(RANK) == list(range(SIZE)) == [0, 1, 2]
    assert distributed.broadcast_object({"from": RANK}, src=2) == {"from": 2}


@case
def results_are_complete_and_replicas_identical():
    for width in (6, 4000):  # small and large buckets are reduced in different ways
        trainer, oracle = Trainer(width=width), Trainer(width=width)
        for rows in (7, 1, 2, 7):
            assert_close(
                trainer.step(X[:rows], LABELS[:rows]), oracle.eager(X[:rows], LABELS[:rows])
            )
            trainer.assert_follows(oracle)


@case
def local_parts_may_be_uneven_or_empty():
    trainer, oracle = Trainer(), Trainer()
    for cuts in ([1, 3], [0, 7], [7, 7], [5, 5], [1, 3]):
        x, labels = (dpt.io.local(np.split(whole, cuts)[RANK]) for whole in (X, LABELS))
        assert_close(trainer.step(x, labels), oracle.eager(X, LABELS))
        assert_close(trainer.step(x, LABELS), oracle.eager(X, LABELS))
    trainer.assert_follows(oracle)
    assert dpt.data_parallel(lambda x: x.sum())(dpt.io.local(X[:0])).item() == 0


@case
def local_parts_must_have_like_rows():
    with pytest.raises(RuntimeError, match=r"local rows of float32\[\*, 3\]"):
        dpt.data_parallel(lambda x: x.sum())(dpt.io.local(X[:, : 3 if RANK == 1 else 4]))


@case
def a_loader_reads_only_this_workers_rows():
    reads = []

    class Logged(dpt.io.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            reads.append(index)
            return np.float32(index)

    step = dpt.data_parallel(lambda x: x * 2)
    batches = iter(dpt.io.DataLoader(Logged(), batch_size=6))
    step(next(batches))
    reads.clear()
    batch = next(batches)
    assert step(batch).tolist() == [12, 14, 16, 18, 20, 22]
    assert reads == [6 + 2 * RANK, 7 + 2 * RANK]
    if RANK == 1:
        assert batch.tolist() == [6, 7, 8, 9, 10, 11]


@case
def loaders_over_differing_data_are_refused():
    trainer = Trainer()
    loader = dpt.io.DataLoader(dpt.io.TensorDataset([X + RANK, LABELS]), batch_size=7)
    with trainer.refuses("DataLoader behind 'x'.*seed"):
        trainer.step(*next(iter(loader)))


@case
def one_differing_element_is_found_on_first_use():
    step, x = dpt.data_parallel(lambda x: x.sum()), np.zeros(10_000, np.float32)
    x[1] = RANK == 2
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'x' differs .* rank 2.*dpt\.io\.local"):
            step(x)


@case
def arrays_that_differ_later_are_refused():
    trainer, oracle = Trainer(), Trainer()
    x, labels = np.tile(X, (20, 1)), np.tile(LABELS, 20)
    for _ in range(2):
        assert_close(trainer.step(x, labels), oracle.eager(x, labels))
        with trainer.refuses("'x' differs between rank 0 and rank 1"):
            trainer.step(x + RANK, labels)
    with trainer.refuses(r"steps differ.*dpt\.io\.local"):
        trainer.step(x[RANK:], labels[RANK:])


@case
def differing_programs_are_refused():
    trainer = Trainer(width=5 if RANK == 2 else 6)
    with trainer.refuses(r"(?s)rank 0: .*\[4, 6\].*launched_cases.*rank 2: .*\[4, 5\]"):
        trainer.step(X, LABELS)


@case
def one_rank_alone_may_retrace():
    scale = 2
    step = dpt.data_parallel(lambda x: (x * scale).sum())
    step(X)
    if RANK == 1:
        step = dpt.data_parallel(lambda x: (x * scale).sum())
    assert_close(step(X), 2 * X.sum())


@case
def a_step_starts_from_rank_zeros_weights():
    trainer, oracle = Trainer(seed=1 + RANK), Trainer()
    for loading_rank in (0, 1, 0):
        assert_close(trainer.step(X, LABELS), oracle.eager(X, LABELS))
        trainer.assert_follows(oracle)
        state = Trainer(seed=9).model.state_dict()
        if loading_rank == RANK:
            trainer.model.set_state_dict(state)
        if loading_rank == 0:
            oracle.model.set_state_dict(state)


@case
def a_step_starts_from_rank_zeros_random_counter():
    def noisy(x):
        return dpt.rand(x.shape) + x

    dpt.seed(3)
    expected = [(noisy(X), dpt.rand([2]))[0] for _ in range(3)]
    dpt.seed(3 + RANK)
    step = dpt.data_parallel(noisy)
    for wanted in expected:
        assert_close(step(X), wanted)
        if RANK == 0:
            dpt.rand([2])


@case
def gradients_are_the_whole_batchs_and_accumulate():
    weight = dpt.to_tensor(1.0, stop_gradient=False)
    step = dpt.data_parallel(lambda x: dpt.mean(weight * x).backward())
    for total in (4, 8, 12):
        step(np.array([1, 2, 3, 4, 10], np.float32))
        assert_close(weight.grad, np.float32(total))


@case
def eager_code_and_plain_programs_never_communicate():
    trainer = Trainer()
    logits = trainer.step(X, LABELS)
    if RANK == 1:  # any collective would meet the others' barrier, and raise
        assert np.isfinite([*logits.numpy().flat, *trainer.weights()]).all()
        trainer.model.state_dict()
        for batch in dpt.io.DataLoader(dpt.io.TensorDataset([X, LABELS]), batch_size=4):
            trainer.eager(*batch)
        trainer.eager(dpt.io.local(X), LABELS)
        dpt.enable_static()
        with static.program_guard(static.Program(), static.Program()):
            total = static.data("x", [-1, 4], "float32").sum()
            assert_close(static.Executor().run(feed={"x": X}, fetch_list=[total])[0], X.sum())
        dpt.disable_static()
    distributed.barrier()


@case
def a_label_out_of_range_raises_everywhere_and_training_goes_on():
    trainer, oracle = Trainer(), Trainer()
    for _ in range(2):
        with trainer.refuses("17"):
            trainer.step(X, np.array([0, 0, 0, 0, 0, 0, 17]))
        assert_close(trainer.step(X, LABELS), oracle.eager(X, LABELS))
    trainer.assert_follows(oracle)


@case
def sharded_state_follows_rank_0_whoever_writes_it_alone():
    reduce = static.BuildStrategy(reduce_strategy=static.BuildStrategy.ReduceStrategy.Reduce)
    trainer, oracle = Trainer(), Trainer()
    step = dpt.data_parallel(trainer.eager, build_strategy=reduce)
    oracle.eager(X, LABELS)
    earlier = oracle.optimizer.state_dict()
    step(X, LABELS)
    for writer in (SIZE - 1, 0):
        assert_close(step(X, LABELS), oracle.eager(X, LABELS))
        if writer == RANK:
            trainer.optimizer.set_state_dict(earlier)
        if writer == 0:
            oracle.optimizer.set_state_dict(earlier)
        assert_close(step(X, LABELS), oracle.eager(X, LABELS))
    trainer.assert_follows(oracle)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*retraced often")  # the cases share one decorated method
    for function in CASES:
        function()
        distributed.barrier()
        if RANK == 0:
            print("passed", function.__name__, flush=True)
